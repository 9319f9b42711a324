"""Run every kind of file that netwright writes in real Caffe2, and compare with ONNX Runtime.

`python -m tests.caffe2.check_written PYTHON`, where PYTHON has Caffe2 (see make_cases.py).
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import netwright as nw
from tests.caffe2.nets import FIXTURES, MODELS, arrays, assert_close, run

IN_CAFFE2 = """
import sys, pathlib, numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import workspace
from google.protobuf import text_format

for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    workspace.ResetWorkspace()
    for file in sorted(folder.glob("*.pb*")):
        net = caffe2_pb2.NetDef()
        text = file.suffix == ".pbtxt"
        text_format.Parse(file.read_text(), net) if text else net.ParseFromString(file.read_bytes())
        if not file.name.startswith("init"):
            for name, array in np.load(folder / "inputs.npz").items():
                workspace.FeedBlob(name, array)
        for _ in range(2 if file.name.startswith("predict") else 1):
            workspace.RunNetOnce(net)
    found = {name: workspace.FetchBlob(name) for name in (folder / "names").read_text().split()}
    found = {n: a.astype("S") if a.dtype == object else a for n, a in found.items()}
    np.savez(folder / "found.npz", **found)
"""


def variants(model, root):
    """Yield a folder, and the net that it should compute as."""
    feeds = arrays(model, "inputs")
    net = nw.caffe2.load(FIXTURES / model)
    for name in "whole.pb", "whole.pbtxt":
        (folder := root / f"{model}-{name}-file").mkdir()
        nw.caffe2.save(net, folder / name)
        yield folder, net
    for half in net.split_init():
        nw.caffe2.save(half, folder := root / f"{model}-halves")
    yield folder, net
    nw.export(net, folder := root / f"{model}-bytes", bits=8, samples=[feeds])
    yield folder, nw.caffe2.load(folder)
    if feeds[first := net.inputs[0]].dtype == np.float32:
        net.reroute(first, lambda op, x: op.Mul(op.Clip(x, min=-1, max=1), 0.5))
        net.add_output("twice", lambda op, x: op.Concat(x, x, axis=0), [first])
        net.add_output("bytes", lambda op: op.Cast(np.uint8([0, 200, 255]), to=1), [])
    for node in net.ir.graph:
        if "@" in node.outputs[0].name and not node.op_type.startswith("Int8"):
            net.expose(node.outputs[0].name)
    nw.caffe2.save(net, folder := root / f"{model}-edited")
    yield folder, net
    nw.caffe2.save(part := net.cut(net.inputs, net.outputs[-1:]), folder := root / f"{model}-cut")
    yield folder, part


def main(python, root):
    expected = {}
    for model in MODELS:
        feeds = arrays(model, "inputs")
        for folder, net in variants(model, root):
            expected[folder] = run(net, feeds)
            np.savez(folder / "inputs.npz", **feeds)
            (folder / "names").write_text(" ".join(net.outputs))
    training = FIXTURES / "complete_and_cut"
    for half in nw.caffe2.load(training / "complete_net.pb").split_init():
        nw.caffe2.save(half, folder := root / "training")
    width = nw.caffe2.load(folder).ir.graph[0].attributes["shape"].value[1]
    np.savez(folder / "inputs.npz", data=np.ones((2, width), "f"), label=np.int32([0, 1]))
    (folder / "names").write_text("loss")
    subprocess.run([python, "-c", IN_CAFFE2, root], check=True)
    assert np.isfinite(np.load(folder / "found.npz")["loss"])
    for folder, outputs in expected.items():
        with np.load(folder / "found.npz") as found:
            for name, array in outputs.items():
                assert_close(
                    array, found[name], tolerance=0.11 if "int8_conv" in folder.name else 1e-4
                )
    print(f"Caffe2 ran {len(expected) + 1} nets, and agrees on all")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*not UTF-8")
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
