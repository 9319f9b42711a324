"""A real model: pooling added by the example, which then makes it faster."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

from tests.processes import run

EXAMPLE = Path(__file__).parents[2] / "examples/sentence_encoder.py"
LINES = [f"Line {number}, with a naïve “quote” in हिन्दी." for number in range(40)]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def check_files(example, folder, error):
    feeds = example["tokenize"](example["SENTENCES"] + example["read_sentences"](None)[-29:])
    original = hf_hub_download(example["REPOSITORY"], "onnx/model.onnx")
    hidden, pooled, fast = (
        onnxruntime.InferenceSession(path).run(None, feeds)[0]
        for path in (original, folder / "model.onnx", folder / "fast.onnx")
    )
    expected = (hidden * feeds["attention_mask"][..., None]).sum(1)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(pooled, expected, atol=1e-6)
    assert np.linalg.norm(fast - expected) / np.linalg.norm(expected) < error
    return sum(n.op_type == "MatMulInteger" for n in onnx.load(folder / "fast.onnx").graph.node)


@pytest.mark.soak
def test_minilm_is_pooled_and_computes_in_integers(tmp_path, example):
    text = tmp_path / "sentences.txt"
    text.write_text("\n".join(example["read_sentences"](None)[:64]), encoding="utf-8")
    run(EXAMPLE, text, "--out", tmp_path, "--no-search")
    assert check_files(example, tmp_path, 0.05) == 36
    assert (tmp_path / "fast.onnx").stat().st_size < 23.5e6


@pytest.mark.soak
def test_the_search_keeps_its_budget_on_minilm(tmp_path, example):
    run(EXAMPLE, "--out", tmp_path)
    assert check_files(example, tmp_path, 1.05 * 0.05) > 30


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \r\r")])
def test_a_text_is_read_as_editors_save_it(tmp_path, example, start, end):
    (path := tmp_path / "text").write_bytes((start + end.join(LINES + LINES[:3])).encode())
    assert example["read_sentences"](path) == LINES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n".join(LINES).encode("utf-16"), "not UTF-8"),
        ("plain\n".encode("utf-16-le"), "NUL"),
        ("\n".join(LINES).encode("cp1252", "ignore"), "not UTF-8"),
        (b"the same\n" * 50, "1 different"),
    ],
    ids=["utf-16", "utf-16-unmarked", "cp1252", "repeated"],
)
def test_a_text_that_cannot_be_used_is_refused(tmp_path, example, data, cause):
    (path := tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=cause):
        example["read_sentences"](path)
