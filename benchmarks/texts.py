"""Text to calibrate language models on, and text of four other kinds to measure them on.

The prose and the German were written by a language model for this benchmark.
"""

import argparse
import inspect
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np


def passages(text: str) -> list[str]:
    """Return a text's prose in shuffled pieces of about 170 tokens."""
    pieces = [""]
    for paragraph in dict.fromkeys(" ".join(lines.split()) for lines in text.split("\n\n")):
        letters = sum(character.isalpha() or character == " " for character in paragraph)
        if len(paragraph) > 120 and letters > 0.9 * len(paragraph):
            if len(pieces[-1]) > 600:
                pieces.append("")
            pieces[-1] = f"{pieces[-1]}\n\n{paragraph}".strip()
    return np.random.default_rng(0).permutation(pieces[:-1]).tolist()


def _paragraphs(name: str) -> list[str]:
    text = Path(__file__).with_name(name).read_text(encoding="utf-8")
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


_REFERENCE = passages("\n\n".join(topics.values()))
_CODE = inspect.getsource(argparse)

SAMPLES = _REFERENCE[:64]
ALIKE = _REFERENCE[64:80]
OTHER = {
    "prose": _paragraphs("prose.txt"),
    "law": passages((Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8"))[:6],
    "German": _paragraphs("german.txt"),
    "code": [_CODE[start : start + 700] for start in range(10_000, 70_000, 10_000)],
}
