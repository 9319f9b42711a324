"""The small GPT ends on the hash of one process, whatever happens to its ranks."""

import functools
import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.processes import finish, kill, started, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples/small_gpt.py"
STEPS = 40


def options(folder):
    return "--out", folder, "--steps", STEPS


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        return finish(EXAMPLE, *options(folder)).splitlines()


def test_two_agents_go_on_when_a_third_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(is_host):
        return started(
            *("-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=9"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"),
            f"--rdzv-conf=is_host={is_host},keep_alive_interval=1,last_call_timeout=3",
            "--local-addr=127.0.0.1",
            EXAMPLE,
            *options(tmp_path),
            fork_children=True,
            env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        )

    with ExitStack() as stack:
        agents = [stack.enter_context(agent(is_host=number == 0)) for number in range(3)]
        first = min(agents, key=lambda process: str(process.pid))  # torchrun makes it rank 0
        lost = next(process for process in agents[1:] if process is not first)
        wait_for(first, "3 ranks")
        wait_for(first, "step", 3)
        kill(lost)
        lines = first.stdout.read().splitlines()
        assert [process.wait() for process in agents if process is not lost] == [0, 0]
    assert any(line.startswith("2 ranks") for line in lines)
    assert lines[-2:] == unbroken()[-2:]


def resized(sizes, reports):
    with tempfile.TemporaryDirectory() as folder:
        for ranks in sizes[:-1]:
            with started(EXAMPLE, *options(folder), ranks=ranks) as process:
                wait_for(process, "step", reports)
        return finish(EXAMPLE, *options(folder), ranks=sizes[-1]).splitlines()


@pytest.mark.parametrize("examples", [1, pytest.param(12, marks=pytest.mark.soak)])
def test_any_sequence_of_world_sizes(examples):
    sizes = st.lists(st.integers(0, 3 if examples == 1 else 6), min_size=3, max_size=4, unique=True)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(sizes, st.integers(2, 3))
    def check(sizes, reports):
        assert resized(sizes, reports)[-1] == unbroken()[-1]

    check()
