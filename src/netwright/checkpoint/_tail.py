"""Find work that follows a save and that a resume from it would skip.

A resume starts at the top of the loop. The *tail* is what a script runs between a save and the
loop's next turn, and it must leave the state as it was saved. Nothing here calls another rank.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch.optim.lr_scheduler import LRScheduler

from netwright._state._internal import ATTRIBUTES, GRADIENTS, RunState, digest, tree
from netwright.archive._internal import Snapshot
from netwright.checkpoint._omissions import is_for_statement
from netwright.errors import NetwrightError
from netwright.parallel._internal import capture_rng

Digests = dict[str, object]  # by the words for what was hashed


class Tail:
    """Compares the state at a save with that at the next turn, and reports what differs.

    A turn is the next batch or epoch of a loop over `loader.epochs` or `loader.batches`. In other
    loops, the end of one turn cannot be told from the top of the next, which a resume does run.
    There, only a scheduler counts that moves after `save()`, and did not before the first step.
    """

    def __init__(
        self, state: RunState, report: Callable[[str, str], None], save_again: Callable[[], None]
    ) -> None:
        self._state = state
        self._report = report
        self._save_again: Callable[[], None] | None = save_again
        parts = state.inventory().by_path.items()
        self._loaders = {path: part for path, part in parts if hasattr(type(part), "_on_turn")}
        self._schedulers = {tree.dotted(*p): s for p, s in parts if isinstance(s, LRScheduler)}
        self._positions = self._schedule()
        self._has_trained = False
        self._call = "save"
        self._is_within_step = False
        self._saved: tuple[Digests, Digests] | None = None  # the state, and the RNG state
        self._drawn: Digests = {}  # the generators that the tail drew from, as it left them
        for loader in self._loaders.values():
            loader._on_turn = self._turn

    def close(self) -> None:
        for loader in self._loaders.values():
            loader._on_turn = None

    def begin(self, call: str, *, is_within_step: bool = False) -> None:
        """Note the state, which a call of `save` or `step` has saved or might have."""
        cursors = (loader._cursor for loader in self._loaders.values())
        is_in_loop = any(c.held is not None and c.now is not c.held for c in cursors)
        self._call = call
        self._is_within_step = is_within_step
        self._saved = (self._digests(), _rng_digests()) if is_in_loop or is_within_step else None
        if call == "save" and self._has_trained:
            self._positions = self._schedule()

    def backward(self) -> None:
        """Note a backward pass, by which the next step has certainly begun."""
        for name, position in self._positions.items():
            if self._schedulers[name].last_epoch == position:
                continue
            if self._has_trained:
                self._report(f"`{name}`", "save")
            else:  # the script steps it at the top of its loop
                del self._schedulers[name]
        self._positions = {}
        self._has_trained = True

    def step(self) -> None:
        """Note that `step()` was called. Skipped draws matter if training shares the generator."""
        if self._drawn:
            for name in _differing(self._drawn, _rng_digests()):
                self._report(name, self._call)
            self._drawn = {}
        if self._saved is not None and self._is_within_step:
            self._compare()
        self._saved = None
        self._positions = {}

    def _turn(self) -> None:
        # A call of `next` may stand anywhere in the body of a loop.
        if self._saved is not None and is_for_statement(__name__):
            if self._compare() and self._call == "save" and self._save_again is not None:
                self._save_again()  # the run may be killed before its next step refuses it
                self._save_again = None
            self._positions = {}
        self._saved = None

    def _compare(self) -> bool:
        """Report what has changed since the save, and say whether anything has."""
        assert self._saved is not None
        state, rng = self._saved
        now = self._digests()
        if changed := _differing(state, now):
            clocks = _differing(now, self._digests())  # these differ whenever they are read
            changed = [name for name in changed if name not in clocks]
        if changed:
            self._report(" and ".join(changed[:3]), self._call)
        self._drawn = {name: new for name, new in _rng_digests().items() if new != rng.get(name)}
        return bool(changed or self._drawn)

    def _schedule(self) -> dict[str, int]:
        counting = (item for item in self._schedulers.items() if hasattr(item[1], "last_epoch"))
        return {name: scheduler.last_epoch for name, scheduler in counting}

    def _digests(self) -> Digests:
        """Leave out loaders and `eval()`, which a validation changes to no effect."""
        states = self._state.capture()
        loaders = {id(tree.at(states, path)): None for path in self._loaders}
        tensors = self._state.inventory().distinct.values()
        parts = {f"`{name}`": states[name] for name in self._state.entries}
        parts["a gradient"] = states[GRADIENTS]
        parts["an attribute of a module"] = states[ATTRIBUTES]
        parts["requires_grad"] = [tensor.requires_grad for tensor in tensors]
        found: Digests = {}
        for name, part in parts.items():
            hashes = {id(t): digest(t) for _, t in tree.walk(part) if isinstance(t, torch.Tensor)}
            with suppress(NetwrightError):  # the next save says what cannot be stored
                found[name] = Snapshot(tree.substitute(part, {**hashes, **loaders})).digest()
        return found


def _rng_digests() -> Digests:
    return {f"the global RNG state of {name}": digest([s]) for name, s in capture_rng().items()}


def _differing(before: Digests, now: Digests) -> list[str]:
    return [name for name in before if now.get(name) != before[name]]
