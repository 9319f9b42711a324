"""`optimize="speed"` on real models, beside ONNX Runtime's quantisers.

`python -m benchmarks.speed minilm piper` measures some of the models. With `--folder`, files that
are there already are only timed, and `--untimed` only makes them.
"""

import argparse
import logging
import pickle
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import netwright as nw
from benchmarks import export_cases
from benchmarks.harness import interleave, peak_memory, publish

DYNAMIC, STATIC = "`quantize_dynamic`", "`quantize_static`"

# The title, the data, the peers, and each export. A budget may be a share of a peer's error.
MODELS = {
    "minilm": (
        "MiniLM",
        """Xenova/all-MiniLM-L6-v2, calibrated on 256 sentences of the Python reference and measured
        on 256 others. The error is the relative L2 distance of the hidden states.""",
        [DYNAMIC, STATIC],
        [{"max_error": (1, DYNAMIC)}, {"max_error": 0.05}, {"bits": 8}],
    ),
    "resnet": (
        "ResNet-50",
        """microsoft/resnet-50, calibrated on 64 crops of eight photos and measured on 64 other
        crops of those, and on 40 crops of five other photos. The error is the logits' relative L2
        distance.""",
        [STATIC],
        [{"max_error": (1, STATIC)}, {"max_error": (0.5, STATIC)}],
    ),
    "piper": (
        "Piper",
        """The voice en_US-ljspeech-medium without noise, calibrated on 32 sentences and measured on
        16 others. The error is the relative L2 distance of magnitude spectrograms.""",
        [DYNAMIC],
        [{"max_error": 0.05}],
    ),
    "recommender": (
        "The recommender example",
        """Two tables of 3,000 and 2,000 random rows of 32, scoring 20 to 35 items for 64 users.
        The error is the scores' relative L2 distance.""",
        [DYNAMIC],
        [{"max_error": 0.03}, {"max_error": 0.03, "optimize": "size"}],
    ),
}


def recommender() -> export_cases.Case:
    import torch

    torch.manual_seed(0)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/recommender.py"))
    rng = np.random.default_rng(0)
    batches = [
        {"user": rng.integers(3000, size=64), "candidates": rng.integers(2000, size=(64, count))}
        for count in [*range(20, 36)] * 2
    ]
    return export_cases.Case(example["Factors"](3000, 2000), batches[:16], batches[16:])


def quantise_with(peer: str, original: Path, path: Path, samples: list) -> None:
    """Set a peer up as its documentation advises for x86: pre-processed, uint8 × int8."""
    from onnxruntime import quantization
    from onnxruntime.quantization.shape_inference import quant_pre_process

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(samples), None)

    model = onnx.load(original)
    if peer == STATIC and model.opset_import[0].version < 13:  # scales per channel need that
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, path)
    quant_pre_process(path, path, skip_symbolic_shape=True)
    types = quantization.QuantType
    if peer == DYNAMIC:
        quantization.quantize_dynamic(path, path, per_channel=True, weight_type=types.QInt8)
    else:
        has_images = any(node.op_type == "Conv" for node in model.graph.node)
        quantization.quantize_static(
            path,
            path,
            Reader(),
            per_channel=True,
            activation_type=types.QUInt8,
            op_types_to_quantize=None if has_images else ["MatMul", "Gather"],
        )


def export(original: Path, path: Path, options: dict) -> dict[str, float]:
    start = time.process_time()
    print(nw.export(original, path, **{"optimize": "speed"} | options), file=sys.stderr)
    return {"Export, CPU s": time.process_time() - start, "Export, GB": peak_memory() / 1e9}


def session(path: Path, *, optimise: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def outputs(model: onnxruntime.InferenceSession, batches: list) -> list[dict]:
    names = [output.name for output in model.get_outputs()]
    return [dict(zip(names, model.run(None, batch), strict=True)) for batch in batches]


def kept(path: Path, make):
    """Return what an earlier run left in `path`, or make it."""
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def make(name: str, folder: Path) -> tuple[dict[Path, dict], list]:
    """Return each file with its row, and some batches to time."""
    original = folder / f"{name}.onnx"

    def load() -> tuple:
        case = getattr(export_cases, name, recommender)()
        nw.export(case.source, original, samples=case.samples[:2])
        case.source, model = None, session(original)
        return case, outputs(model, case.unseen), outputs(model, case.unlike or [])

    case, expected, expected_unlike = kept(folder / f"{name}.case", load)
    metric = case.metric or export_cases.relative_l2

    def row(path: Path, how: str | dict) -> dict:
        if isinstance(how, str):
            cells, costs = {"File": how}, quantise_with(how, original, path, case.samples) or {}
        else:
            cells = {"File": f"netwright, `{', '.join(f'{k}={v!r}' for k, v in how.items())}`"}
            options = how | {"samples": case.samples, "metric": case.metric}
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                costs = pool.submit(export, original, path, options).result()
        cells["MB"] = path.stat().st_size / 1e6
        for heading, optimise in ("Unseen error", True), ("Without optimisations", False):
            actual = outputs(session(path, optimise=optimise), case.unseen)
            cells[heading] = metric(expected, actual)
        if case.unlike:
            cells["On other photos"] = metric(expected_unlike, outputs(session(path), case.unlike))
        return cells | {"Time over float32's": None} | costs

    rows = {original: {"File": "float32", "MB": original.stat().st_size / 1e6}}
    for number, how in enumerate([*MODELS[name][2], *MODELS[name][3]]):
        if isinstance(how, dict) and isinstance(budget := how.get("max_error"), tuple):
            peer = next(cells for cells in rows.values() if cells["File"] == budget[1])
            how = {"max_error": round(budget[0] * peer["Unseen error"], 3)}
        path = folder / f"{name}-{number}.onnx"
        rows[path] = kept(path.with_suffix(".row"), partial(row, path, how))
    return rows, case.unseen


def measure(name: str, rows: dict[Path, dict], batches: list) -> None:
    count = {"minilm": 8, "recommender": 16}.get(name, 2)
    batches = batches[:count] * (50 if name == "recommender" else 1)
    runs = {path: partial(outputs, session(path), batches) for path in rows}
    seconds = interleave(runs, rounds=15)
    for path, cells in rows.items():
        cells["Time over float32's"] = seconds[path] / next(iter(seconds.values()))
    publish(
        f"speed-{list(MODELS).index(name) + 1}-{name}",
        title=f"{MODELS[name][0]}, for speed",
        method=f"""{MODELS[name][1]} The peers are pre-processed, with int8 weights per channel and
        uint8 activations. netwright's rows have `optimize="speed"` unless they say otherwise. The
        last columns are the export's own processor time, over all cores, and its peak memory, in a new process.""",
        rows=list(rows.values()),
        packages=["onnxruntime"],
        plot=["Time over float32's"],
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
