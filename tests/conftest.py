"""Settings and fixtures that every test shares."""

import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.processes import run

# Tests run side by side and start processes of their own; idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of them compiles the source anew
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Keep what is imported from the garbage collector, which Accelerate and torch.export call."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_threads():
    """A loader with micro-batches, and a resumed run, set the threads of the whole process."""
    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    yield
    if torch and torch.get_num_threads() != before:
        torch.set_num_threads(before)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report all their objects as leaked


@pytest.fixture
def cli():
    """Run the real command: `cli("inspect", path)` gives a CompletedProcess with text output.

    A command that imports torch starts sooner with `preload="torch"`.
    """

    def command(*args, preload="base", **options):
        result = run("-m", "netwright", *args, preload=preload, **options)
        assert "Traceback" not in result.stderr
        return result

    return command
