"""The small GPT ends on the hash of one process, whatever happens to its ranks."""

import functools
import os
import re
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.processes import finish, started, wait_for

EXAMPLE = Path(__file__).with_name("stalling.py")
STEPS = 20


def options(folder):
    return "--out", folder, "--steps", STEPS


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        return finish(EXAMPLE, *options(folder)).splitlines()


def test_two_agents_go_on_when_a_third_is_killed(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "JOINED": str(tmp_path / "joined")}

    def agent(**variables):
        return started(
            *("-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=9"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"),
            "--rdzv-conf=is_host=False,keep_alive_interval=1,last_call_timeout=2",
            "--local-addr=127.0.0.1",
            EXAMPLE,
            *options(tmp_path / "run"),
            fork_children=True,
            env=os.environ | shared | variables,
        )

    with agent() as one, agent() as other:
        with agent(STALL_AT="9") as lost:
            wait_for(lost, "stalled")
        lines = [line for process in (one, other) for line in process.stdout.read().splitlines()]
        assert [one.wait(), other.wait()] == [0, 0]
    assert any(re.match("2 ranks, from step [1-9]", line) for line in lines)
    assert set(unbroken()[-2:]) <= set(lines)


def resized(sizes, stride):
    with tempfile.TemporaryDirectory() as folder:
        for restart, ranks in enumerate(sizes[:-1], 1):
            variables = os.environ | {"STALL_AT": str(restart * stride)}
            with started(EXAMPLE, *options(folder), ranks=ranks, env=variables) as process:
                wait_for(process, "stalled")
        return finish(EXAMPLE, *options(folder), ranks=sizes[-1]).splitlines()


@pytest.mark.parametrize("examples", [1, pytest.param(12, marks=pytest.mark.soak)])
def test_any_sequence_of_world_sizes(examples):
    sizes = st.lists(st.integers(0, 3 if examples == 1 else 6), min_size=3, max_size=4, unique=True)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(sizes, st.integers(5, 6))
    def check(sizes, stride):
        assert resized(sizes, stride)[-1] == unbroken()[-1]

    check()
