"""A learning rate scheduler's settings, and its place in a schedule that the script has changed."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from netwright._state import _tree

# What follows from the optimizer's learning rate or from the steps taken, less any underscore.
_RUNNING = {"base_lrs", "last_lr", "last_epoch", "step_count", "T_cur", "is_initial"}


def inner(value: object) -> LRScheduler | None:
    """Return a scheduler without the wrapper that Accelerate puts around it."""
    is_wrapper = type(value).__module__.startswith("accelerate.")
    value = getattr(value, "scheduler", None) if is_wrapper else value
    return value if isinstance(value, LRScheduler) else None


def settings(scheduler: LRScheduler) -> Iterator[tuple[str, object]]:
    """Yield its attributes, those of the schedulers in it, and the numbers in its functions."""
    yield "class", type(scheduler).__name__
    for key, value in vars(scheduler).items():
        for number, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, LRScheduler):
                yield from ((f"{key}.{number}.{k}", v) for k, v in settings(item))
            elif callable(item):
                yield from ((f"{key}.{number}.{k}", v) for k, v in _numbers(item))
        if key.lstrip("_") not in _RUNNING:
            yield key, value


def _numbers(function: Callable[..., object]) -> Iterator[tuple[str, object]]:
    """Yield what a function reads. Of a configuration, that is the fields which its code names."""
    words: set[object] = set()
    for name, value in [*_variables(function, words, set())]:
        members = _tree.members(value) or getattr(value, "__dict__", {})
        if any(isinstance(key, str) for key in members):
            yield from ((f"{name}.{key}", members[key]) for key in members if key in words)
        else:
            yield name, value


def _variables(function: Any, words: set[object], seen: set[int]) -> Iterator[tuple[str, object]]:
    """Yield what a function and those it calls are given or refer to, and note their `words`."""
    if id(function) in seen:
        return
    seen.add(id(function))
    known: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        known = {f"args.{n}": v for n, v in enumerate(function.args)} | function.keywords
        yield from _variables(function.func, words, seen)
    elif inspect.ismethod(function) or not inspect.isroutine(function):
        known = {"self": getattr(function, "__self__", function)}
        function = getattr(function, "__func__", type(function).__call__)
    if inspect.isfunction(function):
        code = function.__code__
        words.update(code.co_names, code.co_consts)
        if not str(function.__module__).startswith(("torch.", "transformers.")):
            yield "numbers", [value for value in code.co_consts if isinstance(value, int | float)]
        known = {n: p.default for n, p in inspect.signature(function).parameters.items()} | known
        with suppress(ValueError):  # a variable that it reads is not set yet
            variables = inspect.getclosurevars(function)
            known |= {**variables.globals, **variables.nonlocals}
    for name, value in known.items():
        if inspect.isfunction(value) or isinstance(value, functools.partial):
            yield from ((f"{name}.{k}", v) for k, v in _variables(value, words, seen))
        elif not inspect.ismodule(value):
            yield name, value


def replay(scheduler: LRScheduler, saved: object) -> bool:
    """Take a new scheduler as far as the saved one had come, if it needs no metrics to step."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`lr_scheduler.step")  # of the optimizer's not stepping
        for _ in range(_position(saved) - _position(scheduler.state_dict())):
            scheduler.step()
    return True


def _position(state: object) -> int:
    states = (node for _, node in _tree.walk(state) if isinstance(node, dict))
    return next((int(node["last_epoch"]) for node in states if "last_epoch" in node), 0)
