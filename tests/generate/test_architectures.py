"""Many architectures, with no code for any of them: each decodes as in PyTorch, or is refused."""

import json
import subprocess

import pytest
import torch
import transformers

import netwright as nw
from netwright.errors import ExportError
from tests.generate import models
from tests.generate.models import GROUPED, SIZES

pytestmark = pytest.mark.soak

WINDOW = {"sliding_window": 5, "num_hidden_layers": 2}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
DECODERS = [
    ("biogpt", {}),
    ("bloom", {}),
    ("codegen", {"rotary_dim": 4}),
    ("cohere2", GROUPED | MIXED),
    (
        "deepseek_v3",
        {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8},
    ),
    ("falcon", {"multi_query": True}),
    ("falcon", {"alibi": True, "multi_query": False}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("gemma", {"num_key_value_heads": 1, "head_dim": 16}),
    ("gemma2", GROUPED | MIXED | {"attn_logit_softcapping": 1.0, "attn_implementation": "eager"}),
    ("gemma3_text", GROUPED | MIXED),
    ("gpt_bigcode", {}),
    ("gpt_neo", {"attention_types": [[["local"], 1]], "window_size": 5}),
    ("gpt_neox", {}),
    ("gpt_oss", GROUPED | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ("gptj", {"rotary_dim": 4}),
    ("granite", GROUPED),
    ("granitemoe", GROUPED | {"num_local_experts": 4}),
    ("llama", GROUPED | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}),
    ("mistral", GROUPED | {"sliding_window": 10}),
    ("mixtral", GROUPED | {"num_local_experts": 4}),
    ("olmo", {"num_key_value_heads": 2, "clip_qkv": 1.0}),
    ("olmo2", GROUPED),
    ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    ("phi", {}),
    ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
    ("phimoe", GROUPED | {"num_local_experts": 4}),
    ("qwen3", GROUPED),
    ("qwen3_moe", GROUPED | EXPERTS),
    ("smollm3", GROUPED),
    ("stablelm", {"num_key_value_heads": 2}),
    ("starcoder2", GROUPED | WINDOW),
    ("xglm", {"ffn_dim": 32}),
]


@pytest.mark.parametrize(("kind", "options"), DECODERS, ids=[kind for kind, _ in DECODERS])
def test_a_decoder(tmp_path, node, kind, options):
    model = models.decoder(kind, **options)
    tokenizer = models.tokenizer()
    report = nw.integrations.transformers.export(model, tmp_path, processor=tokenizer)
    texts = ["a longer one", "short"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    models.assert_same_decoding(tmp_path, model, inputs)
    assert "If" not in report.operators, "a branch would hide its layers from the quantiser"

    request = json.dumps([("decoder", str(tmp_path), texts)])
    if any("will not load" in note for note in report.notes):
        with pytest.raises(subprocess.CalledProcessError):
            node("generate.js", text=request)
    else:
        [rows] = json.loads(node("generate.js", text=request).splitlines()[-1])
        assert [row[-10:] for row in rows] == models.generate(model, inputs, 10)[0].tolist()


@pytest.mark.parametrize(
    "condition",
    [
        lambda new, total: new == 1,
        lambda new, total: new > 16,
        lambda new, total: new * total > 300,
        lambda new, total: total == new,
    ],
)
def test_a_branch_on_a_length_is_kept(tmp_path, condition):
    model = models.branching(condition)
    nw.integrations.transformers.export(model, tmp_path)
    inputs = models.tokenizer()(
        ["a prompt of some length", "padded"], padding=True, return_tensors="pt"
    )
    models.assert_same_decoding(tmp_path, model, inputs)


def test_a_branch_too_far_out_to_run_is_kept(tmp_path):
    model = models.branching(lambda new, total: total > 2048, max_position_embeddings=4096)
    nw.integrations.transformers.export(model, tmp_path)
    ids = torch.randint(200, (1, 2046))
    models.assert_same_decoding(
        tmp_path,
        model,
        {"input_ids": ids, "attention_mask": (torch.arange(2046) > 0).long()[None]},
        6,
    )


@pytest.mark.parametrize("kind", ["bart", "marian", "mbart", "m2m_100", "mt5", "pegasus"])
def test_an_encoder_decoder(tmp_path, kind):
    torch.manual_seed(0)
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "num_decoder_layers": 2}
    widths = dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "d_ff"], 32)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, **sizes, **widths, decoder_start_token_id=1
    )
    model = models.randomised(transformers.AutoModelForSeq2SeqLM.from_config(config))
    model.generation_config.forced_eos_token_id = None
    assert "If" not in nw.integrations.transformers.export(model, tmp_path).operators
    inputs = models.tokenizer()(["a longer one", "short"], padding=True, return_tensors="pt")
    models.assert_same_decoding(tmp_path, model, inputs)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("albert", {}),
        ("deberta-v2", {"relative_attention": True}),
        ("distilbert", {}),
        ("modernbert", {"num_hidden_layers": 2, "local_attention": 4}),
        ("mpnet", {}),
        ("qwen3", GROUPED),
        ("roberta", {}),
        ("vit", {"image_size": 16, "patch_size": 4}),
        ("wav2vec2", {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4}),
    ],
)
def test_an_encoder(tmp_path, kind, options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = models.randomised(transformers.AutoModel.from_config(config))
    nw.integrations.transformers.export(model, tmp_path)
    inputs = {
        "input_ids": models.tokenizer()(["a longer one", "b"], padding=True, return_tensors="pt"),
        "pixel_values": {"pixel_values": torch.randn(3, 3, 16, 16)},
        "input_values": {"input_values": torch.randn(3, 5000)},
    }[model.main_input_name]
    net = nw.Net.load(tmp_path / "onnx/model.onnx")
    inputs = {name: inputs.get(name, 0 * inputs[model.main_input_name]) for name in net.inputs}
    actual = net.run({name: tensor.numpy() for name, tensor in inputs.items()})
    expected = model(**inputs).last_hidden_state.detach().numpy()
    real = inputs["attention_mask"].numpy() == 1 if "attention_mask" in inputs else ...
    torch.testing.assert_close(
        actual["last_hidden_state"][real], expected[real], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("lfm2", GROUPED | {"num_hidden_layers": 2, "full_attn_idxs": [1]}, "recurrent"),
        ("llama4_text", GROUPED | {"num_local_experts": 2, "intermediate_size_mlp": 32}, "complex"),
        ("mpt", {}, "cannot trace MptForCausalLM"),
        ("openai-gpt", {}, "no key-value cache"),
        ("rwkv", {"num_hidden_layers": 2}, "no key-value cache"),
    ],
)
def test_a_refusal(tmp_path, kind, options, cause):
    with pytest.raises(ExportError, match=cause):
        nw.integrations.transformers.export(models.decoder(kind, **options), tmp_path)
