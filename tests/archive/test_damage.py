"""Damage is refused by name, and a failed save leaves the old file whole."""

import json
import pickle
import time

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.errors import ArchiveError
from tests.archive.crafted import craft
from tests.processes import run, started

STATE = {"a": np.arange(4.0), "b": {"c": np.ones(3, np.uint8), "d": b"\xff" * 70, "e": "text"}}


@pytest.mark.parametrize("mmap", [False, True])
def test_any_flipped_bit_and_any_truncation_is_refused(path, mmap):
    nw.save(STATE, path)
    whole = path.read_bytes()
    flipped = (
        whole[:place] + bytes([whole[place] ^ mask]) + whole[place + 1 :]
        for place in range(len(whole))
        for mask in [(1, 0x20, 0xFF)[(place + mmap) % 3]]
    )
    for content in (
        *flipped,
        *(whole[:size] for size in range(1 + mmap, len(whole), 2)),
        whole + b"\0",
    ):
        path.write_bytes(content)
        with pytest.raises(ArchiveError, match="damaged"):
            nw.load(path, mmap=mmap)


def test_a_key_reads_only_its_own_bytes(path):
    nw.save(STATE, path)
    path.write_bytes(path.read_bytes().replace(b"\xff" * 70, b"\xfe" * 70))
    with pytest.raises(ArchiveError, match=r"the bytes of 'b\.d' do not match"):
        nw.load(path)
    assert nw.load(path, key="a").tolist() == [0, 1, 2, 3]
    assert nw.load(path, verify=False)["b"]["d"] == b"\xfe" * 70
    with pytest.raises(ArchiveError, match="no key 'z'. Its keys are: 'a', 'b'"):
        nw.load(path, key="z")


def table(*nodes):
    return {"root": [0], "nodes": nodes, "orders": {}}


def plain(**entry):
    text = json.dumps({"x": entry}).encode()
    return len(text).to_bytes(8, "little") + text + b"\0" * 4


def test_a_file_written_from_the_specification_loads(path):
    array = ["numpy.ndarray", {"data": 0, "dtype": "int16", "shape": [2], "offset": 2}]
    path.write_bytes(craft(table(["dict", ["a", [1], "b", 1.5]], array), b"..\1\0\2\0"))
    assert repr(nw.load(path)) == "{'a': array([1, 2], dtype=int16), 'b': 1.5}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (craft(table(["list", []]), version="3"), "format version 3.*Upgrade netwright"),
        (pickle.dumps({"a": 1}), "pickle.*netwright convert"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "is empty"),
        ((10**7).to_bytes(8, "little") + b"{}", "claims 10,000,000 bytes of a file of 10"),
        ((10**8 + 1).to_bytes(8, "little") + b"{}", "does not start like"),
        (plain(dtype="U8", shape=[2**50], data_offsets=[0, 2**50]), "but the file has"),
        (plain(dtype="F32", shape=[2**50], data_offsets=[0, 4]), "impossible"),
        (craft(table(["os.system", "echo"])), "'os.system', is not registered"),
        (craft(table(["tuple", [[0]]])), "malformed"),
        (craft(table(["list", [[7]]])), "malformed"),
        (craft("[" * 100_000), "malformed"),
        (craft(table(["numpy.ndarray", {"data": 0, "shape": [2**40]}])), "reaches outside"),
        (craft(table(["torch.Tensor", {"data": 0, "strides": [-1]}])), "reaches outside"),
        (craft(table(["numpy.ndarray", {"data": 0, "dtype": "O", "shape": [2]}])), "viewed as"),
        (craft(table(["numpy.objects", [[1]]], ["tuple", [2**40]])), "cannot fill"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(nw.NetwrightError, match=message):
        nw.load(path)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hooks": [print]}, r'state\["hooks"\]\[0\] cannot be saved.*no code'),
        ({3: torch.nn.ReLU()}, r"state\[3\].*state_dict\(\)"),
        ([{object(): 1}], r"state\[0\]\.keys\(\)\[0\].*register_class"),
        ((np.ma.masked_array([1]),), r"state\[0\].*MaskedArray"),
    ],
)
def test_an_unsavable_object_is_located(path, state, message):
    nw.save("old", path)
    with pytest.raises(ArchiveError, match=message):
        nw.save(state, path)
    assert (nw.load(path), list(path.parent.iterdir())) == ("old", [path])


def test_a_write_that_fails_leaves_the_old_file(path):
    nw.save("old", path)
    code = (
        "import resource, sys, netwright as nw, numpy as np; save = nw.save;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6));"
        "save(np.ones(10**6), sys.argv[1])"
    )
    result = run("-c", code, path, status=1, preload="base")
    assert "cannot be written: File too large" in result.stderr
    assert (nw.load(path), list(path.parent.iterdir())) == ("old", [path])


def test_a_kill_leaves_a_whole_file(path):
    code = (
        "import itertools, sys, netwright as nw, numpy as np\n"
        "for n in itertools.count(): nw.save(np.full(10**6, n), sys.argv[1]); print(flush=True)"
    )
    for delay in (0.003, 0.007, 0.012):
        with started("-c", code, path, preload="base") as saver:
            saver.stdout.readline()
            time.sleep(delay)
        assert np.unique(nw.load(path)).size == 1
