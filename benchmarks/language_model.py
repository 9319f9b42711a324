"""Decoders within a budget, beside llama.cpp and onnxruntime-genai's builder.

`python -m benchmarks.language_model FOLDER` keeps the files there, and makes only missing ones.
"""

import copy
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import netwright as nw
from benchmarks import llama_cpp, texts
from benchmarks.harness import as_code, interleave, peak_memory, publish

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOR_SPEED = {"max_error": 0.05, "optimize": "speed"}
EXPORTS = {"max_error": 0.05}, FOR_SPEED, FOR_SPEED | {"max_error": 0.18}
OTHERS = "distilbert/distilgpt2", "openai-community/gpt2"
CONTEXTS = 64, 1024
KINDS = {"like the samples": texts.ALIKE} | texts.OTHER
HEADLINE = "KL, other text"
ONE_THREAD = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"]


def _export(name: str, folder: Path, options: dict) -> None:
    print(nw.integrations.transformers.export(name, folder, **options))
    costs = {"Export, CPU minutes": time.process_time() / 60, "Export, GB": peak_memory() / 1e9}
    (folder / "costs.json").write_text(json.dumps(costs))


def exported(name: str, folder: Path, **options: object) -> Path:
    """Return the graph of an export, made in a process of its own so that its costs show."""
    folder /= "-".join([name.partition("/")[2], *map(str, options.values())])
    if not folder.exists():
        os.environ.update(dict.fromkeys(ONE_THREAD, "1"))
        arguments = name, folder, options | {"samples": texts.SAMPLES if options else None}
        process = multiprocessing.get_context("spawn").Process(target=_export, args=arguments)
        process.start()
        process.join()
    return next(folder.glob("onnx/*.onnx"))


def built(folder: Path) -> Path:
    if not folder.exists():
        source = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source]
        command += ["-o", folder, "-c", folder / "cache", "-p", "int4", "-e", "cpu"]
        command += ["--extra_options", "algo_config=k_quant_mixed", "accuracy_level=4"]
        subprocess.run(command, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    return folder / "model.onnx"


class Decoder:
    def __init__(self, path: Path, config) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options)
        self._heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        self._width = config.hidden_size // config.num_attention_heads

    def call(self, ids: list[int], past: int = 0) -> partial:
        cache = np.full((1, self._heads, past, self._width), 0.1, np.float32)
        given = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, past + len(ids)), np.int64),
            "position_ids": np.arange(past, past + len(ids))[None],
        }
        feeds = {i.name: given.get(i.name, cache.copy()) for i in self._session.get_inputs()}
        return partial(self._session.run, None, feeds)

    def __call__(self, ids: torch.Tensor) -> list[torch.Tensor]:
        return [torch.from_numpy(self.call(ids[0].tolist())()[0])]


@torch.no_grad()
def divergences(model, tokenizer, rivals: dict) -> dict[str, dict[str, float]]:
    """Return each rival's mean KL divergence from the float32 model, for each kind of text."""
    found: dict[str, dict[str, float]] = {name: {} for name in rivals}
    for kind, passages in KINDS.items():
        nats: dict[str, list] = {name: [] for name in rivals}
        for passage in passages:
            ids = torch.tensor([tokenizer(passage).input_ids])
            expected = model(ids).logits[0].log_softmax(-1)
            for name, rival in rivals.items():
                actual = rival(ids)[0][0].log_softmax(-1)
                nats[name].append((expected.exp() * (expected - actual)).sum(1))
        for name in rivals:
            found[name][kind] = torch.cat(nats[name]).mean().item()
    return {
        name: {HEADLINE: float(np.mean([own[kind] for kind in texts.OTHER]))} | own
        for name, own in found.items()
    }


def megabytes(graph: Path) -> float:
    return sum(file.stat().st_size for file in graph.parent.glob(f"{graph.name}*")) / 1e6


def costs(graph: Path) -> dict[str, float]:
    file = graph.parent.with_name("costs.json")
    return json.loads(file.read_text()) if file.exists() else {}


def loaded(name: str) -> tuple:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


def smol_files(folder: Path) -> dict[str, Path]:
    files = {"onnxruntime-genai": built(folder / "genai")}
    for options in EXPORTS:
        files[f"netwright, {as_code(options)}"] = exported(SMOL, folder, **options)
    return files


def errors(folder: Path) -> None:
    model, tokenizer = loaded(SMOL)
    if not (theirs := folder / "q4_k_m.gguf").exists():
        llama_cpp.quantise(model, tokenizer, texts.SAMPLES, theirs)
    llama_cpp.load_into(twin := copy.deepcopy(model), theirs)
    files = smol_files(folder)
    rivals = {label: Decoder(file, model.config) for label, file in files.items()}
    found = divergences(model, tokenizer, {"llama.cpp Q4_K_M": twin} | rivals)
    files["llama.cpp Q4_K_M"] = theirs
    publish(
        "language_model-1-error",
        title="SmolLM2-135M-Instruct: size and error",
        method=f"""Ours and llama.cpp's importance matrix are calibrated on {len(texts.SAMPLES)}
        passages of the Python reference. KL is the mean divergence of the next token from
        PyTorch's float32 model, in nats; the headline is the mean over the four other kinds of
        text. llama.cpp's weights are dequantised and run in float32, which spares them the error
        of its 8-bit activations. onnxruntime-genai's builder has `k_quant_mixed` and
        `accuracy_level=4`. An export's cost is its time on one thread, and its peak memory.""",
        rows=[
            {"File": label, "MB": megabytes(files[label]), **own, **costs(files[label])}
            for label, own in found.items()
        ],
        packages=["onnxruntime", "onnxruntime-genai", "gguf"],
    )


def speed(folder: Path) -> None:
    config = loaded(SMOL)[0].config
    decoders = {label: Decoder(file, config) for label, file in smol_files(folder).items()}
    rows = {label: {"File": label} for label in decoders}
    for past in CONTEXTS:
        calls = {label: decoder.call([100], past) for label, decoder in decoders.items()}
        runs = {
            label: lambda call=call: [call()[0] for _ in range(8)] for label, call in calls.items()
        }
        for label, seconds in interleave(runs, rounds=15).items():
            rows[label][f"Tokens a second at {past:,}"] = 8 / seconds
    prompts = {label: decoder.call([*range(100, 164)]) for label, decoder in decoders.items()}
    for label, seconds in interleave(prompts, rounds=9).items():
        rows[label]["Prompt of 64, ms"] = seconds * 1e3
    publish(
        "language_model-2-speed",
        title="SmolLM2-135M-Instruct: speed",
        method="""The same files, in a batch of one on one thread of ONNX Runtime, with that many
        tokens in the cache, which is passed in and out.""",
        rows=[*rows.values()],
        packages=["onnxruntime", "onnxruntime-genai"],
    )


def others(folder: Path) -> None:
    rows = []
    for name in OTHERS:
        file = exported(name, folder, **FOR_SPEED)
        model, tokenizer = loaded(name)
        found = divergences(model, tokenizer, {name: Decoder(file, model.config)})[name]
        rows.append({"Model": name, "MB": megabytes(file), **found, **costs(file)})
    publish(
        "language_model-3-others",
        title="Other decoders",
        method=f"The same samples and texts, with {as_code(FOR_SPEED)}.",
        rows=rows,
        packages=["onnxruntime"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept, *names = sys.argv[1:] or [scratch]
        for table in errors, speed, others:
            if not names or table.__name__ in names:
                table(Path(kept))
