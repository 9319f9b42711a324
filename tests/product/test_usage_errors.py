"""Every command meets a usage error with one message, and writes nothing."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import netwright as nw
from netwright.cli._app import app
from tests.caffe2.nets import FIXTURES
from tests.exporter.models import batches, mlp

COMMANDS = {
    "inspect": "inspect IN",
    "verify": "verify IN",
    "diff": "diff IN IN",
    "convert": "convert IN -o OUT",
    "export": "export IN -o OUT",
    "reroute": "reroute IN --tensor x --op Relu -o OUT",
    "cut": "cut IN --to a -o OUT",
    "split-init": "split-init IN -o OUT",
    "complete": "complete IN IN -o OUT",
    "join": "join IN IN --connect x=x -o OUT",
    "set-shape": "set-shape IN --shape x=4,64 -o OUT",
    "rename": "rename IN x=image -o OUT",
    "to-opset": "to-opset IN --opset 21 -o OUT",
    "metadata": "metadata IN --set author=me -o OUT",
}
WRITING = [name for name, line in COMMANDS.items() if "OUT" in line]


def without_data(path):
    onnx.save(mlp(), path, save_as_external_data=True, location="weights.bin")
    path.with_name("weights.bin").unlink()


BAD_INPUTS = {
    "missing": ("a.onnx", lambda path: None, "does not exist"),
    "empty": ("a.onnx", lambda path: path.touch(), "is empty"),
    "pointer": (
        "a.onnx",
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        "Git LFS",
    ),
    "folder": ("a.onnx", lambda path: path.mkdir(), "folder"),
    "another format": ("a.txt", lambda path: path.write_text("hello, world"), "is not an archive"),
    "external data": ("a.onnx", without_data, "weights.bin|already ONNX"),
    "cut short": (
        "a.onnx",
        lambda path: path.write_bytes(mlp().SerializeToString()[:999]),
        "truncated|already ONNX",
    ),
    "boastful header": (
        "a.safetensors",
        lambda path: path.write_bytes(b"\0\0\0\1\0\0\0\0{}"),
        "header|no graph",
    ),
}


def invoke(name, source, output):
    words = [str({"IN": source, "OUT": output}.get(word, word)) for word in COMMANDS[name].split()]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_every_command_is_covered(cli):
    listed = cli("--help").stdout.partition("Commands:")[2]
    names = {line.split()[0] for line in listed.strip().splitlines()}
    assert names == {*COMMANDS, "adopt", "average", "check"}  # which take no single file


@pytest.mark.parametrize("case", BAD_INPUTS)
@pytest.mark.parametrize("name", COMMANDS)
def test_a_bad_input(name, case, tmp_path):
    file, make, cause = BAD_INPUTS[case]
    make(source := tmp_path / f"é {file}")
    before = set(tmp_path.iterdir())
    with pytest.raises(nw.NetwrightError, match=cause) as caught:
        invoke(name, source, tmp_path / ("out.pt" if "safet" in file else "out.onnx"))
    assert str(tmp_path) in str(caught.value)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", WRITING)
def test_a_bad_output(name, tmp_path):
    source = FIXTURES / "lenet" if name == "convert" else tmp_path / "in.onnx"
    onnx.save(mlp(), tmp_path / "in.onnx")
    with pytest.raises(nw.NetwrightError, match="same as the input"):
        invoke(name, source, source)
    if name != "complete":
        with pytest.raises(nw.NetwrightError, match="cannot be (written|created)"):
            invoke(name, source, tmp_path / "in.onnx/out.onnx")
        assert invoke(name, source, tmp_path / "a b é.onnx").exit_code == 0
    assert onnx.load(tmp_path / "in.onnx") == mlp()


def test_a_read_only_target(tmp_path):
    onnx.save(mlp(), tmp_path / "in.onnx")
    (target := tmp_path / "out.onnx").write_text("old")
    target.chmod(0o444)
    # Root may write anything, unless it gives that up.
    prefix = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override"]
    command = [
        *prefix,
        sys.executable,
        "-m",
        "netwright",
        "export",
        tmp_path / "in.onnx",
        "-o",
        target,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "read-only" in result.stderr
    assert target.read_text() == "old"


# The command signals itself: a short export can end before another process gets round to it.
INTERRUPTED_AT_FIRST_PROGRESS = """
import os, signal
from netwright.cli import _terminal, main

_terminal.note = lambda stage: os.kill(os.getpid(), signal.SIGINT)
main()
"""


def test_ctrl_c(tmp_path):
    onnx.save(mlp(), tmp_path / "in.onnx")
    np.savez(tmp_path / "x.npz", x=np.concatenate([batch["x"] for batch in batches()]))
    before = set(tmp_path.iterdir())
    command = [sys.executable, "-c", INTERRUPTED_AT_FIRST_PROGRESS]
    command += ["export", "in.onnx", "-o", "out.onnx", "--max-error", "0.01", "--samples", "x.npz"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 130
    assert result.stderr.endswith("interrupted\n")
    assert "Traceback" not in result.stderr
    assert set(tmp_path.iterdir()) == before


def test_names_from_a_file_stay_text(cli, tmp_path):
    name = "[bold red]x\x1b[2J\n"
    net = nw.Net(mlp())
    net.rename("x", name)
    net.save(tmp_path / "a.onnx")
    nw.save({name: np.zeros(2)}, tmp_path / "a.safetensors")
    for file in "a.onnx", "a.safetensors":
        printed = cli("inspect", tmp_path / file).stdout
        assert "[bold red]x\\x1b[2J\\n" in printed
        assert "\x1b" not in printed
    assert name in json.loads(cli("inspect", tmp_path / "a.onnx", "--json").stdout)["inputs"]
    refusal = cli("cut", tmp_path / "a.onnx", "--to", "q", "-o", tmp_path / "b.onnx", status=1)
    assert "\x1b" not in refusal.stderr
