import copy

import pytest


class InlineWorkers:
    """Gives jobs to copies of the runner as torch does, so that a topology costs no processes."""

    def __init__(self, loader, runner):
        self.runners = [copy.deepcopy(runner) for _ in range(loader.num_workers)]

    def run(self, jobs, seed):
        return (self.runners[job[0] % len(self.runners)][job] for job in jobs)

    def close(self):
        pass


@pytest.fixture
def inline_workers(monkeypatch):
    monkeypatch.setattr("netwright.data._loader._pass.Workers", InlineWorkers)
