"""One optimizer step's worth of micro-batches, and the guards on how a loop uses it."""

import functools
import gc
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from netwright.errors import ArgumentError
from netwright.parallel._channel import Channel
from netwright.parallel._model import is_sharded
from netwright.parallel._shares import world_size
from netwright.parallel._strays import is_averaged

Batch = TypeVar("Batch")
Value = TypeVar("Value", int, float, Tensor)

UNFINISHED = (
    "The loop over nw.accumulate was left before its end, so the gradients are incomplete. "
    "Let it finish on every rank. To skip a batch, use continue; to stop, break after the loop."
)
# They sum over a whole parameter.
_NOT_ELEMENTWISE = "Adafactor", "LBFGS", "Muon"


class Step(Generic[Batch]):
    """What a loader with `micro_batches` yields. Iterating over it gives this rank's batches.

    Attributes:
        size: The number of batches in the step, on all ranks together. An epoch's last step may
            have fewer than the others, and then some ranks may have none.

    >>> [step.size for step in nw.DataLoader(range(10), batch_size=2, micro_batches=3)]
    [3, 2]
    """

    _latest: ClassVar["weakref.ref[Step[Any]] | None"] = None

    def __init__(self, batches: Sequence[Batch], size: int, seed: int) -> None:
        self.size = size
        self._batches = batches
        self._seed = seed
        self._is_averaged = False
        self._is_open = False
        self._is_over = False
        self._farewell: Future[None] | None = None
        _guard_optimizers()
        Step._latest = weakref.ref(self)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def sum(self, values: Iterable[Value]) -> Value:
        """Add up one number or tensor for each of this rank's batches, over all ranks.

        Every rank calls it, before or after `accumulate`, and gets the same bits on any number of
        ranks. Use it for token counts, and for losses that steer a scheduler.

        >>> loader = nw.DataLoader(range(10), batch_size=2, micro_batches=3)
        >>> [step.sum(batch.sum() for batch in step) for step in loader]
        [tensor(15), tensor(30)]
        """
        own: list[object] = list(values)
        self._check_closed()

        def checked() -> list[tuple[Any, str | None]]:
            if len(own) != len(self):
                raise ArgumentError(
                    f"step.sum got {len(own)} values, and this rank has {len(self)} of the step's "
                    "batches. Give one number or tensor for each, and 0 for one that is skipped."
                )
            return [*map(_for_sending, own)]

        terms = [term for of_rank in Channel.current().group.each(checked) for term in of_rank]
        total = functools.reduce(operator.add, (value for value, _ in terms))
        device = next((device for _, device in terms if device), None)
        result: Value = total.to(device) if device else total
        return result

    def _check_closed(self) -> None:
        if self._is_open:
            if self._farewell is not None:
                wait([self._farewell], timeout=10)  # so that the other ranks can say why they fail
            raise ArgumentError(UNFINISHED)

    def _check_used(self) -> None:
        """Raise if `accumulate` was left before its end. The loader calls it when it goes on."""
        if _under_way() is self:
            Step._latest = None
        self._check_closed()

    def _end_loop(self) -> None:
        """Leave later training alone. The loader calls it when a loop over it is left."""
        self._is_over = self._is_averaged


def _for_sending(value: object) -> tuple[Any, str | None]:
    """Return a value that pickles small, and its kind of device."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True), value.device.type
    return value, None


@functools.cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_update)


def _before_update(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if torch.compiler.is_compiling() or _under_way() is None:
        return None
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": functools.partial(_checked, closure, optimizer)}
    if len(args) == 2 and callable(args[1]):
        return (args[0], functools.partial(_checked, args[1], optimizer)), kwargs
    _check(optimizer)
    return None


def _under_way() -> Step[Any] | None:
    step = None if Step._latest is None else Step._latest()
    return None if step is None or (step._is_over and not step._is_open) else step


def _checked(closure: Callable[[], object], optimizer: Optimizer) -> object:
    """Check an optimizer's gradients once its closure has computed them."""
    loss = closure()
    _check(optimizer)
    return loss


def _check(optimizer: Optimizer) -> None:
    if _fault(optimizer):
        gc.collect()  # a step that only garbage refers to is over
        if fault := _fault(optimizer):
            raise ArgumentError(fault)


def _fault(optimizer: Optimizer) -> str | None:
    if (step := _under_way()) is None:
        return None
    if step._is_open:
        Step._latest = None
        step._check_closed()
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            # Reading `.grad` comes last, since it may build a sharded table's gradient.
            cause = _obstacle(optimizer, group, parameter, step)
            if cause and parameter.grad is not None:
                return (
                    f"{type(optimizer).__name__}: a parameter of shape {list(parameter.shape)} in "
                    f"group {number} {cause}"
                )
    return None


def _obstacle(
    optimizer: Optimizer, group: dict[str, Any], parameter: Tensor, step: Step[Any]
) -> str | None:
    if not (is_averaged(parameter) or (step._is_averaged and not parameter.requires_grad)):
        return (
            "has a gradient that nw.accumulate did not average, so it depends on the number of "
            "ranks. Call backward() only within `for batch in nw.accumulate(model, step):`, with "
            "a model that holds every trained parameter, such as an nn.ModuleList of its parts. "
            "For a gradient that is not trained on, use torch.autograd.grad."
        )
    if not is_sharded(parameter) or world_size() == 1:
        return None
    if group.get("fused") and parameter.is_cpu:
        return (
            "is sharded, and the fused CPU kernel rounds the end of each shard differently, so "
            "the weights would depend on the number of ranks. Drop fused=True."
        )
    if type(optimizer).__name__ in _NOT_ELEMENTWISE:
        return (
            "is sharded, and this optimizer sums over its shards, so the weights would depend on "
            "the number of ranks. Use DDP, or an elementwise optimizer such as AdamW."
        )
    return None
