import shutil
import subprocess
from pathlib import Path

import pytest

from netwright.exporter._write import _measure, _verify

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def node():
    """Run Node.js where it finds transformers.js, and return what it prints."""
    if not shutil.which("npm"):
        pytest.skip("needs Node.js")
    install = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(install, cwd=HERE, check=True)

    def run(*args, text):
        return subprocess.check_output(["node", *args], input=text, text=True, cwd=HERE)

    return run


@pytest.fixture(scope="module", autouse=True)
def _no_costs():
    """Skip the timing and the two new processes that only a report's latency and memory need."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_verify, "costs", lambda *_: _measure.Costs(1.0, 1.0, None, None))
        yield
