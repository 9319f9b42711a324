"""A Llama model's weights as llama.cpp quantises them. Its programs must be on PATH."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch


def _interleaved(weight: np.ndarray, heads: int, *, undo: bool = False) -> np.ndarray:
    """llama.cpp rotates neighbouring pairs of a head, and Transformers its two halves."""
    halves = (-1, 2) if undo else (2, -1)
    return weight.reshape(heads, *halves, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _heads(config, name: str) -> int | None:
    counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    return counts.get(name.split(".")[-2])


def _names(model) -> dict[str, str]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {name: names.get_name(name, [".weight"]) for name, _ in model.named_parameters()}


def _write(model, tokenizer, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens([*range(config.vocab_size)]))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    for name, theirs in _names(model).items():
        weight = model.get_parameter(name).detach().numpy()
        writer.add_tensor(
            theirs, _interleaved(weight, n) if (n := _heads(config, name)) else weight
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(model, tokenizer, samples: list[str], path: Path) -> None:
    """Write Q4_K_M, with an importance matrix from the samples."""
    whole, text, matrix = (path.with_suffix(end) for end in (".f32.gguf", ".txt", ".imatrix.gguf"))
    _write(model, tokenizer, whole)
    text.write_text("\n\n".join(samples), encoding="utf-8")
    for command in (
        ["llama-imatrix", "-m", whole, "-f", text, "-o", matrix, "--no-ppl", "-t", "1"],
        ["llama-quantize", "--imatrix", matrix, whole, path, "Q4_K_M", "1"],
    ):
        subprocess.run(command, check=True, capture_output=True)


def load_into(model, path: Path) -> None:
    """Give a float32 model the dequantised weights."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, theirs in _names(model).items():
        weight = gguf.dequantize(tensors[theirs].data, tensors[theirs].tensor_type)
        if heads := _heads(model.config, name):
            weight = _interleaved(weight, heads, undo=True)
        model.get_parameter(name).data = torch.tensor(weight)
