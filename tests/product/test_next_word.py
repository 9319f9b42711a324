"""The main job as a user runs it: train, kill, resume, ship."""

import re
import runpy
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.processes import finish, run, started, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/next_word.py"
TEXT = "\n\n".join(topics.values())[:60_000]


def command(text, out, workers=0):
    return EXAMPLE, text, "--out", out, "--workers", workers


@pytest.mark.soak
def test_a_killed_run_ships_the_bytes_of_an_unbroken_one(tmp_path):
    clean, windows = tmp_path / "clean.txt", tmp_path / "from Windows é.txt"
    clean.write_text(TEXT, encoding="utf-8")
    windows.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"

    printed = finish(*command(clean, unbroken), preload=None)  # with a hash seed of its own
    for workers, checkpoints in (2, 3), (0, 5), (3, 4):
        with started(*command(windows, broken, workers)) as process:
            wait_for(process, "step ", checkpoints)
    resumed = finish(*command(windows, broken, 1))

    assert int(re.search(r"resumed at step (\d+)", resumed)[1]) > 0
    assert "\nstep " in resumed
    assert (broken / "model.onnx").read_bytes() == (unbroken / "model.onnx").read_bytes()
    unigram, before, after = (
        float(re.search(rf"{label} +([\d.]+)", printed)[1])
        for label in ("unigram model", "before export", "after export")
    )
    assert before < 0.7 * unigram
    assert after == pytest.approx(before, rel=0.01)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"one two three", "too short, at 3 words"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "short", "utf-16"],
)
def test_a_bad_text_is_explained(tmp_path, content, cause):
    text = tmp_path / "text.txt"
    if content is not None:
        text.write_bytes(content)
    result = run(*command(text, tmp_path / "out"), status=1)
    assert re.fullmatch(f"error: {re.escape(str(text))} .*{cause}.*\n", result.stderr)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_marks_stay_in_their_word(tmp_path, form):
    words = ["việt", "தமிழ்", "señor", "!"] * 600
    (path := tmp_path / "text.txt").write_text(
        unicodedata.normalize(form, " ".join(words)), "utf-8"
    )
    assert runpy.run_path(str(EXAMPLE))["read_words"](path) == words
