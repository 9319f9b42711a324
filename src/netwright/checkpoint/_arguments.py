"""Checks of what the user passes to a driver."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

from netwright._io.files import StrPath
from netwright._io.storage import locate
from netwright.errors import ArgumentError


def place(argument: str, path: StrPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{argument} is a {type(path).__name__}. Give a path or a URL.")
    return locate(path)


def flag(argument: str, value: bool) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{argument} is {value!r}. Give True or False.")
    return value


def names(argument: str, given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(f"{argument} is {given!r}. Give a list of names, such as ['model'].")
    listed = list(given)
    for name in listed:
        if not isinstance(name, str):
            raise ArgumentError(f"{argument} holds a {type(name).__name__}. Give names from state.")
    return frozenset(listed)


def interval(every: int | timedelta | None) -> tuple[float, float]:
    """Return the steps and the seconds between saves. What is not counted is infinite."""
    if every is None:
        return math.inf, math.inf
    if isinstance(every, timedelta) and every > timedelta(0):
        return math.inf, every.total_seconds()
    if isinstance(every, Integral) and every is not True and every > 0:
        return int(every), math.inf
    raise ArgumentError(f"every is {every!r}. Give steps, a timedelta above 0, or None.")


def metrics(given: Mapping[str, Any]) -> dict[str, float]:
    """Return plain numbers. A tensor's `item` leaves its gradient behind."""
    with suppress(AttributeError, RuntimeError, ValueError):
        found = {name: v.item() if hasattr(v, "item") else v for name, v in given.items()}
        if all(isinstance(name, str) and isinstance(v, Real) for name, v in found.items()):
            return {name: float(value) for name, value in found.items()}
    raise ArgumentError(f"metrics is {given!r:.200}. Give names and numbers: {{'loss': 1.25}}.")
