"""Hashed tables take any int64, in the module and in the exported file. Others take only rows."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import netwright as nw

EXTREMES = [0, 1, -1, 2**31, 2**32, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)]
RAW = torch.cat(
    [
        torch.tensor(EXTREMES),
        torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, 500)),
    ]
)


def splitmix_row(number, size):
    x = number % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % 2**63 % size


def numbered(size):
    """Return a hashed table whose rows hold their own numbers."""
    tables = nw.EmbeddingBagCollection({"user": (size, 1)}, mode="sum", hashed=["user"])
    tables["user"].weight.data = torch.arange(size).float()[:, None]
    return tables


def rows(tables, ids):
    return tables({"user": ids[:, None]})[:, 0].long()


def test_the_hash_is_the_same_however_it_is_run():
    assert splitmix_row(0x9E3779B97F4A7C15, 2**63) == 0xE220A8397B1DCDAF % 2**63  # seed 0's first
    tables = numbered(1009)
    expected = [splitmix_row(number, 1009) for number in RAW.tolist()]
    assert rows(tables, RAW).tolist() == expected
    assert rows(tables, RAW[:3].int()).tolist() == expected[:3]
    assert rows(torch.compile(tables, fullgraph=True, backend="eager"), RAW).tolist() == expected
    with pytest.warns((DeprecationWarning, FutureWarning), match="torch.jit.script"):
        scripted = torch.jit.script(tables["user"])
    for table in tables["user"], scripted:
        assert table(RAW[:, None])[:, 0].tolist() == expected


@pytest.mark.parametrize("size", [1000, 1024, 1009])
@pytest.mark.parametrize("stride", [1, -1, 2, 1000, 1009, 1024, 2**32, -(2**47)])
def test_ids_spread_evenly(size, stride):
    counts = rows(numbered(size), torch.arange(50 * size) * stride).bincount(minlength=size)
    chi_squared = ((counts - 50) ** 2 / 50).sum()
    assert abs(chi_squared - size) < 4 * (2 * size) ** 0.5


@pytest.mark.parametrize("padding", [0, -1, 3])
def test_only_the_padding_id_is_padding(padding):
    tables = numbered(5)
    tables["user"].weight.data += 1
    tables["user"].padding_idx = padding
    ids = torch.arange(-50, 50)
    assert ids[rows(tables, ids) == 0].tolist() == [padding]


def test_an_unknown_table_cannot_be_hashed():
    with pytest.raises(nw.NetwrightError, match="hashed has 'users'"):
        nw.EmbeddingBagCollection({"user": (5, 1)}, hashed=["users"])


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"user": (1009, 64), "tags": (301, 64)}
        self.tables = nw.EmbeddingBagCollection(shapes, sparse=True, hashed=["user"])
        self.words = nn.Embedding(301, 64)

    def forward(self, user, tags, word):
        bags = self.tables({"user": user, "tags": tags})
        return torch.cat([bags, self.words(word)], 1)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-6),
        ({"bits": 8}, 0.05),
        pytest.param({"bits": 4}, 1, marks=pytest.mark.soak),
        pytest.param({"max_error": 0.1}, 1, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_the_file_takes_the_ids_that_the_module_takes(tmp_path, options, tolerance):
    def sample(users):
        return users[:, None], torch.randint(301, (len(users), 2)), torch.randint(301, users.shape)

    model, path = Scorer(), tmp_path / "scorer.onnx"
    nw.export(model, path, samples=[sample(torch.arange(n)) for n in range(20, 28)], **options)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session, inputs = onnxruntime.InferenceSession(path), sample(RAW)
    feeds = {name: ids.numpy() for name, ids in zip(("user", "tags", "word"), inputs, strict=True)}
    np.testing.assert_allclose(session.run(None, feeds)[0], model(*inputs).detach(), atol=tolerance)
    for name in "tags", "word":
        for outside in -1, -301, 301, 2**32 + 5, -(2**63):
            wrong = feeds[name].copy()
            wrong[-1] = outside
            with pytest.raises(Exception, match="out of data bounds"):
                session.run(None, feeds | {name: wrong})


@pytest.mark.soak
def test_large_tables_go_through_files_and_give_the_same_bytes(tmp_path, monkeypatch):
    samples = [(RAW[:n, None], RAW[:n, None] % 301, RAW[:n] % 301) for n in range(60, 68)]
    nw.export(Scorer(), tmp_path / "float.onnx", samples=samples)
    nw.export(tmp_path / "float.onnx", tmp_path / "a.onnx", samples=samples, max_error=0.05)
    for limit in (
        "_onnx.storage._LIGHT_LIMIT",
        "_onnx.proto.external._CHUNK",
        "exporter._spill._SMALLEST",
        "exporter._spill._MAPPED",
    ):
        monkeypatch.setattr(f"netwright.{limit}", 10_000)
    nw.export(tmp_path / "float.onnx", tmp_path / "b.onnx", samples=samples, max_error=0.05)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
