"""Optimizers that update only the rows which a sparse gradient touches, all tables in one launch.

An update has the same bits with and without `in_backward`, alone and with other tables, and on
whichever rank holds the row.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from netwright._private.torch.compiler import eager
from netwright._private.torch.dtensors import local_of
from netwright._private.torch.optimizers import is_profiled, step_is_observed
from netwright._private.torch.tensors import set_coalesced, sparse_values
from netwright.embedding._bags import FLOATS, Table, Terms
from netwright.embedding._cpu._buffers import prefer_huge_pages
from netwright.embedding._cpu._jit import TAGS, thread_count, threads_and_tasks
from netwright.embedding._cpu._plan import MOVES, apply_terms
from netwright.embedding._cpu._updates import (
    ADAGRAD,
    ADAM,
    ROWWISE_ADAGRAD,
    pack_update,
    update_all,
)
from netwright.embedding._gradient import coalesced, has_rows, packed_if_coalesced
from netwright.embedding._in_backward import Deferred, add_gradients, owners
from netwright.embedding._placement import spread_like
from netwright.embedding._row_sums import Rows, RowSums
from netwright.errors import ArgumentError, StateError

Group = dict[str, Any]
State = dict[str, Any]
Key = TypeVar("Key")

# A parameter's group, its state and its rule; then this rank's part of the parameter, and of the
# state that has a value for each element or row. A plain tuple, because a named one takes as long
# to make as a small update.
_Step = tuple[Group, State, int, list[Tensor]]


class _Fused(Optimizer):
    _in_backward = False

    @functools.cached_property
    def _deferred(self) -> Deferred:
        return Deferred()

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        # PyTorch's wrapper takes as long as a small step, so it runs only for a profiler or a hook.
        wrapped = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (wrapped if step_is_observed(self) else func)(self, *args, **kwargs)

        return eager(step)

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._deferred.drop()
        # As for `step`, PyTorch's own is mostly the profiler's bookkeeping.
        if not set_to_none or is_profiled():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for table in group["params"]:
                table.grad = None

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters."""
        super().add_param_group(param_group)
        for table in self.param_groups[-1]["params"]:
            if earlier := owners.pop(id(table), None):
                earlier.build()
            if self._in_backward or local_of(table) is not table:
                owners[id(table)] = self._deferred

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the parameters that have a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        offers, sums = self._deferred.take()
        for terms, tables in offers:
            self._apply(terms, tables)
        if sums:
            self._apply_sums(sums)
        steps = []
        gradients = []
        others = []
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is None:
                    continue
                gradient = local_of(table.grad)
                step = self._prepare(group, table, gradient.is_sparse)
                is_plain = has_rows(gradient) and gradient.is_cpu
                if is_plain and _fits(step, gradient.shape, gradient.dtype):
                    steps.append(step)
                    gradients.append(gradient)
                else:
                    others.append((step, gradient))
        if steps:
            self._update(steps, gradients)
        for step, gradient in others:
            with torch.no_grad():
                self._update_with_torch(step, gradient)
        return loss

    def _update(self, steps: list[_Step], gradients: list[Tensor]) -> None:
        """Launch once, unless the dtypes differ, a table comes twice or rows need sorting."""
        values = [*map(Tensor.contiguous, map(sparse_values, gradients))]
        widths = [each.shape[1:].numel() for each in values]
        lists = packed_if_coalesced(gradients, map(Tensor.data_ptr, values), widths)
        if lists and _can_share_a_launch(steps):
            self._launch(steps, lists, sum(map(Tensor.numel, values)))
        elif len(steps) > 1:
            for step, gradient in zip(steps, gradients, strict=True):
                self._update([step], [gradient])
        else:
            self._update(steps, [coalesced(set_coalesced(gradients[0].detach(), False))])

    def _launch(self, steps: Collection[_Step], lists: bytes, elements: int) -> None:
        _, _, rule, (table, *_) = next(iter(steps))
        traffic = (MOVES[rule] + 1) * table.itemsize * elements
        threads, tasks = threads_and_tasks(traffic, thread_count())
        update_all(threads, tasks, self._updates(steps), lists, len(steps), TAGS[table.dtype])

    def _apply(self, terms: Terms, tables: dict[int, Tensor]) -> None:
        """Sum and apply the terms of the tables that the kernel can take. Others get a `.grad`."""
        steps = self._steps(tables, tables.values(), map(terms.tables.each.__getitem__, tables))
        if steps:
            rules = [step[2] for step in steps.values()]
            apply_terms(terms, [*steps], rules, self._updates(steps.values()))
        if len(steps) < len(tables):
            add_gradients([(terms, {p: t for p, t in tables.items() if p not in steps})], {})

    def _apply_sums(self, sums: RowSums) -> None:
        """Like `_apply`, for sharded tables."""
        steps = self._steps(sums, sums, [rows.table for rows in sums.values()])
        if steps and _can_share_a_launch(steps.values()):
            taken = [*map(sums.pop, steps)]
            elements = sum([rows.length * rows.table.width for rows in taken])
            self._launch(steps.values(), b"".join(map(Rows.packed, taken)), elements)
        add_gradients([], sums)

    def _steps(
        self, keys: Iterable[Key], tables: Iterable[Tensor], settings: Iterable[Table]
    ) -> dict[Key, _Step]:
        """Return the steps of the tables that have no `.grad`, and that the kernel can take."""
        groups = {id(table): group for group in self.param_groups for table in group["params"]}
        steps = {}
        for key, table, setting in zip(keys, tables, settings, strict=True):
            if (group := groups.get(id(table))) and table.grad is None:
                step = self._prepare(group, table, True)
                if _fits(step, setting[:2], setting.dtype):
                    steps[key] = step
        return steps

    def _updates(self, steps: Collection[_Step]) -> bytes:
        """Return the steps' `Update`s, which counts as taking them."""
        # Autograd then notices if a graph that saved these tensors is used again.
        torch.autograd.graph.increment_version([tensor for step in steps for tensor in step[3]])
        return b"".join(map(self._packed, steps))

    def _prepare(self, group: Group, table: Tensor, is_sparse: bool) -> _Step:
        """Check that such a gradient can be applied, and make the state if there is none yet."""
        raise NotImplementedError

    def _packed(self, step: _Step) -> bytes:
        raise NotImplementedError

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        raise NotImplementedError


class SparseAdam(_Fused, torch.optim.SparseAdam):
    """A faster `torch.optim.SparseAdam`, with the same arguments and state dict.

    Args:
        *args: Those of `torch.optim.SparseAdam`.
        in_backward: Build the `.grad` of netwright's sparse CPU layers only if something reads it.
            Faster, and needs a `step()` after each `backward()`.

    >>> table = nw.Embedding(1000, 16, sparse=True)
    >>> optimizer = nw.embedding.SparseAdam(table.parameters(), lr=0.01)
    >>> table(torch.tensor([3, 7])).sum().backward()
    >>> optimizer.step()  # changes rows 3 and 7 only
    """

    def __init__(self, *args: Any, in_backward: bool = False, **kwargs: Any) -> None:
        self._in_backward = in_backward
        super().__init__(*args, **kwargs)

    def _prepare(self, group: Group, table: Tensor, is_sparse: bool) -> _Step:
        if not is_sparse:
            raise RuntimeError(
                "SparseAdam does not support dense gradients. Make the layer with sparse=True, "
                "and give the other parameters to Adam."
            )
        if not (state := self.state[table]):
            state.update(step=0, exp_avg=_filled(table, 0), exp_avg_sq=_filled(table, 0))
        return group, state, ADAM, [*map(local_of, (table, state["exp_avg_sq"], state["exp_avg"]))]

    def _packed(self, step: _Step) -> bytes:
        group, state, rule, tensors = step
        return pack_update(rule, *map(Tensor.data_ptr, tensors), 0, *_adam_numbers(group, state))

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        group, state, _, (table, squares, means) = step
        rate, eps, sign, gain, square_gain = _adam_numbers(group, state)
        gradient = gradient.coalesce()
        at = tuple(gradient.indices())
        slope = gradient.values() * sign
        means[at] += (slope - means[at]) * gain
        squares[at] += (slope * slope - squares[at]) * square_gain
        table[at] -= means[at] / (squares[at].sqrt() + eps) * rate


class SparseAdagrad(_Fused):
    """A faster `torch.optim.Adagrad` for sparse gradients, with the same state dict.

    Dense gradients work too.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        lr_decay: Step `t` uses `lr / (1 + (t - 1) * lr_decay)`.
        weight_decay: An L2 penalty. As in PyTorch, it is for dense gradients only.
        initial_accumulator_value: The initial value of the sums of squared gradients.
        eps: Added to their square root.
        maximize: Whether to maximize the objective.
        rowwise: Keep one accumulator for each row instead of each element, as FBGEMM does.
        in_backward: Build the `.grad` of netwright's sparse CPU layers only if something reads it.
            Faster, and needs a `step()` after each `backward()`.

    >>> table = nw.Embedding(1000, 16, sparse=True)
    >>> optimizer = nw.embedding.SparseAdagrad(table.parameters(), lr=0.1, rowwise=True)
    >>> table(torch.tensor([3, 7])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[table.weight]["sum"].shape
    torch.Size([1000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        rowwise: bool = False,
        in_backward: bool = False,
    ) -> None:
        self._in_backward = in_backward
        numbers = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        numbers["initial_accumulator_value"] = initial_accumulator_value
        for name, value in numbers.items():
            if not value >= 0:
                raise ArgumentError(f"SparseAdagrad got {name}={value}. Give 0 or more.")
        super().__init__(params, numbers | {"maximize": maximize, "rowwise": rowwise})

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, and as PyTorch's Adagrad does, make its state at once."""
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for table in group["params"]:
            sums = _filled(table, group["initial_accumulator_value"], by_row=group["rowwise"])
            self.state[table] = {"step": torch.tensor(0.0, device="cpu"), "sum": sums}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or Adagrad's. A row-wise optimizer takes the mean of each row's sums."""
        rowwise = [group["rowwise"] for group in self.param_groups]
        for wanted, saved in zip(rowwise, state_dict["param_groups"], strict=False):
            if saved.get("rowwise") and not wanted:
                raise StateError(
                    "The state is row-wise, and SparseAdagrad is not. Pass rowwise=True."
                )
        super().load_state_dict(state_dict)
        for wanted, group in zip(rowwise, self.param_groups, strict=True):
            group["rowwise"] = wanted
            for state in map(self.state.__getitem__, group["params"]):
                if wanted and state["sum"].dim() > 1:
                    state["sum"] = state["sum"].flatten(1).mean(1)

    def _prepare(self, group: Group, table: Tensor, is_sparse: bool) -> _Step:
        if group["weight_decay"] and is_sparse:
            raise RuntimeError("weight_decay is not compatible with sparse gradients. Set it to 0.")
        state = self.state[table]
        rule = ROWWISE_ADAGRAD if group["rowwise"] and table.dim() > 1 else ADAGRAD
        return group, state, rule, [local_of(table), local_of(state["sum"])]

    def _packed(self, step: _Step) -> bytes:
        group, state, rule, (table, squares) = step
        rate = _adagrad_rate(group, state)
        counter = state["step"]
        at_counter = counter.data_ptr() if counter.dtype is torch.float32 and counter.is_cpu else 0
        if not at_counter:  # the kernel counts in a fraction of the time
            counter += 1
        places = table.data_ptr(), squares.data_ptr(), 0, at_counter
        return pack_update(rule, *places, rate, group["eps"], 0, 0, 0)

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        group, state, rule, (table, sums) = step
        rate = _adagrad_rate(group, state)
        state["step"] += 1
        if group["weight_decay"]:
            gradient = gradient + (-1 if group["maximize"] else 1) * group["weight_decay"] * table
        rows: Any = ...
        if has_rows(gradient):
            gradient = gradient.coalesce()
            rows = gradient.indices()[0]
            gradient = gradient.values()
        gradient = gradient.to_dense()
        squares = gradient.square()
        sums[rows] += squares if rule == ADAGRAD else squares.flatten(1).mean(1)
        scale = sums[rows].sqrt() + group["eps"]
        table[rows] -= rate * gradient / scale[(..., *[None] * (table.dim() - sums.dim()))]


def _adam_numbers(group: Group, state: State) -> tuple[float, ...]:
    """Count a step, and return its numbers as `Update` lists them."""
    state["step"] += 1
    count = int(state["step"])
    beta1, beta2 = group["betas"]
    rate = float(group["lr"]) * math.sqrt(1 - beta2**count) / (1 - beta1**count)
    return rate, group["eps"], -1 if group.get("maximize") else 1, 1 - beta1, 1 - beta2


def _adagrad_rate(group: Group, state: State) -> float:
    rate = float(-group["lr"] if group["maximize"] else group["lr"])
    return rate / (1 + float(state["step"]) * group["lr_decay"]) if group["lr_decay"] else rate


def _filled(table: Tensor, value: float, *, by_row: bool = False) -> Tensor:
    """Return state for each element or row of a parameter, on the rank that holds it."""
    local = local_of(table)
    state = local.new_empty(local.shape[:1] if by_row else local.shape)
    return spread_like(prefer_huge_pages(state).fill_(value), table)


def _can_share_a_launch(steps: Collection[_Step]) -> bool:
    """Say whether the tables have one dtype, and none comes twice."""
    tables = [step[3][0] for step in steps]
    addresses = [*filter(None, map(Tensor.data_ptr, tables))]
    return len({table.dtype for table in tables}) == 1 and len({*addresses}) == len(addresses)


def _fits(step: _Step, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Say whether the kernel, which trusts every size, can apply such a gradient."""
    _, _, rule, tensors = step
    table = tensors[0]
    fits = table.shape == shape and table.dtype is dtype and table.is_cpu and table.is_contiguous()
    needed = (shape[0],) if rule == ROWWISE_ADAGRAD else shape
    for state in tensors[1:]:
        if state.shape != needed:
            raise StateError(
                f"The optimizer's state has shape {[*state.shape]}, but {[*needed]} is needed for "
                "its parameter. Load the state of this model, or make a new optimizer."
            )
        fits = fits and state.dtype is dtype and state.is_cpu and state.is_contiguous()
    return fits and dtype in FLOATS and (table.data_ptr() != 0 or not shape[0])
