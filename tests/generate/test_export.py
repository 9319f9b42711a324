"""Folders from `nw.integrations.transformers.export`, run on ONNX Runtime and transformers.js."""

import copy
import functools
import json
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import torch
import transformers

import netwright as nw
from netwright._onnx import storage
from netwright.errors import ArgumentError, ExportError
from netwright.integrations.transformers import export
from tests.generate import models
from tests.generate.models import GROUPED, SIZES
from tests.processes import finish, started, wait_for

HERE = Path(__file__).parent
TOKENIZER = models.tokenizer()
PROMPTS = ["a longer prompt", "short", "x"]
PADDED = TOKENIZER(PROMPTS, padding=True, return_tensors="pt")
TEXTS = [topics["types"][start : start + 20 + start % 23] for start in range(0, 6400, 100)]
SOUND = np.sin(np.arange(12_000) ** 1.3 / 50).astype(np.float32)


def adapted_llama():
    """The adapter also changes the tied table, but only for the lookup."""
    targets = ["q_proj", "down_proj", "embed_tokens"]
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, modules_to_save=["norm"])
    base = models.decoder("llama", **GROUPED, tie_word_embeddings=True)
    base.enable_input_require_grads()
    return models.randomised(peft.get_peft_model(base, lora)).bfloat16().train()


def classifier():
    config = transformers.BertConfig(**SIZES, num_labels=3)
    return models.randomised(transformers.BertForSequenceClassification(config))


# Its frequencies change while the tests decode.
DYNAMIC_ROPE = {
    "max_position_embeddings": 18,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
}
BUILDERS = {
    "llama": adapted_llama,
    "qwen": lambda: models.decoder("qwen2", **GROUPED, **DYNAMIC_ROPE),
    "gpt2": lambda: models.decoder("gpt2", vocab_size=4000),
    "t5": models.t5,
    "whisper": models.whisper,
    "classifier": classifier,
}
DECODERS = list(BUILDERS)[:3]


def listener():
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return transformers.WhisperProcessor(extractor, transformers.WhisperTokenizer())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Return a folder, and the model in float32. Each is exported once."""

    @functools.cache
    def of(name):
        model, folder = BUILDERS[name](), tmp_path_factory.mktemp(name) / "new/folder"
        before, state = copy.deepcopy(model), torch.get_rng_state()
        with pytest.MonkeyPatch.context() as patch:
            if name == "qwen":  # as if its weights were above 2 GiB
                patch.setattr(storage, "_INLINE_LIMIT", 2**12)
            export(model, folder, processor=listener() if name == "whisper" else TOKENIZER)
        assert torch.equal(torch.get_rng_state(), state)
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert model.training == before.training
        assert model.config._attn_implementation == before.config._attn_implementation
        return folder, model.float().eval()

    return of


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "t5",
        *(pytest.param(name, marks=pytest.mark.soak) for name in DECODERS if name != "llama"),
    ],
)
def test_a_left_padded_batch_decodes_as_in_pytorch(exported, name):
    models.assert_same_decoding(*exported(name), PADDED)


@pytest.mark.soak
def test_whisper_decodes_as_in_pytorch(exported):
    models.assert_same_decoding(*exported("whisper"), {"input_features": torch.randn(2, 80, 100)})


def test_the_folder_and_the_graph_are_as_documented(exported):
    folder, model = exported("gpt2")
    files = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    assert files >= {"config.json", "generation_config.json", "tokenizer.json", "onnx/model.onnx"}
    assert [path.name for path in folder.parent.iterdir()] == ["folder"]
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    assert {i.name: i.shape for i in session.get_inputs()} == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": ["batch_size", "sequence_length"],
        "past_key_values.0.key": ["batch_size", 4, "past_sequence_length", 8],
        "past_key_values.0.value": ["batch_size", 4, "past_sequence_length", 8],
    }
    graph = onnx.load(folder / "onnx/model.onnx")
    assert {node.domain for node in graph.graph.node} == {""}
    assert graph.ByteSize() < 1.1 * 4 * model.num_parameters(), "the tied table is stored once"
    assert b"lora" not in (exported("llama")[0] / "onnx/model.onnx").read_bytes()
    assert (exported("qwen")[0] / "onnx/model.onnx_data").exists()


def test_the_commands_open_the_folder(exported, cli):
    folder = exported("t5")[0]
    assert "encoder_model.onnx" in cli("inspect", folder).stdout
    cli("verify", folder)
    cli("diff", folder, folder)


def test_an_encoder_takes_any_batch(exported):
    folder, model = exported("classifier")
    feeds = {name: tensor.numpy() for name, tensor in PADDED.items()}
    logits = nw.Net.load(folder / "onnx/model.onnx").run(feeds)["logits"]
    torch.testing.assert_close(torch.from_numpy(logits), model(**PADDED).logits)


@pytest.mark.soak
def test_transformers_js_generates_the_same_tokens(exported, node):
    chat = {"role": "user", "content": "Hi"}
    jobs = [("decoder", name, PROMPTS, PADDED) for name in DECODERS]
    jobs += [
        ("decoder", "llama", chat, TOKENIZER.apply_chat_template([chat], return_tensors="pt")),
        ("t5", "t5", PROMPTS, PADDED),
        ("whisper", "whisper", SOUND.tolist(), listener()(SOUND, return_tensors="pt")),
        ("classifier", "classifier", PROMPTS[0], None),
    ]
    request = json.dumps([(task, str(exported(name)[0]), given) for task, name, given, _ in jobs])
    answer = node("generate.js", text=request)

    *generated, [label] = json.loads(answer.splitlines()[-1])
    for (_, name, _, inputs), rows in zip(jobs, generated, strict=False):
        expected, _ = models.generate(exported(name)[1], inputs, 10)
        assert [row[-10:] for row in rows] == expected.tolist(), name
    scores = exported("classifier")[1](PADDED.input_ids[:1]).logits.softmax(-1)
    assert label["score"] == pytest.approx(scores.max().item(), abs=1e-4)


def test_the_manual_s_javascript_generates_the_same_tokens(exported, node):
    folder, model = exported("llama")
    page = (HERE.parents[1] / "docs/language-models.md").read_text(encoding="utf-8")
    page = re.sub(r'"(models/)?chat', f'"{folder}', page)
    [pipeline] = re.findall(r"```js\n(.*?)```", page, re.DOTALL)

    chat = [{"role": "user", "content": "What is 2 plus 2?"}]
    tokens, _ = models.generate(model, TOKENIZER.apply_chat_template(chat, return_tensors="pt"), 8)
    reply = TOKENIZER.decode(tokens[0], skip_special_tokens=True)
    assert node("--input-type=module", text=pipeline).strip() == reply.strip()


def divergence(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).flatten()


def test_a_budget_is_the_kl_divergence_over_real_tokens(tmp_path):
    model = models.decoder("llama", **GROUPED, hidden_size=64, tie_word_embeddings=True)
    batch = TOKENIZER(TEXTS[:8], padding=True, return_tensors="pt")
    samples = [{**batch, "labels": batch.input_ids}, {"text": TEXTS[8]}, *TEXTS[9:32]]
    report = export(model, tmp_path, processor=TOKENIZER, samples=samples, max_error=0.02)

    def measured(texts):
        ids, mask = TOKENIZER(
            texts, padding=True, padding_side="right", return_tensors="pt"
        ).values()
        first = {"input_ids": ids[:, :1], "attention_mask": mask[:, :1]}
        _, logits = models.decode(tmp_path, first, ids.shape[1], follow=ids.roll(-1, 1))
        return divergence(model(ids).logits, logits)[mask.bool().flatten()].mean().item()

    assert report.size == (tmp_path / "onnx/model.onnx").stat().st_size < report.original_size / 2
    assert report.error == pytest.approx(measured(TEXTS[:32]), rel=0.02)
    assert 0 < measured(TEXTS[32:]) < 0.022


@pytest.mark.soak
def test_an_encoder_decoder_s_budget_covers_both_files(tmp_path):
    model, rows = models.t5(), [TOKENIZER(text, return_tensors="pt") for text in TEXTS[:16]]
    samples = [{**row, "labels": row.input_ids[:, :8]} for row in rows]
    report = export(model, tmp_path, samples=samples, max_error=0.01)

    nats = []
    for row, sample in zip(rows, samples, strict=True):
        _, logits = models.decode(tmp_path, row, 8, follow=sample["labels"])
        nats.append(divergence(model(**sample).logits, logits))
    assert 0 < report.error == pytest.approx(torch.cat(nats).mean().item(), rel=0.02)
    assert report.error <= 0.01
    assert sum(tensor.error_share or 0 for tensor in report.tensors) == pytest.approx(1)
    assert report.size == sum(file.stat().st_size for file in tmp_path.glob("onnx/*"))
    assert {t.name.partition(":")[0] for t in report.tensors if t.bits < 32} == {
        "encoder",
        "decoder",
    }


@pytest.mark.soak
def test_a_wrong_graph_leaves_an_earlier_export_alone(exported, tmp_path):
    shutil.copytree(exported("gpt2")[0], tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(ExportError, match=r"Branching differs .* by 0\.99% at step 1"):
        export(models.branching(lambda new, total: not torch.compiler.is_exporting()), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.soak
def test_a_saved_adapter_replaces_an_earlier_export_from_the_command_line(exported, tmp_path, cli):
    for part in models.decoder("gpt2"), TOKENIZER:
        part.save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    model.save_pretrained(tmp_path / "adapter")
    folder = shutil.copytree(exported("t5")[0], tmp_path / "out")
    (folder / "notes.txt").write_text("\n".join(PROMPTS))

    options = ["-o", folder, "--samples", folder / "notes.txt", "--json"]
    report = json.loads(cli("export", tmp_path / "adapter", *options, preload="frameworks").stdout)

    assert report["error"] < 1e-6
    assert [file.name for file in folder.glob("onnx/*")] == ["model.onnx"]
    assert (folder / "notes.txt").exists()
    models.assert_same_decoding(folder, model, PADDED)


def test_no_tokenizer_of_an_earlier_export_stays_beside_another_model(exported, tmp_path):
    shutil.copytree(exported("t5")[0], tmp_path, dirs_exist_ok=True)
    assert (tmp_path / "tokenizer.json").exists()
    (tmp_path / "tokenizer_config.json").write_text("edited")
    export(models.decoder("gpt2"), tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()
    assert (tmp_path / "tokenizer_config.json").read_text() == "edited"


def prompt_tuned():
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(models.decoder("gpt2"), prompt)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (lambda: models.decoder("mamba"), {}, ExportError, "layer 0 of Mamba.*recurrent"),
        (prompt_tuned, {}, ExportError, "virtual tokens"),
        (lambda: models.decoder("gpt2").to("meta"), {}, ExportError, "offloaded"),
        (torch.nn.ReLU, {}, ArgumentError, "ReLU.*nw.export"),
        (None, {"samples": ["text"]}, ArgumentError, r"samples\[0\] is text.*processor="),
        (None, {"samples": "text", "processor": TOKENIZER}, ArgumentError, "list of texts"),
        (None, {"samples": [{"input_ids": [5, 999]}]}, ArgumentError, "5 to 999.*259 tokens"),
        (None, {"samples": [{"input_ids": [5] * 65}]}, ArgumentError, "65 tokens.*64 positions"),
        (None, {"samples": [{"prompt": "a"}]}, ArgumentError, "no 'input_ids'"),
    ],
)
def test_a_refusal_gives_its_cause_and_writes_nothing(tmp_path, model, options, error, message):
    with pytest.raises(error, match=message):
        export(model() if model else models.decoder("gpt2"), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.soak
def test_the_example_is_killed_resumes_and_answers(tmp_path):
    script, options = HERE.parents[1] / "examples/tiny_chat.py", ["--out", tmp_path, "--steps", 20]
    models.decoder("llama", **GROUPED, max_position_embeddings=256).save_pretrained(
        tmp_path / "base"
    )
    TOKENIZER.save_pretrained(tmp_path / "base")
    options += ["--model", tmp_path / "base", "--samples", 16]
    with started(script, *options) as process:
        wait_for(process, "{'loss'", 3)
    printed = finish(script, *options)
    assert 0 < printed.count("{'loss'") < 4
    reply = printed.partition("\n> ")[2]
    assert finish(script, "--out", tmp_path, "--ask", reply.partition("\n")[0]) == f"\n> {reply}"
