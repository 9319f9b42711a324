"""Turn each rank's partial sums into the mean over a step, during the last backward pass.

The buckets of the step before are sent as soon as their gradients exist. That is a bet: the script
may yet call `backward` again, edit a gradient, or use another parameter. So when the step ends the
ranks compare notes, and whatever was not sent as it finally stands is sent then.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from netwright._private.torch.tensors import divide_each, times_written
from netwright.parallel._buckets import Bucket, Chain, average, divide
from netwright.parallel._channel import Channel, in_background, on_own_stream
from netwright.parallel._model import is_sharded
from netwright.parallel._shares import rank, share, world_size
from netwright.parallel._tree import Gradients, TreeSum, add_into, nodes_within


class Need(IntEnum):
    """What a rank asks for a parameter. The highest that any rank asks for is done."""

    NOTHING = 0
    SPARSE_SUM = 1
    DENSE_SUM = 2
    ANOTHER_DENSE_SUM = 3  # what was sent early is out of date


@dataclass
class Plan:
    """What a model's last step leaves for the next: above all the buckets that ranks share."""

    signature: list[object] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    buckets: list[Bucket] = field(default_factory=list)
    anchor: Tensor | None = None


@dataclass
class _Sent:
    """Tells whether a gradient is still as it was sent. The sum shows writes through `.data`."""

    gradient: Tensor
    writes: int
    total: Tensor

    def is_still(self, gradient: Tensor | None) -> bool:
        if gradient is not self.gradient or times_written(self.gradient) != self.writes:
            return False
        return bool(self.gradient.sum() == self.total)


class Reducer:
    """One step's sum of the gradients that every rank has in full."""

    def __init__(
        self, parameters: Sequence[Tensor], size: int, plan: Plan, channel: Channel
    ) -> None:
        self._parameters = parameters
        self._size = size
        self._plan = plan
        self._channel = channel
        self._numbers = share(size, rank(), world_size())
        self._tree = TreeSum(size, add_into)
        self._last: Gradients = {}  # kept out of the tree, so that it can be sent again
        self._sent: dict[int, _Sent | None] = {}
        self._means: Gradients = {}
        self._under_way: Future[None] | None = None

        signature: list[object] = [(p.shape, p.dtype, p.device) for p in parameters]
        if signature != plan.signature:
            plan.signature = signature
            plan.keys = []
            plan.buckets = []
        # FSDP2's are sent once they are final, so that each can be freed as it goes.
        is_whole = not any(is_sharded(parameters[key]) for key in plan.keys)
        self._early = [*plan.buckets] if is_whole else []

    def overlap(self, stack: ExitStack) -> None:
        """Send buckets from the coming backward pass, which is this rank's last."""
        for bucket in self._early[:-1]:  # nothing is left to overlap with the last
            for key in bucket.places:
                if (parameter := self._parameters[key]).requires_grad:
                    hook = partial(self._arrived, key)
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _arrived(self, key: int, parameter: Tensor) -> None:
        if parameter.grad is not None and not parameter.grad.is_sparse:
            self._last[key] = parameter.grad
        while self._early and self._early[0].places.keys() <= self._last.keys():
            bucket = self._early.pop(0)
            with torch.no_grad():
                for sent in bucket.places:
                    gradient = self._last[sent]
                    self._sent[sent] = _Sent(gradient, times_written(gradient), gradient.sum())
                self._send(bucket)

    def add(self, number: int, gradients: Gradients) -> None:
        if number == self._numbers[-1]:
            self._last = gradients
        else:
            self._tree.add(range(number, number + 1), gradients)

    def needs(self) -> list[int]:
        """Return a `Need` for each parameter. Call it once this rank has added all it has."""
        while self._early:
            bucket = self._early.pop(0)
            self._sent |= dict.fromkeys(bucket.places)
            self._send(bucket)
        needs = [Need.NOTHING] * len(self._parameters)
        for gradients in self._last, *self._tree.sums.values():
            for key, gradient in gradients.items():
                need = Need.SPARSE_SUM if gradient.is_sparse else Need.DENSE_SUM
                needs[key] = max(needs[key], need)
        for key, sent in self._sent.items():
            if sent is not None and not sent.is_still(self._last.get(key)):
                needs[key] = Need.ANOTHER_DENSE_SUM
        return [*needs]

    def means(self, needs: Sequence[int]) -> Gradients:
        """Return the means, given the highest need of each parameter over all ranks."""
        dense = [key for key, need in enumerate(needs) if need >= Need.DENSE_SUM]
        sparse = [key for key, need in enumerate(needs) if need == Need.SPARSE_SUM]
        late = {k for k in dense if k not in self._sent or needs[k] == Need.ANOTHER_DENSE_SUM}
        self._forget(self._sent.keys() - late - set(sparse))
        self._sent.clear()

        plan = self._plan
        if dense != plan.keys:
            plan.keys = dense
            plan.buckets = divide(self._parameters, dense)
        for bucket in plan.buckets:
            if not late.isdisjoint(bucket.places):
                self._send_rest(bucket, late)
        self._wait()
        return {key: self._means[key] for key in dense} | self._sparse_means(sparse)

    def _send_rest(self, bucket: Bucket, late: set[int]) -> None:
        keys = late.intersection(bucket.places)
        (rest,) = [bucket] if len(keys) == len(bucket.places) else divide(self._parameters, keys)
        self._send(rest, meanwhile=False)
        self._forget(keys)

    def _chains(self) -> dict[range, Chain]:
        sums = [*self._tree.sums.items(), (self._numbers[-1:], self._last)]
        return {
            node: [gradients for part, gradients in reversed(sums) if part.start in node]
            for node in nodes_within(self._size, self._numbers)
        }

    def _forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            for gradients in self._last, *self._tree.sums.values():
                gradients.pop(key, None)

    def _send(self, bucket: Bucket, *, meanwhile: bool = True) -> None:
        sums = [bucket.pack(chain) for chain in self._chains().values()]
        result = sums[0] if sums else bucket.empty()
        self._means |= bucket.views(result)
        work = partial(average, result, sums, self._size, self._channel.handle(bucket.device))
        if meanwhile:
            self._under_way = in_background(on_own_stream(work, bucket.device), self._under_way)
        else:
            self._wait()
            work()

    def _wait(self) -> None:
        if self._under_way is not None:
            self._under_way.result()

    def _sparse_means(self, keys: list[int]) -> Gradients:
        """Give every rank all partial sums, as DDP does with sparse gradients."""
        if not keys:
            return {}
        own: dict[range, Gradients] = {}
        for node, chain in self._chains().items():
            total: Gradients = {}
            for gradients in chain:
                add_into(total, {key: gradients[key] for key in keys if key in gradients})
            own[node] = {key: gradient.cpu() for key, gradient in total.items()}
        tree = TreeSum(self._size, add_into)
        for of_rank in self._channel.group.each(lambda: own):
            for node, gradients in of_rank.items():
                tree.add(node, {k: g.to(self._parameters[k].device) for k, g in gradients.items()})
        return mean_of(tree.total(), self._size)


def mean_of(sums: Gradients, size: int) -> Gradients:
    """Divide in place."""
    if sums:
        divide_each([total.values() if total.is_sparse else total for total in sums.values()], size)
    return sums
