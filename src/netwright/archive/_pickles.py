"""Read a file of `torch.save` without running code from it.

torch's `weights_only` reader is used, and is also allowed the plain types that archives keep.
NumPy's own unpickling trusts its input with pointers, so arrays are rebuilt here instead.
"""

import argparse
import collections
import datetime as dt
import decimal
import fractions
import pathlib
import pickle
import re
import types
import uuid
import zipfile
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from netwright._extras import needs_extra
from netwright.archive._types._dtypes import Dtype, from_spec, ml_dtypes
from netwright.archive._types._numpy import (
    BIT_GENERATORS,
    build_random_state,
    build_seed_sequence,
    with_state,
)
from netwright.archive._types._registry import qualified
from netwright.errors import ArchiveError

_PLAIN = (
    *(bool, int, float, str, bytes, list, tuple, frozenset, dict, range, slice),
    *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, uuid.UUID),
    *(dt.date, dt.datetime, dt.time, dt.timedelta, dt.timezone),
)


class _Dtype:
    """Takes what pickle says of a dtype."""

    def __init__(self, code: object, *_: object) -> None:
        self.dtype: Dtype = from_spec(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, order, inner, names, fields, itemsize, *rest = state
        if inner is not None:
            self.dtype = np.dtype((inner[0].dtype, inner[1]))
        elif names is not None:
            formats = [fields[n][0].dtype for n in names]
            offsets = [fields[n][1] for n in names]
            spec = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
            spec["aligned"] = bool(rest[1] & 0x80)
            self.dtype = np.dtype(spec)  # type: ignore[call-overload]
        elif self.dtype.kind in "mM":
            unit, count = rest[-1][1][:2]
            self.dtype = from_spec(f"{order}{self.dtype.kind}8[{count}{unit.decode()}]")
        elif self.dtype.isbuiltin != 2:  # 2 is a type from another package
            self.dtype = self.dtype.newbyteorder(order)


class _StandIn:
    """Takes what pickle says of one of NumPy's objects, and makes its `value` safely."""

    def __init__(self, *_: object) -> None:
        self.value: object = None


class _Array(_StandIn):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, described, is_fortran, data = state
        if described.dtype.kind == "O":
            self.value = np.fromiter(data, object, len(data)).reshape(shape)
        else:
            flat = np.frombuffer(bytearray(data + b""), described.dtype)  # refuses object fields
            self.value = flat.reshape(shape, order="F" if is_fortran else "C")


class _Seed(_StandIn):
    def __setstate__(self, state: tuple[object, ...]) -> None:
        names = "entropy", "n_children_spawned", "pool", "pool_size", "spawn_key"
        fields = {name: _plain(item) for name, item in zip(names, state, strict=False)}
        self.value = build_seed_sequence({k: v for k, v in fields.items() if k != "pool"})


class _Bits(_StandIn):
    def __setstate__(self, state: object) -> None:
        own, seed = state if isinstance(state, tuple) else (state, None)
        self.value = with_state(_plain(own), _plain(seed) or 0)


class _Generator(_StandIn):
    def __init__(self, bits: object = None, *_: object) -> None:
        self.value = np.random.Generator(_plain(bits)) if isinstance(bits, _Bits) else None

    def __setstate__(self, state: object) -> None:  # before NumPy 2
        self.value = np.random.Generator(with_state(_plain(state)))


class _RandomState(_StandIn):
    def __setstate__(self, state: object) -> None:
        self.value = build_random_state(_plain(state))


def _plain(value: object) -> Any:
    return _Rebuilder().finished(value)


def _scalar(described: _Dtype, data: bytes) -> object:
    return np.frombuffer(data, described.dtype)[0] if data else described.dtype.type()


def _fraction(*parts: object) -> fractions.Fraction:
    numbers = str(parts[0]).split("/") if len(parts) == 1 else parts  # text before Python 3.11
    return fractions.Fraction(*map(int, numbers))  # type: ignore[arg-type]


def _zone(key: str, _: object) -> zoneinfo.ZoneInfo:
    return zoneinfo.ZoneInfo(key)


def _attribute(owner: object, name: object) -> object:
    if owner is not zoneinfo.ZoneInfo or name != "_unpickle":
        raise pickle.UnpicklingError("GLOBAL getattr")
    return _zone


class _Rebuilder:
    """Stands in for the containers that torch's reader cannot fill, and then builds them."""

    def __init__(self) -> None:
        self._finishers: dict[int, tuple[object, Callable[[Any], object]]] = {}
        self._done: dict[int, tuple[object, object]] = {}

    def defaultdict(self, factory: Callable[[], object] | None = None) -> dict[object, object]:
        items: dict[object, object] = {}
        self._finishers[id(items)] = items, lambda full: collections.defaultdict(factory, full)
        return items

    def deque(self, _: object = (), maxlen: int | None = None) -> list[object]:
        items: list[object] = []
        self._finishers[id(items)] = items, lambda full: collections.deque(full, maxlen)
        return items

    def finished(self, value: object) -> object:
        """Return a value with the real thing in place of each stand-in."""
        if id(value) in self._done:
            return self._done[id(value)][1]
        result = value.dtype if isinstance(value, _Dtype) else value
        result = value.value if isinstance(value, _StandIn) else result
        self._done[id(value)] = value, result
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self.finished(item)
        elif isinstance(value, list):
            value[:] = map(self.finished, value)
        elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
            self.finished(vars(value))
        elif type(value) is tuple:
            result = tuple(map(self.finished, value))
        elif isinstance(result, np.ndarray) and result.dtype.kind == "O":
            result.flat[:] = np.fromiter(map(self.finished, result.flat), object, result.size)
        if id(value) in self._finishers:
            result = self._finishers[id(value)][1](value)
        self._done[id(value)] = value, result
        return result


def _allowed(rebuilder: _Rebuilder) -> dict[str, object]:
    """Return what each name that a pickle may use stands for."""
    allowed: dict[str, object] = {f"{c.__module__}.{c.__name__}": c for c in _PLAIN}
    native = type(pathlib.Path())
    for module in ("pathlib", "pathlib._local"):
        for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
            name = pure.__name__.removeprefix("Pure")
            allowed[f"{module}.Pure{name}"] = pure
            allowed[f"{module}.{name}"] = native if native.__name__ == name else pure
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        allowed |= {f"{module}._reconstruct": _Array, f"{module}.scalar": _scalar}
    allowed |= {f"ml_dtypes.{name}": name for name in ml_dtypes()}
    for cls in *BIT_GENERATORS.values(), np.random.SeedSequence:  # only ever an argument
        allowed[qualified(cls)] = cls.__name__
    numbers = (cls for cls in np.sctypeDict.values() if issubclass(cls, np.number | np.bool_))
    return (
        allowed
        | {qualified(cls): cls for cls in numbers}
        | {
            "numpy.ndarray": _Array,
            "numpy.dtype": _Dtype,
            "numpy.random._pickle.__bit_generator_ctor": _Bits,
            "numpy.random._pickle.__generator_ctor": _Generator,
            "numpy.random._pickle.__randomstate_ctor": _RandomState,
            "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _Seed,
            "fractions.Fraction": _fraction,
            "collections.defaultdict": rebuilder.defaultdict,
            "collections.deque": rebuilder.deque,
            "builtins.Ellipsis": ...,
            "builtins.getattr": _attribute,
            "zoneinfo.ZoneInfo": zoneinfo.ZoneInfo,
            "zoneinfo.ZoneInfo._unpickle": _zone,
        }
    )


def read_pickle(path: str) -> object:
    """Return what a file of `torch.save` holds, with its tensors on the CPU."""
    with needs_extra("Reading a PyTorch file"):
        import torch
    rebuilder = _Rebuilder()
    allowed = _allowed(rebuilder)
    named: list[Any] = [(value, name) for name, value in allowed.items()]
    named += torch.Generator, torch.torch_version.TorchVersion
    try:
        # An open file, since torch would go by a path's suffix.
        with open(path, "rb") as file, torch.serialization.safe_globals(named):
            return rebuilder.finished(torch.load(file, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise ArchiveError(
            f"{path} holds {name[1] if name else 'something'}, which cannot be read without "
            "running code from the file. If you trust it, load it in Python with "
            "torch.load(path, weights_only=False) and pass the result to netwright.save."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        whole = (
            "is no file of torch.save" if zipfile.is_zipfile(path) else "is damaged or truncated"
        )
        raise ArchiveError(f"{path} {whole} ({error!s:.100}). Save or copy it again.") from error
