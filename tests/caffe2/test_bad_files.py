"""Whatever is wrong with a NetDef, each use of it works or gives a `NetwrightError`."""

import contextlib

import pytest

import netwright as nw
from netwright.cli import _nets
from netwright.errors import NetwrightError
from tests.caffe2.nets import FIXTURES, MODELS, arrays, netdef
from tests.graph.mutations import mutated


def check(seed, folder):
    model = MODELS[seed % len(MODELS)]
    damaged = "init" if seed // len(MODELS) % 4 == 3 else "predict"
    for half in "init", "predict":
        net = netdef(FIXTURES / model / f"{half}_net.pb")
        data = mutated(net, seed) if half == damaged else net.SerializeToString()
        (folder / f"{half}_net.pb").write_bytes(data)
    feeds = arrays(model, "inputs")
    with contextlib.suppress(NetwrightError):
        net = nw.caffe2.load(folder)
        for use in (
            lambda: _nets.inspect(folder, as_json=False),
            lambda: nw.caffe2.save(net, folder / "copy"),
            lambda: nw.caffe2.save(nw.Net.complete(*net.split_init()), folder / "whole.pb"),
            lambda: nw.caffe2.save(net.cut(outputs=net.outputs[:1]), folder / "part"),
            lambda: nw.caffe2.to_onnx(net),
            lambda: nw.caffe2.to_onnx(net, sample=feeds),
        ):
            with contextlib.suppress(NetwrightError):
                use()


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@pytest.mark.parametrize(
    "seeds", [range(0, 52, 3), pytest.param(range(3000), marks=pytest.mark.soak)]
)
def test_mutated_nets(seeds, tmp_path, capsys):
    for seed in seeds:
        check(seed, tmp_path)
    assert "\x1b" not in capsys.readouterr().out
