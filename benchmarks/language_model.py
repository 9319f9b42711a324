"""SmolLM2-135M-Instruct within a budget, beside ONNX Runtime's own MatMulNBits quantiser.

`python -m benchmarks.language_model FOLDER` keeps the exports there, and makes only missing ones.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime

from benchmarks.harness import interleave, peak_memory, publish

NAME, BUDGET = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.045
PROMPT, STEPS = 64, 32
LEVELS = (1, 4)  # float32 and int8; on a CPU, the other accuracy levels fall back to the first
OBJECTIVES = ("speed", "size")
FILE = "onnx/model.onnx"


def passages(text: str) -> list[str]:
    """Return a text's prose in shuffled pieces of about 170 tokens."""
    pieces = [""]
    for paragraph in dict.fromkeys(" ".join(lines.split()) for lines in text.split("\n\n")):
        letters = sum(character.isalpha() or character == " " for character in paragraph)
        if len(paragraph) > 120 and letters > 0.9 * len(paragraph):
            if len(pieces[-1]) > 600:
                pieces.append("")
            pieces[-1] = f"{pieces[-1]}\n\n{paragraph}".strip()
    return np.random.default_rng(0).permutation(pieces[:-1]).tolist()


REFERENCE = passages("\n\n".join(topics.values()))
SAMPLES, UNSEEN = REFERENCE[:64], REFERENCE[64:96]
UNLIKE = passages((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8"))


def export(folder: Path, **options: object) -> None:
    """Runs in a process of its own, so that the peak of memory is the export's."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import netwright as nw

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME),
        AutoTokenizer.from_pretrained(NAME),
    )
    start = time.process_time()
    print(nw.integrations.transformers.export(model, folder, processor=tokenizer, **options))
    costs = {"Export, CPU minutes": (time.process_time() - start) / 60}
    (folder / "costs.json").write_text(json.dumps(costs | {"Export, GB": peak_memory() / 1e9}))


def quantise_with_peer(source: Path, path: Path, bits: int, level: int) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as peer

    peer.logger.setLevel("WARNING")  # it logs a line for each node
    model = onnx.load(source)
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in list(model.graph.node):  # it only takes an output layer that has its own weight
        if node.op_type == "Transpose" and node.input[0] in weights:
            array = onnx.numpy_helper.to_array(weights[node.input[0]]).T
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, node.output[0]))
            model.graph.node.remove(node)
    for operator, width in ("MatMul", bits), ("Gather", 4):  # its lookups have 4 bits only
        config = peer.DefaultWeightOnlyQuantConfig(
            block_size=32, accuracy_level=level, op_types_to_quantize=(operator,), bits=width
        )
        quantiser = peer.MatMulNBitsQuantizer(model, bits=width, algo_config=config)
        quantiser.process()
        model = quantiser.model.model
    onnx.save(model, path)


def prepare(folder: Path) -> dict[str, Path]:
    within = {"samples": SAMPLES, "max_error": BUDGET}
    for name in "float", *OBJECTIVES:
        options = {} if name == "float" else within | {"optimize": name}
        if not (folder / name).exists():
            process = multiprocessing.get_context("spawn").Process(
                target=export, args=[folder / name], kwargs=options
            )
            process.start()
            process.join()
    files = {"float32": folder / "float" / FILE}
    for bits in 8, 4:
        for level in LEVELS:
            files[f"{bits} {level}"] = path = folder / f"peer-{bits}-{level}.onnx"
            if not path.exists():
                quantise_with_peer(files["float32"], path, bits, level)
    return files | {name: folder / name / FILE for name in OBJECTIVES}


class Decoder:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(path, options)
        past = self._session.get_inputs()[3:]
        self._empty = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in past}

    def step(self, ids: list[int], cache: list[np.ndarray] | None = None) -> list[np.ndarray]:
        past = dict(zip(self._empty, cache, strict=True)) if cache else self._empty
        old = cache[0].shape[2] if cache else 0
        feeds = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, old + len(ids)), np.int64),
            "position_ids": np.arange(old, old + len(ids))[None],
        }
        return self._session.run(None, feeds | past)

    def after(self, prompt: list[int]) -> Callable[[], None]:
        """Return a function that decodes greedily from the end of the prompt."""
        first = self.step(prompt)

        def decode() -> None:
            logits, *cache = first
            for _ in range(STEPS):
                logits, *cache = self.step([int(logits[0, -1].argmax())], cache)

        return decode


def divergences(files: dict[str, Path], texts: list[list[int]]) -> dict[str, float]:
    """Return each file's mean KL divergence from PyTorch's float32 model."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    decoders = {name: Decoder(path) for name, path in files.items()}
    nats = dict.fromkeys(files, 0.0)
    for ids in texts:
        with torch.no_grad():
            expected = model(torch.tensor([ids])).logits.log_softmax(-1)
        for name, decoder in decoders.items():
            actual = torch.from_numpy(decoder.step(ids)[0]).log_softmax(-1)
            nats[name] += (expected.exp() * (expected - actual)).sum().item()
    return {name: total / sum(map(len, texts)) for name, total in nats.items()}


def timings(files: dict[str, Path], prompt: list[int]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the seconds for each new token, and for the prompt."""
    decoders = {name: Decoder(path) for name, path in files.items()}
    decoding = interleave({name: d.after(prompt) for name, d in decoders.items()})
    reading = interleave({name: partial(d.step, prompt) for name, d in decoders.items()})
    return {name: seconds / STEPS for name, seconds in decoding.items()}, reading


def measure(folder: Path) -> None:
    from tokenizers import Tokenizer

    files = prepare(folder)
    tokenizer = Tokenizer.from_file(str(folder / "float/tokenizer.json"))
    unseen, unlike = ([r.ids for r in tokenizer.encode_batch(texts)] for texts in (UNSEEN, UNLIKE))
    token, prompt = timings(files, unseen[0][:PROMPT])
    labels = {"float32": "float32"}
    for bits in 8, 4:
        level = min(LEVELS, key=lambda level: token[f"{bits} {level}"])
        labels[f"{bits} {level}"] = f"MatMulNBits, {bits} bits, accuracy_level={level}"
    labels |= {name: f'netwright, max_error={BUDGET}, optimize="{name}"' for name in OBJECTIVES}
    lossy = {name: files[name] for name in list(labels)[1:]}
    errors = divergences(lossy, unseen), divergences(lossy, unlike)
    costs = {name: json.loads((folder / name / "costs.json").read_text()) for name in OBJECTIVES}
    publish(
        "language_model-1-smollm2",
        title="SmolLM2-135M-Instruct",
        method=f"""Ours are calibrated on {len(SAMPLES)} passages of the Python reference. KL is the
        mean divergence of the next token from PyTorch's float32 model, in nats, on {len(UNSEEN)}
        other passages and on the text of the Apache licence. Decoding is {STEPS} tokens after a
        prompt of {PROMPT}, in a batch of one. All rows share one graph. The peer is ONNX Runtime's
        quantiser, with asymmetric blocks of 32, a 4-bit lookup table and its faster
        `accuracy_level`; it stores the tied table twice. An export's cost is its processor time
        and its peak memory.""",
        rows=[
            {
                "File": label,
                "MB": files[name].stat().st_size / 1e6,
                "KL, unseen": errors[0].get(name, ""),
                "KL, other text": errors[1].get(name, ""),
                "Prompt, ms": prompt[name] * 1e3,
                "Tokens a second": 1 / token[name],
                "Decoding ×": token["float32"] / token[name],
                **costs.get(name, {}),
            }
            for name, label in labels.items()
        ],
        packages=["onnxruntime", "transformers", "torch"],
        plot=["MB", "KL, unseen", "Decoding ×"],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1] if sys.argv[1:] else scratch))
