import pytest

from netwright.exporter._write import _measure, _verify


@pytest.fixture
def no_costs(monkeypatch):
    """Skip the timing and the two new processes that only a report's latency and memory need."""
    monkeypatch.setattr(_verify, "costs", lambda *_: _measure.Costs(1.0, 1.0, None, None))
