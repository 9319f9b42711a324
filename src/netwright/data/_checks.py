"""Refuse bad arguments and states before anything has changed."""

import operator
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from netwright.data._order import MAX_SIZE, Indices
from netwright.errors import ArgumentError, StateError

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0)]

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


def check_layout(state: Any, layout: type, kind: str) -> None:
    """Refuse a state of another version or kind, or one that does not have a layout."""
    header = parsed(state, dict[str, object], kind)
    if header.get("version", STATE_VERSION) != STATE_VERSION:
        raise StateError(
            f"{kind} reads states of version {STATE_VERSION}, but this one has version "
            f"{state['version']!r}. Upgrade netwright."
        )
    if "kind" in header:
        check_same(header, {"kind": kind}, kind)
    parsed(state, layout, kind)


def parsed(stored: object, layout: type[T], owner: str) -> T:
    """Return a part of a state as the type that it must have."""
    try:
        return msgspec.convert(stored, layout)
    except msgspec.ValidationError as error:
        raise StateError(
            f"{owner} cannot load this state, which is damaged or not its own: {error}. "
            f"Pass what state_dict() of netwright's {owner} returned."
        ) from None


def check_same(saved: Mapping[str, object], own: Mapping[str, object], owner: str) -> None:
    """Refuse a state that differs from `own` in any of its entries, giving both values."""
    for name, value in own.items():
        if saved.get(name) != value:
            raise StateError(
                f"The state was saved with {name} {saved.get(name)!r}, but this {owner} has "
                f"{name} {value!r}, so continuing would lose or repeat samples. "
                f"Build the {owner} as it was, or start it without this state."
            )
