"""The likely cause of a difference between two runs of a script, and its remedy."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise

from netwright.check._comparison import Difference, Runs, difference
from netwright.check._records import GENERATOR, GLOBAL_RNG, Record, differing

_MOST_NAMED = 5
_SEEDS = {
    "torch": ("torch's", "torch.manual_seed(0)"),
    "numpy": ("NumPy's", "numpy.random.seed(0)"),
    "python": ("Python's", "random.seed(0)"),
}
# By kind of variable, from the likeliest cause down.
_KINDS = {
    "scheduler": "scheduler",
    "optimizer": "optimizer",
    "loader": "loader",
    "generator": "random number generator",
    "parameter": "parameter",
    "module": "model or averaged model",
    "weights": "copy or average of the weights",
    "stateful": "object",
}
_IN_TRAINER = "Keep it in the model's buffers, or give its callback state_dict and load_state_dict."
_COPIES = "module", "weights"
_TRAINED = "scheduler", "optimizer", "parameter"


def _remedy(runs: Runs, for_checkpointer: str) -> str:
    return _IN_TRAINER if runs.first[0][0].in_trainer else for_checkpointer


def _unsaved(runs: Runs, kind: str, name: str) -> str:
    found = f"The {_KINDS[kind]} `{name}` is not in state, so it starts afresh on a resume."
    return f"{found} {_remedy(runs, 'Add it to state.')}"


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])


def of_nondeterminism(runs: Runs, found: Difference) -> str:
    a = runs.first[found.rank]
    b = runs.second[found.rank]
    until = [(x, y) for x, y in zip(a, b, strict=False) if x.step <= found.step]
    at_start = differing(a[0].state, b[0].state)
    unseeded = [name for name in _SEEDS if a[0].rng[name] != b[0].rng[name]]
    drawn = [n for n in unseeded if a[0].rng[n] != until[-1][0].rng[n]]
    variables = {
        name: variable.kind
        for x, y in until
        for name, variable in x.outside.items()
        if variable != y.outside.get(name, variable)
    }
    changed = {name for x, y in zip(a, b, strict=False) for name in differing(x.state, y.state)}
    if all(a[-1].state.get(n, "")[:1] != "#" for n in changed) and not at_start:
        return (
            "Only plain values differ, and no tensor does. If one is a time or a name, take it out "
            "of state; otherwise seed what it is drawn from."
        )
    if "torch" in drawn or (at_start and "torch" in unseeded):
        drawn = ["torch", *(name for name in drawn if name != "torch")]
    generators = [name for name in at_start if a[0].state.get(name, "").startswith(GENERATOR)]
    generators += [name for name, kind in variables.items() if kind == "generator"]
    if generators and "torch" not in drawn:
        return f"The random number generator {_listed(generators)} is unseeded. Give it a seed."
    if drawn and ("torch" in drawn or not at_start):
        owners, calls = zip(*map(_SEEDS.__getitem__, drawn), strict=True)
        return (
            f"The script uses {' and '.join(owners)} global random number generator unseeded. Call "
            f"{' and '.join(calls)} before building anything."
        )
    held = a[0].outside.items()
    built = [n for n, v in held if n in variables and "#" in "".join(v.values.values())]
    if early := at_start + built:
        return (
            f"{_listed(early[:1])} differs before the first step, so it comes from an unseeded "
            "random number generator, the clock, or the order of a set or a folder. Call "
            "torch.manual_seed(0), numpy.random.seed(0) and random.seed(0) before building it."
        )
    return (
        "The two runs began alike, with the same seeds. That leaves a nondeterministic kernel: "
        "call torch.use_deterministic_algorithms(True). Or an input differs: from an unseeded "
        "generator made on the spot, the clock, or the order of a set or a folder."
    )


def of_divergence(runs: Runs, found: Difference) -> str:
    first = runs.first[found.rank]
    killed = max(runs.restarts)
    restart = runs.restarts[killed].get(found.rank)
    if restart is not None and restart.step != killed:
        return (
            f"Killed after step {killed}, the script began again at step {restart.step}. "
            "It must save its whole state, and leave its checkpoints alone when it starts."
        )
    if found.entry == "steps":
        return "The loop counts from 0 again. Write it with loader.epochs(n) or loader.batches(n)."
    after_kill = next((record for record in first if record.step > killed), None)
    if after_kill is not None and after_kill.follows_save and after_kill.skipped:
        return after_kill.skipped[1]
    lost = _suspects(runs, found)
    causes = [_unsaved(runs, kind, lost[kind][0]) for kind in _KINDS if kind in lost]
    if omission := first[-1].omission:  # it may be among them, in other words
        causes = [omission, *(c for c in causes if c.partition(",")[0] not in omission)]
    if causes := causes or _outside_steps(runs, found.rank, killed):
        return " ".join(causes[:2])
    saved = next(record for record in first if record.step == killed)
    if restart is not None and found.entry in differing(saved.state, restart.state):
        return f"`{found.entry}` does not get its saved value back. Look at its load_state_dict."
    # What exists as soon as the script has started again is a cause, and the rest may be effects.
    held = restart.outside if restart is not None else {}
    counters, values = (_plain(lost.get(kind, []), first=held) for kind in ("counter", "value"))
    # So is a list, such as a replay buffer, though it is empty then.
    kept = [name for name in values if name in held or name not in lost["value"]]
    if counters and (not kept or counters[0] in held):
        remedy = _remedy(
            runs,
            "Count with checkpoints.steps, loader.batch_index and loader.epochs(n) in place of "
            "enumerate and range, or keep it in a dict in state.",
        )
        return (
            "A counter is kept in a plain variable, which starts afresh on a resume: "
            f"{_listed(counters)}. {remedy}"
            + (f" These start afresh too: {_listed(kept)}." if kept else "")
        )
    if variables := kept + counters or values:
        remedy = _remedy(runs, "Keep it in a dict in state.")
        return (
            "Something that changes is kept in a plain variable, which starts afresh on a resume. "
            f"It may be among these: {_listed(variables)}. {remedy}"
        )
    return "Something that changes is not saved. " + _remedy(
        runs,
        "Add it to state. Or code runs between two steps: what comes after step() is skipped on a "
        "resume, and what comes before the batch loop runs a second time.",
    )


def _suspects(runs: Runs, found: Difference) -> dict[str, list[str]]:
    """Name, by kind, the variables that differ by then on any rank, since ranks share gradients."""
    names: dict[str, list[str]] = {}
    for rank, first in runs.first.items():
        for lost in runs.lost(rank):
            kind = lost.unbroken.kind
            # A loader for validation is harmless, and stands still at most steps.
            is_idle = kind == "loader" and not _always_moves(first, lost.name)
            # A copy that has not been updated since the restart may be mere scratch space.
            is_stale = kind in _COPIES and not lost.has_changed
            if lost.record.step <= found.step and not is_idle:
                names.setdefault("value" if is_stale else kind, []).append(lost.name)
    return names


def _outside_steps(runs: Runs, rank: int, killed: int) -> list[str]:
    """Blame the code that runs between a step and the next batch, if a resume changed its work."""
    unbroken, resumed = (
        next((record.between for record in trace[rank] if record.step > killed), {})
        for trace in (runs.second, runs.resumed)
    )
    # Libraries draw from the generators that a script has no use for, and so has not seeded.
    unseeded = differing(runs.first[rank][0].rng, runs.second[rank][0].rng)
    for name in differing(resumed, unbroken):
        if (owner := name.removeprefix(GLOBAL_RNG)) != name and owner in unseeded:
            continue
        what = f"`{name}`" if owner == name else "the global RNG state"
        if name in resumed:
            return [
                f"Code before the batch loop changes {what}, and runs a second time on a resume. "
                "Move it after the batch loop, or before the with block."
            ]
        return [
            f"Code after step() changes {what}, and a resume skips it. Call step() last in the "
            "loop's body."
        ]
    return []


def _always_moves(records: list[Record], name: str) -> bool:
    steps = [record.outside.get(name) for record in records if record.event == "step"]
    return all(x != y for x, y in pairwise(steps))


def _plain(names: Iterable[str], first: Container[str] = ()) -> list[str]:
    """Name a list once for all its items, and leave out `_` and private attributes."""
    public = [name for name in names if name != "_" and "._" not in name]
    public.sort(key=lambda name: (name not in first, "." in name))
    return [*dict.fromkeys(re.sub(r"(\.\d+)+$", "", name) for name in public)]


def lost_outside(runs: Runs) -> tuple[Difference, str] | None:
    """Find a result that is not in the state and has no effect on it, such as an averaged model.

    A scratch copy is told apart by being right again whenever the script updates it.
    """
    for rank, first in runs.first.items():
        found = [*runs.lost(rank)]
        for_good = {lost.name for lost in found if lost.record is first[-1]}
        updated = {lost.name for lost in found if lost.has_changed}
        for record, name, unbroken, resumed, _ in found:
            kind = unbroken.kind
            is_result = (kind in _COPIES and name in updated) or (
                kind in _TRAINED and name in for_good
            )
            if is_result and (at := difference(record.step, rank, unbroken.values, resumed.values)):
                return at, _unsaved(runs, kind, name)
    return None


def skipped(runs: Runs) -> tuple[Difference, str] | None:
    """Find a change that followed a save, also where no kill has tried that checkpoint."""
    for rank, records in runs.first.items():
        for record in records:
            if record.skipped is not None:
                what, cause = record.skipped
                return Difference(record.step, rank, what, ("#", "#")), cause
    return None


def notes(runs: Runs) -> Iterator[str]:
    """Say what would keep a real run from resuming, or differed and may have an effect later."""
    if omission := runs.first[0][-1].omission:
        yield f"Without exact=False, this run is refused. {omission}"
    first, second = (trace[0][0].directory for trace in (runs.first, runs.second))
    if first != second:
        yield (
            f"The script chooses a new directory at each start ({first}, then {second}), so a "
            "real restart would find no checkpoint."
        )
    if names := _plain(lost.name for lost in runs.lost(0) if lost.unbroken.kind != "loader"):
        yield (
            f"These variables differ after a resume: {_listed(names)}. That is harmless if they "
            "are only printed. If they end the loop or steer later steps, they must be saved."
        )
    records = zip(runs.first[0], runs.second[0], runs.resumed[0], strict=False)
    has_drawn = any(x.rng["torch"] == y.rng["torch"] != z.rng["torch"] for x, y, z in records)
    if has_drawn and not runs.is_resized:
        yield (
            "Torch's global generator differs after a resume, because code before the batch loop "
            "draws from it again. No step that was checked used it."
        )
