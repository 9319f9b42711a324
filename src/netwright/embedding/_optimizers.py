"""Optimizers that update only the rows which a sparse gradient touches, all tables in one launch.

An update has the same bits in `step` and in the backward pass, alone and with other tables.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.optim import Optimizer
from torch.optim._functional import sparse_adam
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from netwright.embedding._bags import FLOATS, Terms
from netwright.embedding._cpu._buffers import full_like
from netwright.embedding._cpu._jit import TAGS, thread_count, threads_and_tasks
from netwright.embedding._cpu._plan import MOVES, apply_terms
from netwright.embedding._cpu._updates import (
    ADAGRAD,
    ADAM,
    ROWWISE_ADAGRAD,
    pack_update,
    update_all,
)
from netwright.embedding._eager import eager
from netwright.embedding._gradient import coalesced, has_rows, packed_if_coalesced
from netwright.embedding._in_backward import register, unwatch, warn_caller, watch
from netwright.errors import ArgumentError, StateError

Group = dict[str, Any]
State = dict[str, Any]
_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")

_SECOND_PASS = (
    "A table got a second backward() before step(), but in_backward=True had already updated it "
    "with the first. Call step() after each backward(); to accumulate gradients or to skip steps, "
    "make the optimizer with in_backward=False."
)
_LATE_RATE = (
    "The learning rate changed between backward() and step(), but in_backward=True had already "
    "updated the tables with the old one. Set it before backward()."
)


# A parameter's group, the parameter, its state, its rule, and the state that has a value for each
# element or row. A plain tuple, because a named one takes as long to make as a small update.
_Step = tuple[Group, Tensor, State, int, tuple[Tensor, ...]]


class _Fused(Optimizer):
    """Updates tables in `step`, or as soon as their backward pass ends."""

    _in_backward = False
    # By id, the tables that were updated since `step`, with their groups and learning rates.
    _updated: Mapping[int, tuple[Tensor, Group, float]] = {}

    @staticmethod
    def profile_hook_step(func: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
        # PyTorch's wrapper takes as long as a small step, so it runs only for a profiler or a hook.
        wrapped = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
            self = cast(Optimizer, args[0])
            own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            hooks = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
            return (wrapped if hooks or _profiler_enabled() else func)(*args, **kwargs)

        return eager(step)

    @eager
    def zero_grad(self, set_to_none: bool = True) -> None:
        # As for `step`, PyTorch's own is mostly the profiler's bookkeeping.
        if not set_to_none or _profiler_enabled():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for table in group["params"]:
                table.grad = None

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters."""
        super().add_param_group(param_group)
        for table in self.param_groups[-1]["params"]:
            register(table, self if self._in_backward else None)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the parameters that have a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._updated:
            self._end_backward_steps()
        steps, gradients, others = [], [], []
        for group in self.param_groups:
            for table in group["params"]:
                if (gradient := table.grad) is None:
                    continue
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
            self._update_with_torch(step, gradient)
            _note_changes([step])
        return loss

    def _update(self, steps: list[_Step], gradients: list[Tensor]) -> None:
        """Launch once, unless the dtypes differ, a table comes twice or rows need sorting."""
        values = [*map(Tensor.contiguous, map(Tensor._values, gradients))]
        elements = [*map(Tensor.numel, values)]
        sums = packed_if_coalesced(gradients, map(Tensor.data_ptr, values), elements)
        dtypes, tables = {each.dtype for each in values}, {step[1].data_ptr() for step in steps}
        if sums and len(dtypes) == 1 and len(tables) == len(steps):
            traffic = (MOVES[steps[0][3]] + 1) * values[0].itemsize * sum(elements)
            work = b"".join(map(self._packed, steps)), sums, len(steps), TAGS[dtypes.pop()]
            threads, tasks = threads_and_tasks(traffic, thread_count())
            update_all(threads, tasks, *work)
            _note_changes(steps)
        elif len(steps) > 1:
            for step, gradient in zip(steps, gradients, strict=True):
                self._update([step], [gradient])
        else:
            self._update(steps, [coalesced(gradients[0].detach()._coalesced_(False))])

    def _take(self, terms: Terms, tables: dict[int, Tensor]) -> list[int]:
        """Update those of the tables, given by place, that the kernel can. Return the others."""
        groups = {id(table): group for group in self.param_groups for table in group["params"]}
        sizes, widths, dtype = terms.tables.sizes, terms.tables.widths, terms.tables.dtype
        steps, updated, others, before = {}, {}, [], self._updated
        for place, table in tables.items():
            group = groups.get(id(table))
            if group and _fits(
                step := self._prepare(group, table, True), (sizes[place], widths[place]), dtype
            ):
                steps[place], updated[id(table)] = step, (table, group, float(group["lr"]))
            else:
                others.append(place)
        if before and not before.keys().isdisjoint(updated):
            warn_caller(_SECOND_PASS)
        if steps:
            rules = [step[3] for step in steps.values()]
            apply_terms(terms, [*steps], rules, b"".join(map(self._packed, steps.values())))
            _note_changes(steps.values())
            self._updated = {**before, **updated}
            for key, (table, _, _) in updated.items():
                (unwatch if key in before else watch)(table)  # not for good, if `step` never comes
        return others

    def _end_backward_steps(self) -> None:
        """Warn if they were not the steps that `step` would now take."""
        updated, self._updated, problems = self._updated, {}, set()
        for table, group, lr in updated.values():
            unwatch(table)
            if table.grad is not None:
                problems.add(_SECOND_PASS)
            if group["lr"] != lr:
                problems.add(_LATE_RATE)
        for problem in problems:
            warn_caller(problem)

    def _prepare(self, group: Group, table: Tensor, is_sparse: bool) -> _Step:
        """Check that such a gradient can be applied, and make the state if there is none yet."""
        raise NotImplementedError

    def _packed(self, step: _Step) -> bytes:
        """Return the step's `Update`, which counts as taking it."""
        raise NotImplementedError

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        raise NotImplementedError


class SparseAdam(_Fused, torch.optim.SparseAdam):
    """A faster `torch.optim.SparseAdam`, with the same arguments and state dict.

    Args:
        *args: Those of `torch.optim.SparseAdam`.
        in_backward: Update netwright's sparse CPU layers during `backward()`, and store no `.grad`.
            Faster, but not for gradient accumulation, clipping or a `GradScaler`.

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
            state.update(step=0, exp_avg=full_like(table, 0), exp_avg_sq=full_like(table, 0))
        return group, table, state, ADAM, (state["exp_avg_sq"], state["exp_avg"])

    def _packed(self, step: _Step) -> bytes:
        group, table, state, rule, (squares, means) = step
        state["step"] += 1
        count, (beta1, beta2) = int(state["step"]), group["betas"]
        rate = float(group["lr"]) * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        numbers = rate, group["eps"], -1 if group.get("maximize") else 1, 1 - beta1, 1 - beta2
        places = table.data_ptr(), squares.data_ptr(), means.data_ptr(), 0
        return pack_update(rule, *places, *numbers)

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        group, table, state, _, (squares, means) = step
        state["step"] += 1
        beta1, beta2 = group["betas"]
        settings = {"eps": group["eps"], "beta1": beta1, "beta2": beta2, "lr": float(group["lr"])}
        tensors = [table.detach()], [gradient.detach()], [means], [squares]
        count = int(state["step"])
        sparse_adam(*tensors, [count], **settings, maximize=bool(group.get("maximize")))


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
        in_backward: Update netwright's sparse CPU layers during `backward()`, and store no `.grad`.
            Faster, but not for gradient accumulation, clipping or a `GradScaler`.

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
            like = (
                table[(slice(None), *[0] * (table.dim() - 1))] if _by_row(group, table) else table
            )
            sums = full_like(like, group["initial_accumulator_value"])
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
            for table in group["params"]:
                if _by_row(group, table) and self.state[table]["sum"].dim() > 1:
                    self.state[table]["sum"] = self.state[table]["sum"].flatten(1).mean(1)

    def _prepare(self, group: Group, table: Tensor, is_sparse: bool) -> _Step:
        if group["weight_decay"] and is_sparse:
            raise RuntimeError("weight_decay is not compatible with sparse gradients. Set it to 0.")
        state, rule = self.state[table], ROWWISE_ADAGRAD if _by_row(group, table) else ADAGRAD
        return group, table, state, rule, (state["sum"],)

    def _packed(self, step: _Step) -> bytes:
        group, table, state, rule, (squares,) = step
        counter, rate = state["step"], _adagrad_rate(group, state)
        at_counter = counter.data_ptr() if counter.dtype is torch.float32 and counter.is_cpu else 0
        if not at_counter:  # the kernel counts in a fraction of the time
            counter += 1
        places = table.data_ptr(), squares.data_ptr(), 0, at_counter
        return pack_update(rule, *places, rate, group["eps"], 0, 0, 0)

    def _update_with_torch(self, step: _Step, gradient: Tensor) -> None:
        group, table, state, _, (sums,) = step
        rate = _adagrad_rate(group, state)
        state["step"] += 1
        if group["weight_decay"]:
            gradient = gradient + (-1 if group["maximize"] else 1) * group["weight_decay"] * table
        _plain_adagrad(gradient.detach(), table.detach(), sums, rate, group["eps"])


def _adagrad_rate(group: Group, state: State) -> float:
    rate, decay = float(-group["lr"] if group["maximize"] else group["lr"]), group["lr_decay"]
    return rate / (1 + float(state["step"]) * decay) if decay else rate


def _note_changes(steps: Iterable[_Step]) -> None:
    """Let autograd notice if a graph that saved these tensors is used again."""
    changed: list[Tensor] = []
    for _, table, _, _, held in steps:
        changed += table, *held
    torch.autograd.graph.increment_version(changed)


def _by_row(group: Group, table: Tensor) -> bool:
    return bool(group["rowwise"]) and table.dim() > 1


def _fits(step: _Step, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Say whether the kernel, which trusts every size, can apply such a gradient."""
    _, table, _, rule, held = step
    fits = table.shape == shape and table.dtype is dtype and table.is_cpu and table.is_contiguous()
    needed = (shape[0],) if rule == ROWWISE_ADAGRAD else shape
    for state in held:
        if state.shape != needed:
            raise StateError(
                f"The optimizer's state has shape {[*state.shape]}, but {[*needed]} is needed for "
                "its parameter. Load the state of this model, or make a new optimizer."
            )
        fits = fits and state.dtype is dtype and state.is_cpu and state.is_contiguous()
    return fits and dtype in FLOATS and table.data_ptr() != 0


def _plain_adagrad(gradient: Tensor, table: Tensor, sums: Tensor, rate: float, eps: float) -> None:
    rows: Tensor | EllipsisType = ...
    if gradient.is_sparse and gradient.sparse_dim() == 1:
        gradient = gradient.coalesce()
        rows, gradient = gradient.indices()[0], gradient.values()
    gradient = gradient.to_dense()
    squares = gradient.square()
    sums[rows] += squares if sums.dim() == table.dim() else squares.flatten(1).mean(1)
    scale = sums[rows].sqrt() + eps
    table[rows] -= rate * gradient / scale[(..., *[None] * (table.dim() - sums.dim()))]
