"""Codecs for the built-in types and the standard library."""

import argparse
import collections
import datetime as dt
import decimal
import fractions
import numbers
import pathlib
import struct
import types
import uuid
import zoneinfo
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from netwright.archive._types._registry import (
    USERS_CLASSES,
    Branch,
    Leaf,
    Unsavable,
    add,
    add_record,
    add_singletons,
    add_text,
    flatten,
    pairs,
)

MOST_COLLISIONS = 1000
_LONGEST_RANGE_BITS = 1 << 16


def _in_order(members: Collection[object]) -> list[object]:
    """Sort the members whose order would otherwise change from one process to the next."""
    return sorted(_spread(members), key=lambda own: repr(own) if type(own) in (str, bytes) else "")


def _spread(keys: Collection[object]) -> Collection[object]:
    """Refuse keys that were chosen to share a hash, which take quadratic time to insert."""
    if len(keys) > MOST_COLLISIONS:
        exempt = {str, *USERS_CLASSES.values()}
        hashes = collections.Counter(hash(key) for key in keys if type(key) not in exempt)
        if max(hashes.values(), default=0) > MOST_COLLISIONS:
            raise ValueError(f"more than {MOST_COLLISIONS:,} of its keys have the same hash.")
    return keys


def _split_mapping(mapping: Mapping[object, object]) -> Iterable[object]:
    _spread(mapping)  # what saves, loads
    return flatten(mapping)


def _build_dict(items: list[object]) -> dict[object, object]:
    if len(items) > MOST_COLLISIONS:
        _spread(items[::2])
    return dict(pairs(items))


def _fill_mapping(mapping: dict[Any, object], items: list[object]) -> None:
    mapping.clear()
    for key, value in _build_dict(items).items():
        mapping[key] = value


def _fill_set(members: set[object], items: list[object]) -> None:
    members.clear()
    members.update(_spread(items))


def _fill_ordered(mapping: dict[object, object], items: list[object]) -> None:
    _fill_mapping(mapping, items[1:])
    if isinstance(items[0], dict):
        vars(mapping).update(items[0])
    elif items[0] is not None:
        raise ValueError("its attributes are no dict")


def _fill_default(mapping: collections.defaultdict[object, object], items: list[Any]) -> None:
    if not (items[0] is None or isinstance(items[0], type)):  # only `_TYPES` are stored
        raise ValueError("its default factory is not a built-in type")
    mapping.default_factory = items[0]
    _fill_mapping(mapping, items[1:])


@numbers.Rational.register
class _LowestTerms(NamedTuple):
    numerator: int
    denominator: int


def _build_fraction(numerator: int, denominator: int) -> fractions.Fraction:
    if type(numerator) is not int or type(denominator) is not int or denominator < 1:
        raise ValueError("a Fraction needs two integers, the second above 0.")
    # It was saved in lowest terms, and reducing it again would take quadratic time.
    return fractions.Fraction(cast(numbers.Rational, _LowestTerms(numerator, denominator)))


def _bounds(start: int, stop: int, step: int) -> tuple[int, int, int]:
    if max(map(int.bit_length, (start, stop, step))) > _LONGEST_RANGE_BITS:
        raise ValueError(f"a range's bounds may have {_LONGEST_RANGE_BITS:,} bits at most.")
    return start, stop, step


def _float_text(value: float) -> str:
    """Spell a float out, with its bits where it is a NaN other than the usual one."""
    bits = struct.pack(">d", value)
    return repr(value) if struct.pack(">d", float(repr(value))) == bits else f"nan:{bits.hex()}"


def _float_of(text: str) -> float:
    if text.startswith("nan:"):
        return float(struct.unpack(">d", bytes.fromhex(text[4:]))[0])
    return float(text)


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise Unsavable("its time zone was read from a file. Use ZoneInfo(name).")
    return zone.key


def _add_container(
    cls: type, split: Callable[[Any], Iterable[object]], fill: Callable[[Any, list[Any]], object]
) -> None:
    add(Branch(name=cls.__name__, split=split, shell=cls, fill=fill), cls)


_TYPES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict),
        *(collections.OrderedDict, collections.Counter, collections.deque),
    )
} | {f"numpy.{cls.__name__}": cls for cls in np.sctypeDict.values() if cls.__module__ == "numpy"}

for _cls in str, pathlib.PurePosixPath, pathlib.PureWindowsPath, decimal.Decimal, uuid.UUID:
    add_text(_cls.__name__, _cls, str, _cls)
add_text("int", int, hex, lambda text: int(text, 16))  # decimal text is limited to 4,300 digits
add_text("float", float, _float_text, _float_of)
add(Leaf(name="bytes", to_bytes=bytes, from_bytes=bytes), bytes)
add(Leaf(name="bytearray", to_bytes=bytes, from_bytes=bytearray), bytearray)
add_singletons("type", type, _TYPES)
add_singletons("ellipsis", types.EllipsisType, {"...": ...})
add_record("complex", complex, lambda value: (value.real, value.imag), complex)
add_record(
    "range", range, lambda r: _bounds(r.start, r.stop, r.step), lambda *ends: range(*_bounds(*ends))
)
add(
    Branch(
        name="slice",
        split=lambda s: (s.start, s.stop, s.step),
        build=lambda items: slice(*items),
        hashes_items=True,
    ),
    slice,
)

add(Branch(name="tuple", split=iter, build=tuple, hashes_items=True), tuple)
add(
    Branch(
        name="frozenset",
        split=_in_order,
        build=lambda items: frozenset(_spread(items)),
        hashes_items=True,
    ),
    frozenset,
)
add(
    Branch(name="dict", split=_split_mapping, build=_build_dict, shell=dict, fill=_fill_mapping),
    dict,
)
_add_container(list, iter, list.extend)
_add_container(set, _in_order, _fill_set)
_add_container(collections.Counter, _split_mapping, _fill_mapping)
_add_container(
    collections.OrderedDict,
    lambda mapping: (vars(mapping) or None, *_split_mapping(mapping)),
    _fill_ordered,
)
_add_container(
    collections.defaultdict,
    lambda mapping: (mapping.default_factory, *_split_mapping(mapping)),
    _fill_default,
)
_add_container(
    collections.deque,
    lambda queue: (queue.maxlen, *queue),
    lambda queue, items: queue.__init__(items[1:], items[0]),
)
for _namespace in argparse.Namespace, types.SimpleNamespace:
    _add_container(
        _namespace,
        lambda namespace: flatten(vars(namespace)),
        lambda namespace, items: _fill_mapping(vars(namespace), items),
    )

add_text("Path", type(pathlib.Path()), pathlib.Path.as_posix, pathlib.Path)
add_record(
    "Fraction", fractions.Fraction, lambda f: map(int, f.as_integer_ratio()), _build_fraction
)

add_text("date", dt.date, dt.date.isoformat, dt.date.fromisoformat)
add_text("ZoneInfo", zoneinfo.ZoneInfo, _zone_key, zoneinfo.ZoneInfo)
add_record("timedelta", dt.timedelta, lambda d: (d.days, d.seconds, d.microseconds), dt.timedelta)
add_record("timezone", dt.timezone, lambda zone: zone.__reduce__()[1], dt.timezone)
for _clock in (dt.datetime, dt.time):
    add_record(
        _clock.__name__,
        cast("type[dt.time]", _clock),
        lambda value: (value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold),
        lambda text, zone, fold, cls=_clock: cls.fromisoformat(text).replace(
            tzinfo=zone, fold=fold
        ),
    )
