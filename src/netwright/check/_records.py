"""What `netwright check` and the script that it runs tell each other."""

from typing import Literal

from msgspec import Struct

PLAN = "NETWRIGHT_CHECK"  # the environment variable that holds a `Plan` as JSON

Fingerprints = dict[str, str]  # by dotted name: a short value as it is, or "#" and a hash
Event = Literal["start", "step", "end"]
GENERATOR = "#rng:"  # begins the hash of a random number generator
GLOBAL_RNG = "netwright.rng."  # begins the name of a global one, among the names of the state
ABSENT = "nothing"  # stands in for a fingerprint that only the other side has


class Plan(Struct):
    """What one start of the script is to do."""

    checkpoints: str  # stands in for the run's directory
    records: str  # the folder where each rank appends its `Record`s, and None when it halts
    resumes_at: int | None  # the step after which the last start was killed
    stop_at: int | None  # the step after which to halt
    steps: int | None  # or how many to take; without either, as many as are cheap
    saves: bool  # before it halts
    awaits_save: bool  # it halts only after the script's own `save()`, which follows that step
    watched: list[int]  # the steps after which to note `Record.between`
    whole_tensors: bool  # fingerprints must not depend on the number of ranks
    log: str | None  # the file for what the logger "netwright" says
    command: int  # the process that waits for it


class Variable(Struct):
    """Something that the script holds outside `state`."""

    kind: str
    values: Fingerprints


class Record(Struct):
    """What one rank saw at one moment."""

    event: Event
    step: int
    epoch: int | None
    accumulating: bool  # no optimizer was stepped in this step
    directory: str
    state: Fingerprints
    rng: Fingerprints
    outside: dict[str, Variable]
    omission: str | None  # for which the run would have been refused by now
    follows_save: bool  # the script has called `save()` since the last step
    skipped: tuple[str, str] | None  # what it has changed after a save, and the cause in words
    threads: int
    is_sharded: bool
    between: Fingerprints  # what changed from the last record until this step's batch was loaded
    in_trainer: bool  # Lightning's or Transformers', where the user writes no `state`
    has_micro_batches: bool
    sources: list[str]  # the script's own files, at the start


Trace = dict[int, list[Record]]  # by rank


def differing(a: Fingerprints, b: Fingerprints) -> list[str]:
    return [name for name in a | b if a.get(name) != b.get(name)]
