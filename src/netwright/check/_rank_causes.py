"""Say why a run that resumes exactly on the same number of ranks differs on another."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from netwright.check._comparison import Difference, Runs
from netwright.check._records import Record, differing

# What a line of the script may show, and what that does.
_SEED = (
    r"(seed|default_rng|Random(State)?)\(.*(rank|RANK)",
    "seeds by rank. Use one seed on all ranks: nw.accumulate gives each batch its own RNG state.",
)
_REDUCTION = (
    r"\b(all_reduce|all_gather\w*|reduce_scatter\w*|dist\w*\.reduce)\(",
    "sums over ranks by hand, in an order that depends on their number. Use step.sum(values).",
)
_SCALING = (
    r"[*/]=? *[\w.]*(world_size|WORLD_SIZE|len\(step\))|(world_size|WORLD_SIZE)\S* *[*/]",
    "scales by the number of ranks, or by a rank's share. Use step.size: nw.accumulate already "
    "gives the mean over the whole step.",
)


def of_resize(runs: Runs, found: Difference) -> str:
    return " ".join(islice(_causes(runs, found), 2)) or (
        "Something depends on which batches a rank has, such as a sum over its own losses. Take "
        "sums with step.sum(values), and change nothing else within nw.accumulate."
    )


def _causes(runs: Runs, found: Difference) -> Iterator[str]:
    """Yield the causes that the runs give evidence for, from the likeliest down."""
    opening = runs.first[0][0]
    unbroken, resized = (_at(trace[0], found.step) for trace in (runs.first, runs.resumed))
    if not opening.has_micro_batches:
        yield (
            "The loader has no micro_batches, so what a step holds depends on the number of ranks. "
            "Give nw.DataLoader micro_batches=n, and loop over nw.accumulate(model, step)."
        )
        return
    if unbroken.threads != resized.threads:
        yield (
            f"The script runs on {unbroken.threads} and then on {resized.threads} threads, "
            "which changes rounding. Give torch.set_num_threads a fixed number."
        )
    is_fused = any(name.endswith(".fused") and v == "True" for name, v in resized.state.items())
    if is_fused and (unbroken.is_sharded or resized.is_sharded):
        yield "A fused optimizer rounds the tail of a shard differently. Drop fused=True."
    # nw.accumulate puts the global RNG state back, so a change comes from outside it.
    has_drawn = any(differing(a.rng, b.rng) for a, b in pairwise(runs.first[0]))
    if has_drawn or any("#rng" in value for value in opening.state.values()):
        yield from _in_source(opening, *_SEED)
    yield from _in_source(opening, *_REDUCTION)
    yield from _in_source(opening, *_SCALING)


def _at(records: list[Record], step: int) -> Record:
    return next((record for record in records[1:] if record.step == step), records[-1])


def _in_source(opening: Record, pattern: str, effect: str) -> Iterator[str]:
    for file in map(Path, opening.sources):
        for number, line in enumerate(file.read_text("utf-8", "replace").splitlines(), 1):
            if re.search(pattern, line.partition("#")[0]):
                yield f"Line {number} of {file.name} {effect}"
                return
