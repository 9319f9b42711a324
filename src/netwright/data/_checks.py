"""Refuse bad arguments and states before anything has changed."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from netwright.data._order import MAX_SIZE, Indices
from netwright.errors import ArgumentError, StateError

STATE_VERSION = 1


def whole_number(name: str, value: Any, low: int = 0, high: int = MAX_SIZE) -> int:
    """Return an argument as a Python int within `low` and `high`."""
    try:
        number = operator.index(value)
    except TypeError:
        hint = " Pass its len()." if hasattr(value, "__len__") else ""
        raise ArgumentError(
            f"{name} must be an integer, not {type(value).__name__}.{hint}"
        ) from None
    if not low <= number <= high:
        limit = f"at least {low:,}" if number < low else f"at most {high:,}"
        raise ArgumentError(f"{name} is {number:,}, but must be {limit}.")
    return number


def whole_numbers(name: str, values: Any, each: str) -> Indices:
    """Return a copy of a list, array or tensor that has a count for `each` thing."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    elif not isinstance(values, np.ndarray | Mapping | str) and isinstance(values, Iterable):
        values = list(values)
    remedy = f"Give a list with one integer for each {each}."
    try:
        array = np.asarray(values)
    except ValueError:
        raise ArgumentError(f"{name} holds sequences. {remedy}") from None
    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is a {type(values).__name__}"
        raise ArgumentError(f"{name} {found}. {remedy}")
    if array.dtype.kind not in "iuf":
        array = np.array([whole_number(f"{name}[{n}]", x) for n, x in enumerate(array.tolist())])
    is_count = (array >= 0) & (array <= MAX_SIZE) & (np.floor(array) == array)
    if (bad := np.flatnonzero(~is_count)).size:
        raise ArgumentError(
            f"{name}[{bad[0]}] is {array[bad[0]]}, but must be an integer from 0 to 2**60."
        )
    return array.astype(np.int64)


def valid_seed(seed: object) -> int:
    """Return a seed in the range that `torch.manual_seed` takes."""
    return whole_number("seed", seed, -(2**63), 2**64 - 1)


def check_layout(state: object, own: Mapping[str, object], owner: str) -> None:
    """Refuse a state without the version and the entries of `own`, which is a whole one."""
    remedy = f"Pass what state_dict() of netwright's {owner} returned."
    if not isinstance(state, Mapping):
        raise StateError(f"{owner} cannot load a {type(state).__name__}. {remedy}")
    if state.get("version", STATE_VERSION) != STATE_VERSION:
        raise StateError(
            f"{owner} reads states of version {STATE_VERSION}, but this one has version "
            f"{state['version']!r}. Upgrade netwright."
        )
    if "kind" in state:
        check_same(state, {"kind": own["kind"]}, owner)
    if missing := [name for name in own if name not in state]:
        raise StateError(f"{owner} cannot load a state that lacks {', '.join(missing)}. {remedy}")
    for name, value in own.items():
        lowest = {"seed": -(2**63), "batch_index": -1}.get(name, 0)
        if type(value) is int and not (type(state[name]) is int and state[name] >= lowest):
            raise StateError(f"{owner} cannot load a state with {name} {state[name]!r}. {remedy}")


def check_same(saved: Mapping[str, object], own: Mapping[str, object], owner: str) -> None:
    """Refuse a state that differs from `own` in any of its entries, giving both values."""
    for name, value in own.items():
        if saved.get(name) != value:
            raise StateError(
                f"The state was saved with {name} {saved.get(name)!r}, but this {owner} has "
                f"{name} {value!r}, so continuing would lose or repeat samples. "
                f"Build the {owner} as it was, or start it without this state."
            )
