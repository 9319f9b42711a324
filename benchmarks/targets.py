"""Encoders for speed beside `quantize_dynamic`, and exports for the web in Chromium.

`python -m benchmarks.targets FOLDER` keeps the files there, and makes only missing ones.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel, AutoTokenizer

import netwright as nw
from benchmarks import language_model, texts
from benchmarks.export_cases import sentences
from benchmarks.harness import interleave, publish
from tests.generate import browser

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = MINILM, "intfloat/e5-small-v2", "distilbert/distilbert-base-uncased"
LENGTHS = 16, 256
HEADLINE = "Error, other text"


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


class Encoder:
    """A model's float32 file, and what it gives for each kind of text."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._folder = folder / name.partition("/")[2]
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.file = self.exported()
        self._kinds = {"like the samples": sentences()[256:320]} | texts.OTHER
        self._expected = self._states(self.file)

    def exported(self, **options: object) -> Path:
        folder = self._folder / "-".join(["netwright", *map(str, options.values())])
        if not folder.exists():
            samples = self._samples() if options else None
            model = AutoModel.from_pretrained(self._name)
            options |= {"outputs": ["last_hidden_state"], "samples": samples}
            print(
                nw.integrations.transformers.export(
                    model, folder, processor=self.tokenizer, **options
                )
            )
        return next(folder.glob("onnx/*.onnx"))

    def _samples(self) -> list[dict]:
        return [dict(self.tokenizer(text, return_tensors="pt")) for text in sentences()[:128]]

    def by_peer(self) -> Path:
        if not (path := self._folder / "dynamic.onnx").exists():
            quantize_dynamic(self.file, path, per_channel=True)
        return path

    def call(self, model: onnxruntime.InferenceSession, ids: list[int]) -> partial:
        row = np.array([ids])
        given = {"input_ids": row, "attention_mask": row * 0 + 1, "token_type_ids": row * 0}
        return partial(model.run, None, {i.name: given[i.name] for i in model.get_inputs()})

    def _states(self, path: Path) -> dict[str, np.ndarray]:
        model = session(path)
        return {
            kind: np.hstack([self.call(model, self.tokenizer(t).input_ids)()[0] for t in own])
            for kind, own in self._kinds.items()
        }

    def errors(self, path: Path) -> dict[str, float]:
        found = {
            kind: float(np.linalg.norm(states - self._expected[kind]))
            / float(np.linalg.norm(self._expected[kind]))
            for kind, states in self._states(path).items()
        }
        other = [found[kind] for kind in texts.OTHER]
        return {
            HEADLINE: float(np.mean(other)),
            "Worst kind": max(other),
            "Like the samples": found["like the samples"],
        }


def encoders(folder: Path) -> None:
    rows = []
    for name in ENCODERS:
        encoder = Encoder(name, folder)
        budget = round(encoder.errors(encoder.by_peer())["Like the samples"] / 3, 3)
        files = {
            "`quantize_dynamic`": encoder.by_peer(),
            f"netwright, `max_error={budget}`": encoder.exported(
                max_error=budget, optimize="speed"
            ),
        }
        own = {label: {"Model": name.partition("/")[2], "File": label} for label in files}
        for label, file in files.items():
            own[label] |= {"MB": file.stat().st_size / 1e6} | encoder.errors(file)
        sessions = {label: session(file) for label, file in (files | {"": encoder.file}).items()}
        for length in LENGTHS:
            calls = {n: encoder.call(s, [*range(2000, 2000 + length)]) for n, s in sessions.items()}
            seconds = interleave(calls, rounds=2000 // length + 8)
            for label in files:
                own[label][f"Time at {length} tokens"] = seconds[label] / seconds[""]
        rows += own.values()
    publish(
        "targets-1-encoders",
        title="Encoders for speed",
        method="""Ours have `optimize="speed"`, a third of the peer's error as their budget, and 128
        sentences of the Python reference as their samples. The peer has a scale for each channel.
        The error is the relative L2 distance of the hidden states; the headline is the mean over
        prose, law, German and code. Times are over float32's, on one thread with VNNI.""",
        rows=rows,
        packages=["onnxruntime"],
    )


def web(folder: Path) -> None:
    browser.install()
    encoder = Encoder(MINILM, folder)
    names = ["*.json", "onnx/model_quantized.onnx"]
    theirs = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=names), names[1])
    budget = round(encoder.errors(theirs)["Like the samples"] / 3, 3)
    ours = encoder.exported(max_error=budget, optimize="speed", target="web")
    rows = []

    def add(label: str, file: Path, error: float | str, **job: object) -> None:
        found = browser.in_browser(file.parents[1], **job)
        cells = {"MB": file.stat().st_size / 1e6, HEADLINE: error}
        rows.append({"File": label, **cells, "ms": found["ms"], "Heap, MB": found["heap"] / 1e6})

    job = {"ids": [*range(2000, 2128)], "dtype": "q8", "rounds": 41}
    add("MiniLM, Xenova q8", theirs, encoder.errors(theirs)[HEADLINE], **job)
    add(f"MiniLM, netwright, `max_error={budget}`", ours, encoder.errors(ours)[HEADLINE], **job)

    smol = partial(language_model.exported, language_model.SMOL, folder)
    ours = smol(bits=8, optimize="speed", target="web")
    model, tokenizer = language_model.loaded(language_model.SMOL)
    rival = {"": language_model.Decoder(ours, model.config)}
    error = language_model.divergences(model, tokenizer, rival)[""][language_model.HEADLINE]
    job = {"ids": [*range(100, 164)], "tokens": 24, "rounds": 3}
    add("SmolLM2, float32", smol(), "", **job)
    add("SmolLM2, netwright, `bits=8`", ours, error, **job)
    publish(
        "targets-2-web",
        title="In a browser",
        method="""transformers.js 4.3 in headless Chromium, on one thread of WebAssembly. Ours have
        `target="web", optimize="speed"`. MiniLM encodes 128 tokens. For SmolLM2 the time is for
        one token after a prompt of 64, and the error is the KL divergence. Errors are measured
        natively, as in the tables above and below. WebAssembly's integer kernel takes about as long
        for one token as float32 takes to read its weights.""",
        rows=rows,
        packages=["onnxruntime"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept, *names = sys.argv[1:] or [scratch]
        for table in encoders, web:
            if not names or table.__name__ in names:
                table(Path(kept))
