"""Model folders as their users have them, and the options that `nw.export` has too."""

import json
import wave

import numpy as np
import onnxruntime
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import netwright as nw
from netwright._onnx.distance import distance
from netwright.cli._samples import read_samples
from netwright.errors import ArgumentError, ExportError, FileError
from netwright.integrations.transformers import export
from tests.generate import models
from tests.generate.models import SIZES
from tests.generate.test_export import PADDED, TEXTS, TOKENIZER

soak = pytest.mark.soak


def run(folder, batch):
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    arrays = session.run(None, {i.name: np.asarray(batch[i.name]) for i in session.get_inputs()})
    return {o.name: torch.from_numpy(a) for o, a in zip(session.get_outputs(), arrays, strict=True)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bert(kind=transformers.BertModel, **options):
    torch.manual_seed(0)
    return models.randomised(kind(transformers.BertConfig(**SIZES), **options))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def sentence_folder(folder, pooling, *later):
    """Write a folder whose encoder has no pooler, and return that and the dense layer."""
    encoder, dense = bert(add_pooling_layer=False), torch.nn.Linear(64, 24)
    saved(folder, encoder, TOKENIZER)
    kinds = ["Transformer", "Pooling", *later]
    steps = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    files = {
        "modules.json": steps,
        "sentence_bert_config.json": {"max_seq_length": 30},
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": {"in_features": 64, "out_features": 24, "bias": True},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    return encoder, dense


def test_a_sentence_model_keeps_its_steps_and_its_budget_is_on_the_vector(tmp_path):
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": True}
    encoder, dense = sentence_folder(tmp_path / "in", pooling, "Dense", "Normalize")
    out = tmp_path / "out"
    report = export(tmp_path / "in", out, samples=TEXTS[:16], max_error=0.02, exclude=["*query*"])

    batch = TOKENIZER(
        TEXTS[:16],
        padding=True,
        padding_side="right",
        truncation=True,
        max_length=30,
        return_tensors="pt",
    )
    rows = zip(encoder(**batch).last_hidden_state, batch.attention_mask.sum(1), strict=True)
    pooled = torch.stack([torch.cat([row[:n].mean(0), row[n - 1]]) for row, n in rows])
    expected = F.normalize(dense(pooled).tanh()).detach()
    error = distance(expected.numpy(), run(out, batch)["sentence_embedding"].numpy())
    assert 0.005 < error == pytest.approx(report.error, rel=0.02)
    assert error <= 0.02
    assert "exclude names it" in report.kept_exact.values()
    assert (out / "1_Pooling/config.json").exists()
    assert transformers.AutoTokenizer.from_pretrained(out).model_max_length == 30


def test_an_unknown_step_is_refused(tmp_path):
    sentence_folder(tmp_path / "in", {}, "Dense", "Router")
    with pytest.raises(ExportError, match="step Router, which is not exported"):
        export(tmp_path / "in", tmp_path / "out")


def adapted(folder, base, task, **options):
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 4
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("task", ["TOKEN_CLS", pytest.param("SEQ_CLS", marks=soak)])
def test_an_adapter_brings_its_head_and_its_base_is_never_written(tmp_path, task):
    base = saved(tmp_path / "base", bert(transformers.BertForSequenceClassification), TOKENIZER)
    kind = f"BertFor{'Token' if task == 'TOKEN_CLS' else 'Sequence'}Classification"
    start = getattr(transformers, kind).from_pretrained(
        base, num_labels=5, ignore_mismatched_sizes=True
    )
    model = adapted(tmp_path / "adapter", start, task)
    before = contents(base)
    with pytest.raises(ArgumentError, match="same as the input"):
        export(tmp_path / "adapter", base)
    assert contents(base) == before

    export(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(
        run(tmp_path / "out", PADDED)["logits"], model(**PADDED).logits, atol=1e-4, rtol=1e-4
    )
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").num_labels == 5


@soak
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_more_tokens(tmp_path):
    base = saved(tmp_path / "base", models.decoder("llama", **models.GROUPED))
    start = transformers.AutoModelForCausalLM.from_pretrained(base)
    start.resize_token_embeddings(270)
    model = adapted(tmp_path / "adapter", start, "CAUSAL_LM")
    export(tmp_path / "adapter", tmp_path / "out")
    models.assert_same_decoding(
        tmp_path / "out",
        model,
        {"input_ids": torch.tensor([[265, 3]]), "attention_mask": torch.tensor([[1, 1]])},
    )


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_no_weight_is_left_at_random(tmp_path):
    base = saved(tmp_path / "base", bert(transformers.BertForMaskedLM))
    start = transformers.BertForSequenceClassification.from_pretrained(base)
    adapted(tmp_path / "adapter", start, "SEQ_CLS")
    with pytest.raises(ExportError, match=r"bert\.pooler\.dense\.bias.*random"):
        export(tmp_path / "adapter", tmp_path / "out")

    adapted(tmp_path / "adapter", transformers.BertForMaskedLM.from_pretrained(base), None)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), file)
    with pytest.raises(ExportError, match=r"lacks 1 of the adapter's weights"):
        export(tmp_path / "adapter", tmp_path / "out")


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=4
    )
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    return transformers.ResNetForImageClassification(config).eval(), processor


def photo(height, width):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


@pytest.mark.soak
def test_square_photos_on_the_command_line_give_a_file_for_any_photo(tmp_path, cli):
    model, processor = resnet()
    saved(tmp_path / "in", model, processor)
    photo(40, 40).save(tmp_path / "a.PNG")
    options = ["-o", tmp_path / "out", "--samples", tmp_path / "a.PNG", "--opset", "19", "--json"]
    report = json.loads(cli("export", tmp_path / "in", *options, preload="frameworks").stdout)
    assert report["error"] < 1e-5
    assert nw.Net.load(tmp_path / "out/onnx/model.onnx").opset == 19
    batch = processor(photo(30, 55), return_tensors="pt")
    torch.testing.assert_close(
        run(tmp_path / "out", batch)["logits"], model(batch.pixel_values).logits
    )


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_a_wav_file_is_read_as_one_channel(tmp_path, width):
    sound = np.sin(np.arange(800) / 9) / 2
    codes = np.repeat(np.round(sound * 2 ** (8 * width - 1)) + 128 * (width == 1), 2).astype("<i8")
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, width, 8000, 0, "NONE", ""))
        file.writeframes(codes.view(np.uint8).reshape(-1, 8)[:, :width].tobytes())
    [found] = read_samples(tmp_path / "a.wav")
    assert found["sampling_rate"] == 8000
    np.testing.assert_allclose(found["array"], sound, atol=2 ** (1 - 8 * width) + 1e-7)
    (tmp_path / "a.mp3").write_bytes(b"ID3" + bytes(99))
    with pytest.raises(FileError, match="not a WAV file"):
        read_samples(tmp_path / "a.mp3")


@soak
def test_a_sound_is_resampled_for_the_processor(tmp_path):
    config = transformers.Wav2Vec2Config(**SIZES, conv_dim=[8] * 7, num_conv_pos_embeddings=4)
    seen = []

    def metric(expected, actual):
        seen.append(expected[0].inputs["input_values"][0])
        return 0

    sound = {"array": np.sin(np.arange(8000) * 2 * np.pi / 80), "sampling_rate": 8000}
    processor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    export(
        transformers.Wav2Vec2Model(config),
        tmp_path,
        processor=processor,
        samples=[sound],
        metric=metric,
    )
    np.testing.assert_allclose(seen[0], np.sin(np.arange(16000) * 2 * np.pi / 160), atol=1e-5)


def test_an_export_beside_the_saved_model_only_adds_files(tmp_path):
    model = bert()
    saved(tmp_path, model)
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx/encoder_model.onnx").write_bytes(b"another tool's")
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match="no BertForMaskedLM"):
        export(bert(transformers.BertForMaskedLM), tmp_path)

    options = {"samples": [PADDED], "outputs": ["pooler_output"], "dynamic_shapes": {}}
    report = export(model, tmp_path, **options)
    assert contents(tmp_path).items() > before.items()
    assert "holds a saved model" in report.notes[0]
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert [(o.name, o.shape) for o in session.get_outputs()] == [("pooler_output", [3, 32])]

    (tmp_path / "onnx/model.onnx").write_bytes(b"another tool's")
    with pytest.raises(ArgumentError, match="would be lost"):
        export(model, tmp_path)


@soak
def test_a_decoder_without_its_cache(tmp_path):
    model = models.decoder("gpt2")
    report = export(model, tmp_path, outputs=["logits"])
    batch = TOKENIZER(TEXTS[:1], return_tensors="pt")
    torch.testing.assert_close(run(tmp_path, batch), {"logits": model(**batch).logits})
    assert "will not load this folder: it generates only with a cache" in report.notes[-1]


@soak
def test_a_metric_and_exclude_cover_both_files_of_an_encoder_decoder(tmp_path):
    def worst(expected, actual):
        return max(
            distance(e["logits"], a["logits"]) for e, a in zip(expected, actual, strict=True)
        )

    options = {"samples": TEXTS[:8], "metric": worst, "exclude": ["encoder.*.wi.weight"]}
    report = export(models.t5(), tmp_path, processor=TOKENIZER, max_error=0.1, **options)
    assert 0 < report.error <= 0.1
    excluded = [name for name, why in report.kept_exact.items() if "exclude" in why]
    assert excluded == ["encoder: encoder.block.0.layer.1.DenseReluDense.wi.weight"]


@soak
def test_a_name_on_the_hub(tmp_path, cli):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    cli("export", name, "-o", tmp_path / "out", preload="frameworks")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    batch = tokenizer("A short sentence.", return_tensors="pt")
    tokens = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    actual = run(tmp_path / "out", batch)["sentence_embedding"]
    torch.testing.assert_close(actual, F.normalize(tokens.mean(1)))
