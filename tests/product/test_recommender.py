import csv
import filecmp
import re
import runpy
from pathlib import Path

import pytest

import netwright as nw
from tests.processes import finish, started, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/recommender.py"
example = runpy.run_path(str(EXAMPLE))
PAIRS = [(f"Müller, {user}", f'"{item}";') for user, item in example["generated"]()[:25_000]]


def write(path, pairs, encoding="utf-8", before="", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(before)
        csv.writer(file, **dialect).writerows(
            [("user", "item", "time"), *((*p, "1") for p in pairs), ("", "", "")]
        )
    return path


@pytest.mark.soak
def test_the_shipped_scorer_beats_popularity(tmp_path):
    printed = finish(EXAMPLE, write(tmp_path / "a.csv", PAIRS), "--out", tmp_path, "--epochs", 6)
    popular, before, after = map(float, re.findall(r"(?:popular|export) +([\d.]+)%", printed))
    assert before > 5 * popular
    assert after == pytest.approx(before, abs=1.5)


@pytest.mark.soak
def test_killed_and_resumed_on_other_ranks_it_ships_the_bytes_of_one_process(tmp_path):
    def command(name):
        return EXAMPLE, tmp_path / "a.csv", "--out", tmp_path / name, "--epochs", 40

    write(tmp_path / "a.csv", PAIRS[:2000])
    finish(*command("alone"))
    with started(*command("ranks"), ranks=3) as process:
        wait_for(process, "epoch")
        while not nw.checkpoints(tmp_path / "ranks/checkpoints"):
            wait_for(process, "epoch")
    assert not (tmp_path / "ranks/model.onnx").exists()
    assert "epoch 1 of" not in finish(*command("ranks"), ranks=2)
    assert filecmp.cmp(tmp_path / "alone/model.onnx", tmp_path / "ranks/model.onnx", shallow=False)


def test_numbers_are_ids_as_they_are():
    names = "7", "-9223372036854775808", "007", "9223372036854775808", "Müller"
    ids = [*map(example["raw_id"], names)]
    assert ids[:2] == [7, -(2**63)]
    assert len(set(ids)) == len(ids)
    assert all(-(2**63) <= each < 2**63 for each in ids)


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16", "delimiter": "\t"},
        {"delimiter": ";", "lineterminator": "\r"},
        {"delimiter": ";", "before": "sep=;\r\n"},
        {"before": "Orders, by day\n\nShop 7,,\n"},
        {"delimiter": ";", "before": "Orders, by day, by shop\n"},
        {"delimiter": "\t", "quoting": csv.QUOTE_ALL},
    ],
)
def test_a_spreadsheets_csv_is_the_same_data(options, tmp_path):
    assert example["read_pairs"](write(tmp_path / "a.csv", PAIRS[:200], **options)) == PAIRS[:200]


@pytest.mark.parametrize(
    ("pairs", "encoding", "cause"),
    [
        (PAIRS[:200], "cp1252", "not UTF-8"),
        (PAIRS[:200], "utf-16-le", "not UTF-8"),
        (PAIRS[:3], "utf-8", "has 3 different"),
        ([*PAIRS[:3], ("a", "")], "utf-8", "line 5, lacks"),
    ],
)
def test_a_bad_csv_is_explained(pairs, encoding, cause, tmp_path):
    with pytest.raises(SystemExit, match=cause):
        example["read_pairs"](write(tmp_path / "a.csv", pairs, encoding))
