"""Python numbers that change from call to call. Tracing would take each for a constant.

One is harmless if it is only counted up. To tell, the module is called with a stand-in for it that
allows nothing else.
"""

import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import setitem
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from netwright.exporter._capture._torch import _state
from netwright.exporter._capture._torch._evaluation import full_precision


class _Number(NamedTuple):
    value: object
    text: str  # its value when it was found
    assign: Callable[[object], None]


class _Unreadable:
    __bool__ = __eq__ = __hash__ = None  # type: ignore[assignment]

    def __add__(self, other: object) -> Self:
        return self

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __mod__ = __add__


def refuse_counters(call: nn.Module, batch: Sequence[Tensor]) -> None:
    """Refuse a number that a call reads and changes. A cache survives the same batch twice."""
    with _state.preserving(call), full_precision():
        call(*map(torch.clone, batch))
        before = dict(_numbers(call))
        call(*map(torch.clone, batch))
        for name, number in dict(_numbers(call)).items():
            if number.text != before.get(name, number).text:
                number.assign(_Unreadable())
                is_read = not _state.takes(call, batch)
                number.assign(number.value)
                if is_read:
                    name = name.removeprefix("module.")
                    raise _state.stateful(f"forward reads and then changes {name!r}")


def _numbers(module: nn.Module) -> Iterator[tuple[str, _Number]]:
    """Yield the numbers and words in layers, in their classes, and in those classes' files."""
    holders: list[tuple[str, Any]] = list(_state.containers(module))
    holders += [(kind.__qualname__, kind) for kind in _state.classes(module)]
    holders += [(scope.get("__name__", ""), scope) for scope in _state.global_scopes(module)]
    for name, holder in holders:
        is_class = isinstance(holder, type)
        setter: Any = setattr if is_class else setitem
        items = vars(holder) if is_class else holder
        for key, value in items.items() if hasattr(items, "items") else enumerate(items):
            if isinstance(value, numbers.Number | str | itertools.count):
                yield f"{name}.{key}", _Number(value, repr(value), partial(setter, holder, key))
