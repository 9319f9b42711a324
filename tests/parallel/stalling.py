"""Run the small GPT, but wait to be killed after `STALL_AT` steps, so that no test races with it.

Until the file `JOINED` exists, fewer than three ranks wait too: torchrun restarts them.
"""

import os
import runpy
import time
from pathlib import Path

import netwright as nw

step = nw.Checkpointer.step


def stalling(self):
    step(self)
    if self.steps == int(os.environ.get("STALL_AT", -1)):
        print("stalled", flush=True)
        time.sleep(600)


if joined := os.environ.get("JOINED"):
    if os.environ["WORLD_SIZE"] == "3":
        Path(joined).touch()
    elif not Path(joined).exists():
        time.sleep(600)
nw.Checkpointer.step = stalling
runpy.run_path(str(Path(__file__).parents[2] / "examples/small_gpt.py"), run_name="__main__")
