"""Gradients that have the same bits on any number of ranks.

A step runs in rounds, in each of which a rank computes one of its micro-batches. Each micro-batch
has its own RNG state and its own gradients, which are summed in the order of `_tree`.
"""

import weakref
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from netwright._private.torch.dtensors import forbid_norms, local_of, sharded_like
from netwright._warmup import warm_up
from netwright.errors import ArgumentError, NetwrightError
from netwright.parallel import _rng, _strays
from netwright.parallel._buffers import Buffers
from netwright.parallel._channel import Channel, in_background
from netwright.parallel._model import Model, is_sharded
from netwright.parallel._reducer import Plan, Reducer, mean_of
from netwright.parallel._shares import rank, share, world_size
from netwright.parallel._step import UNFINISHED, Batch, Step
from netwright.parallel._tree import TreeSum, add_into

_NOT_HELD = (
    "nw.accumulate: a sharded table is used that the model does not hold. Give a model that "
    "holds every trained parameter, such as an nn.ModuleList of its parts."
)
_plans: MutableMapping[Channel, MutableMapping[nn.Module, Plan]] = weakref.WeakKeyDictionary()


def accumulate(model: nn.Module, step: Step[Batch]) -> Iterator[Batch]:
    """Yield this rank's batches of a step, and leave each `.grad` as the mean over the whole step.

    Call `backward` on each batch's loss, undivided. The result has the same bits on any number of
    ranks: each batch has its own RNG state, gradients are summed in an order that depends on
    `step.size` alone, and batch norm's statistics follow the batches in order. As with `backward`,
    the result is added to a gradient that is already there. An optimizer refuses one that a
    `backward` outside the loop has added to.

    Args:
        model: A module that holds every trained parameter: plain, or under DDP or FSDP2.
        step: What `nw.DataLoader(..., micro_batches=n)` yields.

    >>> model = torch.nn.Linear(1, 1, bias=False)
    >>> for step in nw.DataLoader(torch.arange(8.0)[:, None], micro_batches=8):
    ...     for batch in nw.accumulate(model, step):
    ...         model(batch).sum().backward()
    >>> model.weight.grad
    tensor([[3.5000]])
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"nw.accumulate got a {type(model).__name__} as its model. Give one nn.Module, such as "
            "an nn.ModuleList of several."
        )
    if not isinstance(step, Step):
        raise ArgumentError(
            f"nw.accumulate got a {type(step).__name__} as its step. Give nw.DataLoader "
            "micro_batches=n, and pass on what it yields."
        )
    step._check_closed()
    if len(step) != len(share(step.size, rank(), world_size())):
        raise ArgumentError(
            f"nw.accumulate got a step that was not made for rank {rank()} of {world_size()}. "
            "Call init_process_group before making the loader."
        )
    return _batches(model, step)


def _batches(root: nn.Module, step: Step[Batch]) -> Iterator[Batch]:
    with ExitStack() as stack:
        accumulation = Accumulation(root, step, stack)
        step._is_open = True
        try:
            batches = iter(step)
            for turn in range(len(share(step.size, 0, world_size()))):
                with ExitStack() as round_stack:
                    if accumulation._begin_round(turn, round_stack):
                        yield next(batches)
                    accumulation._end_round()
        except GeneratorExit:
            accumulation._leave()
            raise
        step._is_open = False
        accumulation._finish()


class Accumulation:
    """The step under way. A module that shards its own parameters takes part through it.

    Attributes:
        size: The number of micro-batches in the step.
        numbers: For each rank, the number of its micro-batch in this round, or None.
    """

    _current: ClassVar["Accumulation | None"] = None

    def __init__(self, root: nn.Module, step: Step[Any], stack: ExitStack) -> None:
        warm_up()
        self.size = step.size
        self.numbers: list[int | None] = []
        self._step = step
        self._rank = rank()
        self._shares = [share(self.size, other, world_size()) for other in range(world_size())]
        self._channel = Channel.current()
        self._model = Model(root, stack)

        plans = _plans.setdefault(self._channel, weakref.WeakKeyDictionary())
        if root not in plans:
            self._model.check(self._channel.group)
            plans[root] = Plan()
        self._plan = plans[root]
        self._anchor: Tensor | None = None
        self._reducer = None
        if world_size() > 1:
            self._reducer = Reducer(self._model.parameters, self.size, self._plan, self._channel)
        self._buffers = Buffers(self._model.modules)
        self._whole = TreeSum(self.size, add_into)  # of a lone rank
        self._shards = TreeSum[Any](self.size, _joined)
        self._has_tables = any(hasattr(kind, "_join") for kind in self._model.kinds)
        self._handed_in: list[Any] = []
        self._deliver: Callable[[Any, int], None] | None = None
        self._earlier = self._model.take_own_gradients()
        self._strays = _strays.left_over(self._model.parameters, self._earlier)

        stack.callback(_rng.restore, _rng.capture())
        stack.callback(setattr, Accumulation, "_current", Accumulation._current)
        Accumulation._current = self

    @classmethod
    def current(cls) -> "Accumulation | None":
        return cls._current

    def add(
        self, of_ranks: Sequence[Collection[Tensor]], deliver: Callable[[Any, int], None]
    ) -> None:
        """Take each rank's gradients of this rank's shards, by parameter, which `+=` adds up.

        When the step ends, `deliver` gets their sum and the number of micro-batches.
        """
        if not (self._has_tables and self._model.keys.keys() >= {*map(id, of_ranks[0])}):
            raise ArgumentError(_NOT_HELD)
        self._handed_in = [*map(_joined, self._handed_in, of_ranks)]
        self._deliver = deliver

    def announce(self, module: nn.Module, message: object) -> None:
        """Have the ranks that are idle in this round call `module._join(message)`."""
        if None in self.numbers:
            paths = (path for path, found in self._model.modules.items() if found is module)
            if (path := next(paths, None)) is None:
                raise ArgumentError(_NOT_HELD)
            self._from_first((path, message))

    def _from_first(self, value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, 0, self._channel.group.handle)
        return values[0]

    def _begin_round(self, turn: int, stack: ExitStack) -> bool:
        """Say whether this rank has a micro-batch."""
        self.numbers = [numbers[turn] if turn < len(numbers) else None for numbers in self._shares]
        self._handed_in = [None] * len(self.numbers)
        if None in self.numbers:
            self._model.stay_gathered(stack)
        if (number := self.numbers[self._rank]) is None:
            return False
        if self._reducer is not None and number == self._shares[self._rank][-1]:
            self._reducer.overlap(stack)
        _rng.seed_from((self._step._seed, number))
        return True

    def _end_round(self) -> None:
        number = self.numbers[self._rank]
        if self._has_tables:
            if None in self.numbers:
                self._serve(is_idle=number is None)
            for handed, sums in zip(self.numbers, self._handed_in, strict=True):
                if handed is not None:
                    self._shards.add(range(handed, handed + 1), sums)
        if number is None:
            return
        with torch.no_grad():
            self._buffers.note_outcome()
            gradients = self._model.take_gradients()
            self._anchor = _highest_in_heap(self._anchor, *gradients.values())
            if self._reducer is None:
                self._whole.add(range(number, number + 1), gradients)
            else:
                self._reducer.add(number, gradients)

    def _serve(self, *, is_idle: bool) -> None:
        """Join the busy ranks' collectives until rank 0 says that the round is over."""
        while call := self._from_first(None):
            assert is_idle
            path, message = call
            module: Any = self._model.modules[path]
            module._join(message)

    def _vote(self, *, has_left: bool, needs: list[int], changed: list[str]) -> list[int]:
        """Return each parameter's highest need, or raise on all ranks what one has found."""
        mark = self._step._seed.to_bytes(8)
        votes = self._channel.gather_bytes(bytes([*mark, has_left, bool(changed), *needs]))
        some_left, some_changed, *needs = votes[:, len(mark) :].max(0).tolist()
        if some_left:
            raise ArgumentError(UNFINISHED)
        if any(vote.tobytes() != mark for vote in votes[:, : len(mark)]):
            raise ArgumentError(
                "nw.accumulate: the ranks are at different steps. Every rank must call it for "
                "the same steps, also for one in which it has no batch."
            )
        if some_changed:
            _refuse_changes(max(self._channel.group.each(lambda: changed), key=len))
        return list(map(int, needs))

    def _leave(self) -> None:
        """Tell the other ranks, without waiting: an exception ends the loop as `break` does."""
        if self._reducer is not None:
            needs = [0] * len(self._model.parameters)
            Channel.abandon()
            self._step._farewell = in_background(
                lambda: self._vote(has_left=True, needs=needs, changed=[])
            )

    @torch.no_grad()
    def _finish(self) -> None:
        changed = self._buffers.changed_constants()
        if self._reducer is None:
            _refuse_changes(changed)
            means = mean_of(self._whole.total(), self.size)
        else:
            try:
                needs = self._vote(has_left=False, needs=self._reducer.needs(), changed=changed)
            except NetwrightError:
                Channel.abandon()
                raise
            means = self._reducer.means(needs)
        self._buffers.settle(self.size, self._channel)

        parameters = self._model.parameters
        for key, mean in means.items():
            if is_sharded(parameters[key]):
                means[key] = _own_shard(mean, parameters[key])
        earlier = {key: local_of(gradient) for key, gradient in self._earlier.items()}
        for key, gradient in add_into(earlier, means).items():
            parameter = parameters[key]
            if is_sharded(parameter):
                gradient = sharded_like(gradient, parameter)
                forbid_norms(gradient)
            parameter.grad = gradient
        if self._deliver is not None:
            self._deliver(self._shards.total(), self.size)
        _strays.mark_averaged(parameters, but=self._strays)
        self._step._is_averaged = True
        self._plan.anchor = self._anchor


def _joined(one: Any, other: Any) -> Any:
    """Add in place. None stands for a micro-batch that gave nothing."""
    if one and other:
        one += other
    return one or other


def _highest_in_heap(*tensors: Tensor | None) -> Tensor | None:
    """Return the one to keep until the next step, so that glibc keeps the heap below it.

    Or it would return the partial sums' pages at each step's end, and the next would fault them in.
    """
    inside = (
        t for t in tensors if t is not None and t.is_cpu and not t.is_sparse and t.nbytes < 2**25
    )
    return max(inside, key=Tensor.data_ptr, default=None)


def _refuse_changes(buffers: list[str]) -> None:
    if buffers:
        raise ArgumentError(
            f"nw.accumulate: the buffer {buffers[0]} changed during the step, so it would depend "
            "on which batches a rank has. Update it after the loop, from step.sum(...), or "
            "register it with persistent=False if it is only a cache."
        )


def _own_shard(whole: Tensor, parameter: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    shards = distribute_tensor(
        whole.to_dense(), parameter.device_mesh, parameter.placements, src_data_rank=None
    )
    return shards.to_local().to(parameter.device, copy=True)
