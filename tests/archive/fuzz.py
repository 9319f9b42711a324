"""Fuzz the reader: `pip install atheris`, then `python -m tests.archive.fuzz -max_total_time=300`.

Checksums would stop nearly every input at the door, so a mutated node table is written into a
file that is valid otherwise. Anything but a result or a `NetwrightError` is a finding.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["netwright.archive"]):
    import netwright as nw
    from netwright.archive._file._layout import Block, Layout

from tests.golden import contents

FOLDER = tempfile.TemporaryDirectory()
FILE, CORPUS = Path(FOLDER.name, "file.safetensors"), Path(FOLDER.name, "corpus")


def seed():
    """Fill the corpus with the files and tables of some values, and return entries for them."""
    CORPUS.mkdir()
    for name, value in contents.values().items():
        nw.save(value, file := CORPUS / name)
        table = file.read_bytes().partition(b'"netwright.table":"')[2].partition(b'}"')[0]
        (CORPUS / f"{name}.table").write_bytes(table.replace(b'\\"', b'"') + b"}")
    return [Block(f"{n}", "F32", (2, 12), 96, lambda: [memoryview(bytes(96))]) for n in range(12)]


def read(data):
    if data.startswith(b"{"):
        Layout.standalone(data.decode(errors="replace"), BLOCKS, {}).write(FILE)
    else:
        FILE.write_bytes(data)
    for options in {}, {"framework": "numpy", "unknown": "keep", "mmap": True}:
        with contextlib.suppress(nw.NetwrightError):
            nw.load(FILE, **options)


if __name__ == "__main__":
    BLOCKS = seed()
    atheris.Setup([*sys.argv, "-rss_limit_mb=4000", "-timeout=10", str(CORPUS)], read)
    atheris.Fuzz()
