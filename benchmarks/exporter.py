"""Size, error and latency of real models' smallest files, beside ONNX Runtime's quantisers.

`python -m benchmarks.exporter minilm piper` measures some of the models. With `--folder`, files
that are there already are only timed, and `--untimed` only makes them.
"""

import argparse
import logging
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import onnx
import onnxruntime

import netwright as nw
from benchmarks import export_cases
from benchmarks.harness import interleave, peak_memory, publish
from benchmarks.speed import DYNAMIC, kept, quantise_with, session

N_BITS = "MatMulNBits"
PEERS = (
    """`quantize_dynamic` and `quantize_static` are in [the tables for speed](#export-for-speed)."""
)

# The title, the method, and each file: a peer's, or the options of an export.
MODELS = {
    "minilm": (
        "MiniLM",
        f"""Xenova/all-MiniLM-L6-v2, calibrated on 256 sentences of the Python reference and
        measured on 256 others, without padding. The error is the relative L2 distance of the hidden
        states. MatMulNBits is 4 bits in blocks of 32 at `accuracy_level=4`, on MatMul and Gather.
        {PEERS}""",
        [
            N_BITS,
            {"bits": 8, "samples": None},
            {"bits": 8},
            {"max_error": 0.05},
            {"max_error": 0.14},
        ],
    ),
    "resnet": (
        "ResNet-50",
        f"""microsoft/resnet-50, calibrated on 64 crops of eight of scikit-image's photos and
        measured on 64 other crops of those, and on 40 crops of five other photos. The error is the
        logits' relative L2 distance. {PEERS}""",
        [{"max_error": 0.02}],
    ),
    "piper": (
        "Piper",
        f"""The voice en_US-ljspeech-medium without noise, calibrated on 32 sentences and measured
        on 16 others. The error is the relative L2 distance of magnitude spectrograms. {PEERS}""",
        [{"max_error": 0.05}],
    ),
    "distilgpt2": (
        "distilgpt2",
        """distilbert/distilgpt2 (81.9 million parameters) from PyTorch, without a key-value cache,
        calibrated on 4,096 tokens of the Python reference and measured on 4,096 others. The error
        is the rise in perplexity. `quantize_dynamic` is pre-processed, and int8 per channel.""",
        [DYNAMIC, {"max_error": 0.02}],
    ),
}


class Outputs(dict):
    inputs: export_cases.Batch


def export(name: str, path: Path, options: dict) -> dict[str, float]:
    case = getattr(export_cases, name)()
    start = time.process_time()
    options = {"samples": case.samples, "metric": case.metric} | options
    print(nw.export(case.source, path, **options), file=sys.stderr)
    return {"Export, CPU s": time.process_time() - start, "Export, GB": peak_memory() / 1e9}


def four_bits(original: Path, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(original), 21)  # it assumes that
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def outputs(model: onnxruntime.InferenceSession, batches: list) -> list[Outputs]:
    names, found = [output.name for output in model.get_outputs()], []
    for batch in batches:
        found.append(Outputs(zip(names, model.run(None, batch), strict=True)))
        found[-1].inputs = batch
    return found


def make(name: str, folder: Path) -> tuple[dict[Path, dict], list]:
    """Return each file with its row, and some batches to time."""
    original = folder / f"{name}.onnx"

    def load() -> export_cases.Case:
        case = getattr(export_cases, name)()
        nw.export(case.source, original, samples=case.samples[:2])
        case.source = None
        return case

    case = kept(folder / f"{name}.case", load)

    def row(path: Path, how: str | dict) -> dict:
        label, costs = how, {}
        if how == N_BITS:
            four_bits(original, path)
        elif how == DYNAMIC:
            quantise_with(how, original, path, case.samples)
        else:
            label = f"netwright, `{', '.join(f'{key}={value}' for key, value in how.items())}`"
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                costs = pool.submit(export, name, path, how).result()
        cells = {"File": label, "MB": path.stat().st_size / 1e6}
        metric, models = case.metric or export_cases.relative_l2, [session(original), session(path)]
        for heading, batches in ("Unseen error", case.unseen), ("On other photos", case.unlike):
            if batches:
                cells[heading] = metric(*(outputs(model, batches) for model in models))
        return cells | {"Time over float32's": None} | costs

    rows = {original: {"File": "float32", "MB": original.stat().st_size / 1e6}}
    for number, how in enumerate(MODELS[name][2]):
        path = folder / f"{name}-{number}.onnx"
        rows[path] = kept(path.with_suffix(".row"), partial(row, path, how))
    return rows, case.unseen[:4]


def measure(name: str, rows: dict[Path, dict], batches: list) -> None:
    runs = {path: partial(outputs, session(path), batches) for path in rows}
    seconds = interleave(runs, rounds=9)
    for path, cells in rows.items():
        cells["Time over float32's"] = seconds[path] / next(iter(seconds.values()))
    publish(
        f"exporter-{list(MODELS).index(name) + 1}-{name}",
        title=MODELS[name][0],
        method=f"""{MODELS[name][1]} The last columns are the export's own processor time, over all
        cores, and its peak memory, in a new process.""",
        rows=list(rows.values()),
        packages=["onnxruntime"],
        plot=["MB"],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, help="keeps the files")
    parser.add_argument("--untimed", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in args.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            made = make(name, args.folder or Path(folder))
            if not args.untimed:
                measure(name, *made)
