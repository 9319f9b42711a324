"""What `netwright check` and the script that it runs tell each other."""

from typing import TypedDict

PLAN = "NETWRIGHT_CHECK"  # the environment variable that holds a `Plan` as JSON

Fingerprints = dict[str, str]  # by dotted name: a short value as it is, or "#" and a hash
GENERATOR = "#rng:"  # begins the hash of a random number generator


class Plan(TypedDict):
    checkpoints: str  # stands in for the run's directory
    records: str  # the folder where each rank appends its `Record`s
    resumes_at: int | None  # the step after which the last start was killed
    stop_at: int | None  # the step after which to halt
    steps: int | None  # or how many to take; without either, as many as are cheap
    saves: bool  # before it halts
    command: int  # the process that waits for it


class Variable(TypedDict):
    """Something that the script holds outside `state`."""

    kind: str
    type: str
    values: Fingerprints


class Record(TypedDict, total=False):
    event: str  # opened, start, step, end or halt
    step: int
    epoch: int | None
    accumulating: bool  # no optimizer was stepped in this step
    directory: str
    state: Fingerprints
    rng: Fingerprints
    outside: dict[str, Variable]
    torch_loaders: list[int]  # how many batches each live iterator has given
