"""Size, error and latency of real models' exports, beside ONNX Runtime's quantisers.

`python -m benchmarks.exporter minilm piper` measures some of the models. With `--folder`, files
that are there already are only timed, and `--untimed` only makes them.
"""

import argparse
import logging
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import onnx
import onnx_ir as ir
import onnxruntime

import netwright as nw
from benchmarks import export_cases
from benchmarks.export_cases import Batch, Case
from benchmarks.harness import as_code, interleave, peak_memory, publish
from netwright.exporter._capture._torch._kernels import plain_pooling

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"], "1")
TIME = "Time over float32's"
ERROR = "Error, like the samples"


def dynamic(original: Path, path: Path, samples: list[Batch], **options: bool) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(original, path, **options)  # pre-processing would untie a tied table


def static(original: Path, path: Path, samples: list[Batch], **options: bool) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(samples), None)

    model = onnx.load(original)
    if model.opset_import[0].version < 13:  # scales per channel need that
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    has_images = any(node.op_type == "Conv" for node in model.graph.node)
    quantization.quantize_static(
        path,
        path,
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=None if has_images else ["MatMul", "Gather"],
        **options,
    )


def blocked(original: Path, path: Path, samples: list[Batch]) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.version_converter.convert_version(onnx.load(original), 21)  # it assumes that
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


PEERS = {
    (DEFAULT := "`quantize_dynamic`"): dynamic,
    (DYNAMIC := "`quantize_dynamic`, per channel"): partial(dynamic, per_channel=True),
    (STATIC := "`quantize_static`, per channel"): partial(static, per_channel=True),
    (STATIC_7 := "`quantize_static`, per channel, `reduce_range`"): partial(
        static, per_channel=True, reduce_range=True
    ),
    (N_BITS := "MatMulNBits, 4 bits"): blocked,
}


class Table(NamedTuple):
    title: str
    method: str
    peers: list[str]
    exports: list[dict]  # a budget may be a pair: a share, and the peer of whose error
    timed_batches: int = 2
    unlike: str = "Error, other photos"  # the heading for inputs from another source


def for_speed(max_error: float | tuple[float, str]) -> dict:
    return {"max_error": max_error, "optimize": "speed"}


TABLES = {
    "minilm": Table(
        "MiniLM",
        """Xenova/all-MiniLM-L6-v2, calibrated on 256 sentences of the Python reference and measured
        on 256 others, without padding. The other text is prose, law, German and code.
        The error is the relative L2 distance of the hidden states.
        MatMulNBits has blocks of 32 and `accuracy_level=4`, on MatMul and Gather. The larger budget
        is the error of `quantize_dynamic` per channel. Budgets for speed are
        [below](#encoders-for-speed).""",
        [DYNAMIC, DEFAULT, STATIC_7, N_BITS],
        [
            {"bits": 8, "optimize": "speed"},
            {"bits": 8},
            {"max_error": 0.05},
            {"max_error": (1, DYNAMIC)},
        ],
        timed_batches=8,
        unlike="Error, other text",
    ),
    "resnet": Table(
        "ResNet-50",
        """microsoft/resnet-50, calibrated on 64 crops of eight of scikit-image's photos. It is
        measured on 64 other crops of those, and on 40 crops of five other photos. The error is the
        logits' relative L2 distance. The budget for speed is half of `quantize_static`'s error.""",
        [STATIC, STATIC_7],
        [for_speed((0.5, STATIC)), {"max_error": 0.02}],
        timed_batches=1,
    ),
    "piper": Table(
        "Piper",
        """The voice en_US-ljspeech-medium without noise, calibrated on 32 sentences and measured on
        16 others. The error is the relative L2 distance of magnitude spectrograms.""",
        [DYNAMIC],
        [for_speed(0.05)],
        timed_batches=1,
    ),
    "recommender": Table(
        "The recommender example",
        """Hashed tables of random rows for 3,000 users and 2,000 items, scoring 20 to 35 items for
        64 users.
        The error is the scores' relative L2 distance.""",
        [DYNAMIC],
        [for_speed(0.03), {"max_error": 0.03}],
        timed_batches=800,
    ),
    "resnet18": Table(
        "ResNet-18",
        """timm/resnet18.a1_in1k, on the same photos as ResNet-50. The budget is half of
        `quantize_static`'s error.""",
        [STATIC],
        [for_speed((0.5, STATIC))],
        timed_batches=1,
    ),
}


class Outputs(dict):
    inputs: Batch


def session(path: Path, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def outputs(model: onnxruntime.InferenceSession, batches: list[Batch]) -> list[Outputs]:
    names, found = [output.name for output in model.get_outputs()], []
    for batch in batches:
        found.append(Outputs(zip(names, model.run(None, batch), strict=True)))
        found[-1].inputs = batch
    return found


def kept(path: Path, make: Callable):
    """Return what an earlier run left in `path`, or make it."""
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def export(original: Path, path: Path, options: dict) -> dict[str, float]:
    start = time.process_time()
    print(nw.export(original, path, **options), file=sys.stderr)
    return {"Export, s": time.process_time() - start, "Export, GB": peak_memory() / 1e9}


def make(name: str, folder: Path) -> tuple[dict[Path, dict], list[Batch]]:
    """Return each file with its row, and the batches to time."""
    table, original = TABLES[name], folder / f"{name}.onnx"

    def load() -> Case:
        case = getattr(export_cases, name)()
        nw.export(case.source, original, samples=case.samples[:2])
        # What takes a NaN through MaxPool would slow the peers' files down.
        ir.save(plain_pooling(ir.load(original)), original)
        case.source = None
        return case

    case, expected = kept(folder / f"{name}.case", load), {}
    rows = {original: {"File": "float32", "MB": original.stat().st_size / 1e6}}

    def error(path: Path, inputs: str, *, optimise: bool = True) -> float:
        batches = getattr(case, inputs)
        if inputs not in expected:
            expected[inputs] = outputs(session(original), batches)
        actual = outputs(session(path, optimise=optimise), batches)
        return (case.metric or export_cases.relative_l2)(expected[inputs], actual)

    def row(label: str, path: Path, options: dict) -> dict:
        if options:
            options = options | {"samples": case.samples, "metric": case.metric}
            with (
                patch.dict(os.environ, ONE_THREAD),
                ProcessPoolExecutor(1, get_context("spawn")) as pool,
            ):
                costs = pool.submit(export, original, path, options).result()
        else:
            costs = PEERS[label](original, path, case.samples) or {}
        cells = {"File": label, "MB": path.stat().st_size / 1e6, TIME: ""}
        cells[ERROR] = error(path, "unseen")
        if options.get("optimize") == "speed":
            cells["Without optimisations"] = error(path, "unseen", optimise=False)
        if case.unlike:
            cells[table.unlike] = error(path, "unlike")
        return cells | costs

    def add(label: str, options: dict) -> None:
        path = folder / f"{name}-{'-'.join(re.findall(r'[a-zA-Z0-9]+', label))}.onnx"
        rows[path] = kept(path.with_suffix(".row"), partial(row, label, path, options))

    for peer in table.peers:
        add(peer, {})
    for options in table.exports:
        if isinstance(budget := options.get("max_error"), tuple):
            peer = next(cells for cells in rows.values() if cells["File"] == budget[1])
            options = options | {"max_error": round(budget[0] * peer[ERROR], 3)}
        add(f"netwright, {as_code(options)}", options)
    count = table.timed_batches
    return rows, (case.unseen * count)[:count]


def measure(name: str, rows: dict[Path, dict], batches: list[Batch]) -> None:
    seconds = interleave({p: partial(outputs, session(p), batches) for p in rows}, rounds=15)
    for path, cells in rows.items():
        cells[TIME] = seconds[path] / next(iter(seconds.values()))
    publish(
        f"exporter-{list(TABLES).index(name) + 1}-{name}",
        title=TABLES[name].title,
        method=f"""{TABLES[name].method} ONNX Runtime's quantisers use int8 weights and uint8
        activations. The last two columns are the export's own processor time on one thread, and its
        peak memory, in a new process.""",
        rows=list(rows.values()),
        packages=["onnxruntime"],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(TABLES)}")
    parser.add_argument("--folder", type=Path, help="keeps the files")
    parser.add_argument("--untimed", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in args.models or TABLES:
        with tempfile.TemporaryDirectory() as folder:
            made = make(name, args.folder or Path(folder))
            if not args.untimed:
                measure(name, *made)
