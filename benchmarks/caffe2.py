"""Load, save and convert a net whose init net takes 100 MB."""

import tempfile
from pathlib import Path

import numpy as np

import netwright as nw
from benchmarks.harness import interleave, publish
from netwright.caffe2._schema import NetDef


def write(folder: Path) -> None:
    (folder / "seed.pbtxt").write_text('op { type: "Relu" input: "x" output: "y" }')
    net, rng = nw.caffe2.load(folder / "seed.pbtxt"), np.random.default_rng(0)
    for _ in range(5):
        weight = rng.standard_normal((2000, 2000), np.float32) / 45
        net.reroute("y", lambda op, y, weight=weight: op.FC(y, weight, np.zeros(2000, np.float32)))
    for half in net.split_init():
        nw.caffe2.save(half, folder / "float")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(root := Path(scratch))
        net = nw.caffe2.load(root / "float")
        file = root / "float/init_net.pb"
        seconds = interleave(
            {
                "protobuf's parsing alone": lambda: NetDef.FromString(file.read_bytes()),
                "`load`": lambda: nw.caffe2.load(root / "float"),
                "`save`": lambda: nw.caffe2.save(net, root / "copy"),
                "`to_onnx`": lambda: nw.caffe2.to_onnx(net),
            },
            rounds=3,
        )
    publish(
        "caffe2-1-large",
        title="A 100 MB net",
        method="""Five FC layers of 2,000 × 2,000. Caffe2 itself does not run on this Python, so
        parsing is the floor.""",
        rows=[{"task": name, "s": value} for name, value in seconds.items()],
        packages=["protobuf"],
    )
