"""Measure how far a converted int8 MobileNetV2 ends from each of real Caffe2's engines.

`python -m tests.caffe2.check_int8 PYTHON`, where PYTHON has Caffe2 (see make_cases.py).
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.caffe2.test_operators import recorded, run

IN_CAFFE2 = """
import sys, numpy as np, make_dnnlowp_cases as cases
file, cases.ENGINE, *flags = sys.argv[1:]
cases.workspace.GlobalInit(["caffe2", "--caffe2_log_level=3", *flags])
for number in range(5):
    cases.mobilenet(str(number), width=32, size=64, classes=1000)
np.savez(file, **cases.arrays)
"""
ENGINES = {
    "DNNLOWP, slow path": ["DNNLOWP", "--caffe2_dnnlowp_force_slow_path=1"],
    "DNNLOWP": ["DNNLOWP"],
    "default": [""],
}


def main(python, folder):
    for title, options in ENGINES.items():
        command = [Path(python).absolute(), "-c", IN_CAFFE2, folder / "cases.npz", *options]
        subprocess.run(command, cwd=Path(__file__).parent, check=True)
        distances = []
        for case in recorded(folder / "cases.npz").values():
            actual, expected = run(case, folder)
            ((name, array),) = expected.items()
            distances.append(np.linalg.norm(actual[name] - array) / np.linalg.norm(array))
        print(f"{title}: {min(distances):.1%} to {max(distances):.1%}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
