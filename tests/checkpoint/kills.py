"""Kill a run at random moments, and compare its end with an unbroken run's.

`python -m tests.checkpoint.kills 200` does so 200 times; add `--ranks 2` for DDP, and
`--incremental` or `--fsdp` for those modes.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import netwright as nw
from tests.compare import assert_same
from tests.processes import finish, started, wait_for

TRAIN = Path(__file__).with_name("train.py")


def newest(folder):
    return max(Path(folder).glob("step-*.safetensors"))


def assert_survives(folder, kills, *options, ranks=0):
    rng = random.Random(kills)
    options = *options, "--epochs", kills * max(1, ranks) // 2 + 2
    finish(TRAIN, folder / "unbroken", *options, "--every", 1000, ranks=ranks)
    for _ in range(kills):
        workers = rng.randrange(3)
        with started(TRAIN, folder / "killed", *options, "--workers", workers, ranks=ranks) as run:
            wait_for(run, "step", rng.randint(2, 10))
            time.sleep(rng.uniform(0, 0.004))  # it saves at every step, so most kills hit a save
    output = finish(TRAIN, folder / "killed", *options, ranks=ranks)
    assert not output.startswith("step 1\n")
    assert_same(nw.load(newest(folder / "killed")), nw.load(newest(folder / "unbroken")))
    left = sorted((folder / "killed").iterdir())[1:]  # but for the lock
    assert len(left) == 3 or ("--incremental" in options and 3 < len(left) < 30)
    for path in left:
        assert nw.load(path, key="netwright")["steps"] == int(path.name[5:14])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--ranks", type=int, default=0)
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        assert_survives(Path(name), args.kills, *options, ranks=args.ranks)
    print(f"identical after {args.kills} kills")
