"""Run a loader, and check that a new one continues from every state on the way."""

import json
from contextlib import contextmanager

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def run(loader, epochs=2, at_start=lambda loader, epoch: None):
    """Return the events of a run, and the state after each."""
    events, states = [], []
    for epoch in loader.epochs(epochs):
        at_start(loader, epoch)
        for batch in loader:
            values = batch["x"] if isinstance(batch, dict) else batch
            events.append((epoch, loader.batch_index, values.tolist()))
            states.append(loader.state_dict())
        events.append(f"end of {epoch}")
        states.append(loader.state_dict())
    return events, states


def assert_resumes(make, make_resumed=None, stride=1, **options):
    events, states = run(make(), **options)
    assert len(events) > 4
    for done in range(1, len(states) + 1, stride):
        loader = (make_resumed or make)()
        loader.load_state_dict(json.loads(json.dumps(states[done - 1])))
        assert run(loader, **options)[0] == events[done:]
    return events


@contextmanager
def in_process_group(rank, world_size):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
