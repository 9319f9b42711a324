"""What the ranks check in the background, on the copy that is about to be written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from netwright._io.threads import in_threads
from netwright._state._internal import RunState, digest, finite, tree
from netwright.errors import CheckpointError
from netwright.store._internal import Contents

_DTYPES = {"F16": torch.half, "BF16": torch.bfloat16, "F32": torch.float, "F64": torch.double}
_DTYPES["C64"] = torch.float


class DivergedError(CheckpointError):
    """A checkpoint was not written, since it lacks a rank's tensor. The next one will have it."""


class Review:
    """Compares the tensors that were presumed alike, and looks for weights that are not finite.

    A rank that writes no copy of a tensor digests it now, while the one that does is copying.
    """

    def __init__(
        self,
        contents: Contents,
        state: RunState,
        presumed: Mapping[Any, torch.Tensor],
        *,
        was_finite: bool,
    ) -> None:
        self._state = state
        self._was_finite = was_finite
        blocks = {}
        self._weights: dict[tuple[str, int], int] = {}  # with the worst that each may hold
        weights = state.weights
        allowed = {_address(t): state.masks.get(n, finite.FINITE) for n, t in weights.items()}
        default = None if allowed else finite.INFINITE  # with no parameters, any array may be one
        for role, snapshot in contents.parts.items():
            for owner, number in snapshot.owners:
                address = _address(owner)
                blocks[address] = role, number
                if (worst := allowed.get(address, default)) is not None:
                    self._weights[role, number] = worst
        places = {key: blocks.get(_address(tensor)) for key, tensor in presumed.items()}
        self._staged = {key: place for key, place in places.items() if place}
        self._digests: dict[Any, str] = {}
        live = [(key, presumed[key].nbytes) for key in places if key not in self._staged]
        in_threads(lambda key: self._digests.update({key: digest(presumed[key])}), live)

    def __call__(self, contents: Contents, ranks: Any) -> None:
        found = ranks.each(partial(self._look, contents))
        contents.non_finite = next((name for name, _ in found if name), None)
        first: dict[Any, str] = {}
        each = (item for _, digests in found for item in digests.items())
        differing = [key[0] for key, value in each if first.setdefault(key, value) != value]
        for path in differing:
            self._state.distrust(path)
        if differing:
            raise DivergedError(
                f"{tree.dotted(*differing[0])} has begun to differ among the ranks."
            )

    def _look(self, contents: Contents) -> tuple[str | None, dict[Any, str]]:
        parts = contents.parts
        staged = {key: parts[role].blocks[n].checksum() for key, (role, n) in self._staged.items()}
        return self._first_non_finite(contents), self._digests | staged

    def _first_non_finite(self, contents: Contents) -> str | None:
        for (role, number), allowed in self._weights.items():
            block = contents.parts[role].blocks[number]
            changed = contents.changed.get(role) if self._was_finite else None
            if block.code in _DTYPES and block.size and (changed is None or block.name in changed):
                chunks = (torch.frombuffer(c, dtype=_DTYPES[block.code]) for c in block.chunks())
                if any(finite.worst(chunk) > allowed for chunk in chunks):
                    return block.name
        return None


def _address(owner: object) -> object:
    return (owner.device, owner.data_ptr()) if isinstance(owner, torch.Tensor) else id(owner)
