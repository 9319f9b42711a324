"""Find what a run uses and its state leaves out: an optimizer, scheduler, scaler, layer or loader.

An object counts only on evidence that the run uses it: an optimizer steps, a parameter has a
gradient when it does, a schedule or a pass over the data moves on. What merely lies in the heap
does not. Every search goes to its end, and none calls another rank.

This is the one module outside `check/` that looks into a script's frames and heap.
"""

import dis
import functools
import gc
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from netwright._private.torch.loaders import LoaderIterator, batches_given, source_of
from netwright._private.torch.optimizers import has_scaled
from netwright._state._internal import RunState, digest, optimizers, tree

_TORCH_LOADER = (
    "Training batches come from a torch DataLoader, so a run that resumes within an epoch repeats "
    "or skips samples. Build it as nw.DataLoader, with the same arguments, and put it in state."
)
_STATE_METHODS = "state_dict", "load_state_dict", "get_extra_state", "set_extra_state"


@dataclass
class _Use:
    """What is known of one optimizer."""

    state: object  # its attribute, which a reset replaces
    step: int  # in which it last updated
    size: int = 0  # how many parameters it had when it was judged
    is_saved: bool = False
    unsaved: Sequence[torch.Tensor] = ()
    digest: str | None = None  # of those, after the last update


class Omissions:
    """Watches one run until it is closed.

    Only the two steps after the start or a save cost more than a comparison. What another open
    run's state holds counts as saved.

    Attributes:
        found: What is wrong and its remedy, once the run has shown an omission.
        steps: How many it has watched.
    """

    _open: ClassVar[WeakSet["Omissions"]] = WeakSet()

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.steps = 0
        self._look_until = 2
        self.found: str | None = None
        self._census: list[int] = []
        # A mover is a scheduler, a GradScaler, a loader, or a pass over a torch DataLoader.
        self._positions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._cleared: WeakSet[Any] = WeakSet()
        self._moved: WeakSet[Any] = WeakSet()  # in the last step
        self._uses: WeakKeyDictionary[Optimizer, _Use] = WeakKeyDictionary()
        self._hooks = (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        )
        self._open.add(self)

    def close(self) -> None:
        self._open.discard(self)
        for hook in self._hooks:
            hook.remove()

    def at_entry(self) -> str | None:
        """Note what exists, and find a schedule that is about to begin."""
        held = self._state.inventory()
        self._loaders: list[Any] = [*filter(_is_our_loader, held.by_path.values())]
        own: list[Any] = [*held.optimizers.values()]
        for optimizer in [*own, *self._scan(Optimizer)]:
            is_wrapper = optimizers.inner(optimizer) is not optimizer
            if hasattr(optimizer, "state") and not is_wrapper:
                self._uses[optimizer] = _Use(optimizer.state, -1, is_saved=optimizer in own)
        self._at_entry = WeakSet(self._positions)
        self._unused = WeakSet(optimizer for optimizer in self._uses if not optimizer.state)
        self.found = self._waiting_scheduler()
        return self.found

    def step(self) -> None:
        """Count a step, and judge what it used."""
        self.steps += 1
        if self.steps <= self._look_until:
            self.found = self.found or self._look()
        for loader in self._loaders:
            self.found = self.found or loader._inexact

    def look_again(self) -> None:
        """Take in what was built since the last look, and watch the next two steps."""
        if self.steps > self._look_until:
            self._moved.clear()
            self._scan()
            self.found = self.found or self._look()
            self._moved.clear()
            self._look_until = self.steps + 2

    def _scan(self, *others: type) -> list[Any]:
        """Find the new movers, and return the instances of `others`."""
        kinds = LRScheduler, GradScaler, DataLoader, LoaderIterator
        # Each instance holds a reference to its class, so this spares most searches of the heap.
        census = [*map(sys.getrefcount, _subclasses(*kinds))]
        if [len(self._positions), *census] == self._census:
            return []
        found = _instances(*kinds, *others)
        for mover in found:
            if isinstance(mover, kinds) and mover not in self._cleared:
                self._positions.setdefault(mover, 0 if self.steps else _position(mover))
        self._census = [len(self._positions), *census]
        return [value for value in found if isinstance(value, others)]

    def _look(self) -> str | None:
        if self.steps == 1 and (found := self._first_look()):
            return found
        moved_before = self._moved
        self._moved = WeakSet()
        for mover, before in [*self._positions.items()]:
            self._positions[mover] = _position(mover)
            is_scaler = isinstance(mover, GradScaler)
            if self._positions[mover] == before or (
                self._positions[mover] < before and not is_scaler
            ):
                continue
            self._moved.add(mover)
            # A pass that has moved once may be an evaluation that was left early.
            if (
                is_scaler
                or isinstance(mover, LRScheduler)
                or mover in moved_before
                or self._feeds(mover)
            ):
                if found := _Saved().lacks(mover):
                    return found
                self._cleared.add(mover)
                del self._positions[mover]
        return None

    def _first_look(self) -> str | None:
        self._scan()
        # No hook has seen an optimizer that is compiled, or one whose gradients still accumulate.
        for optimizer, use in [*self._uses.items()]:
            is_used = optimizer in self._unused and optimizer.state and use.step < 0
            if (use.is_saved or is_used) and (found := self._judge(optimizer, use)):
                return found
        return self._waiting_scheduler()

    def _feeds(self, mover: object) -> bool:
        """Say whether a pass that moved in the first step must be the one that feeds the run."""
        if self.steps > 1 or any(isinstance(part, DataLoader) for part in _Saved().parts):
            return False
        is_peek = any(value is mover for _, value in script_variables())
        return mover in self._at_entry or isinstance(mover, DataLoader) or not is_peek

    def _waiting_scheduler(self) -> str | None:
        """Find an unsaved one that has not begun, and whose optimizer has no saved one."""

        def find() -> str | None:
            saved = _Saved()
            lacks = {s: saved.lacks(s) for s in self._positions if isinstance(s, LRScheduler)}
            served = [_optimizer_of(s) for s in lacks if not lacks[s]]
            waiting = (s for s in lacks if not _position(s) and _optimizer_of(s) not in served)
            return next(map(lacks.get, waiting), None)

        if find() is None:
            return None
        gc.collect()  # one that the script has dropped may linger in a cycle
        return find()

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        use = None if torch.compiler.is_compiling() else self._uses.get(optimizer)
        if use is not None and use.digest is not None and use.step < self.steps:
            # A scratch copy is overwritten between two updates.
            if use.digest == digest(use.unsaved):
                self.found = self.found or _of_parameters(optimizer, use.unsaved)
            use.unsaved = ()
            use.digest = None

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        use = self._uses.get(optimizer)
        if use is None or (use.state is not optimizer.state and not use.is_saved):
            # One that is made or reset within a step may be gone by the next.
            self._uses[optimizer] = _Use(optimizer.state, self.steps)
        elif use.step < self.steps or use.digest is not None:
            self.found = self.found or self._judge(optimizer, use)
            use.step = self.steps

    def _judge(self, optimizer: Optimizer, use: _Use) -> str | None:
        """Judge an optimizer that has outlived a step, or was there before the run."""
        size = sum(len(group["params"]) for group in optimizer.param_groups)
        if use.size != size:
            saved = _Saved()
            use.size = size
            use.is_saved = saved.restores(optimizer, past=(LRScheduler, DataLoader))
            use.unsaved = saved.lacking(optimizers.parameters_of(optimizer))
        if not use.is_saved and _has_state(optimizer):
            return _left_out("optimizer", optimizer)
        trained = [p for p in use.unsaved if p.grad is not None or optimizer.state.get(p)]
        trained = [parameter for parameter in trained if parameter.requires_grad]
        if trained and use.is_saved:
            return _of_parameters(optimizer, trained)
        use.digest = digest(use.unsaved) if trained else None
        return None


class _Saved:
    """What the open runs put back on a resume."""

    def __init__(self) -> None:
        runs = [run._state.inventory() for run in Omissions._open]
        self.parts = [part for held in runs for part in held.by_path.values()]
        self._modules = [module for held in runs for module in held.modules.values()]

    def restores(self, value: object, past: tuple[type, ...] = ()) -> bool:
        """Say whether it is an entry, or one leads to it by another way than `past` some kinds."""
        return any(found is value for found in self._reached(past))

    def lacks(self, mover: Any) -> str | None:
        """Say what is wrong if a mover starts afresh on a resume."""
        if isinstance(mover, LRScheduler):
            is_ours = self.restores(_optimizer_of(mover), past=(LRScheduler, DataLoader))
            is_lost = is_ours and not self.restores(mover, past=(DataLoader,))
            return _left_out("scheduler", mover) if is_lost else None
        if isinstance(mover, GradScaler):
            is_lost = not self.restores(mover, past=(Optimizer, LRScheduler, DataLoader))
            return _left_out("scaler", mover) if is_lost else None
        if isinstance(mover, DataLoader):
            is_lost = not self.restores(mover) and not self.restores(mover.sampler)
            return _left_out("loader", mover) if is_lost else None
        dataset, order, workers = source_of(mover)
        if type(dataset).__module__.startswith("netwright.data._loader") or self.restores(mover):
            return None
        sources = dataset, order, getattr(order, "sampler", None)
        if any(map(self.restores, filter(tree.is_stateful, sources))):
            return _TORCH_LOADER if workers else None  # they read ahead of the saved position
        return None if self.restores(order) else _TORCH_LOADER

    def lacking(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the parameters whose memory no entry holds."""
        missing = {memory_of(parameter) for parameter in parameters}
        own = (parameter for module in self._modules for parameter in module.parameters(False))
        for values in own, self._reached(past=(Optimizer, LRScheduler, DataLoader)):
            if missing:
                missing -= {memory_of(v) for v in values if issubclass(type(v), torch.Tensor)}
        return [parameter for parameter in parameters if memory_of(parameter) in missing]

    def _reached(self, past: tuple[type, ...]) -> Iterator[Any]:
        yield from self.parts
        owners = [*filter(tree.is_stateful, self.parts), *self._modules]
        queue = [value for o in owners if not isinstance(o, past) for value in _restored_by(o)]
        seen = set(map(id, [*owners, *queue]))
        ends = type, ModuleType, FrameType, FunctionType, torch.Tensor, *past
        for value in queue:
            yield value
            for inner in () if issubclass(type(value), ends) else gc.get_referents(value):
                if gc.is_tracked(inner) and id(inner) not in seen:
                    seen.add(id(inner))
                    queue.append(inner)


def _restored_by(owner: Any) -> list[object]:
    """Return what an object's methods for saving and loading refer to, which they may restore."""
    if isinstance(owner, Optimizer | Iterable) and not isinstance(owner, nn.Module):
        return gc.get_referents(owner)
    if type(owner).__module__.startswith("netwright."):
        return getattr(owner, "restored", [])
    found: list[object] = []
    names = [*_STATE_METHODS]
    kinds = [kind for kind in type(owner).__mro__ if kind is not nn.Module]
    for name in names:
        found.append(getattr(owner, "__dict__", {}).get(name))
        for method in (vars(kind)[name] for kind in kinds if name in vars(kind)):
            used = _attributes_used(method) if isinstance(method, FunctionType) else {""}
            names += used.difference(names)
            if used & {"", "__dict__"}:
                found += gc.get_referents(owner)
            if isinstance(method, FunctionType):
                outer = inspect.getclosurevars(method)
                found += [*outer.nonlocals.values(), *outer.globals.values()]
    return found


@functools.cache
def _attributes_used(method: FunctionType) -> set[str]:
    """Name the attributes of `self` in a method's source. An empty name stands for any."""
    try:
        _, _, body = inspect.getsource(method).partition("self")
    except OSError:
        return {""}
    return set(re.findall(r"\b(?:self|super)\b(?:\.(\w+))?", body) if body else [""])


def _subclasses(*kinds: type) -> list[type]:
    return [found for kind in kinds for found in (kind, *_subclasses(*kind.__subclasses__()))]


def _instances(*kinds: type) -> list[Any]:
    """Search the heap, and the script's variables, which `gc.freeze` may have hidden there."""
    wanted = set(_subclasses(*kinds))
    places = gc.get_objects(), (value for _, value in script_variables())
    return [value for place in places for value in place if type(value) in wanted]


def ddp_wrappers() -> list[nn.parallel.DistributedDataParallel]:
    """Find them all, since a script may put the bare module in its state."""
    return _instances(nn.parallel.DistributedDataParallel) if dist.is_initialized() else []


def _has_state(optimizer: Optimizer) -> bool:
    """Say whether a new one would differ. Plain SGD at the script's own rate would not."""
    is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
    return is_scheduled or any(not isinstance(s, dict) or s for s in optimizer.state.values())


def _is_our_loader(value: object) -> bool:
    return isinstance(value, DataLoader) and hasattr(value, "_cursor")


def _position(mover: Any) -> int:
    """Return how far a schedule is, or a pass over data that is under way."""
    if isinstance(mover, LRScheduler):
        return max(0, int(getattr(mover, "last_epoch", 0)))
    if isinstance(mover, GradScaler):  # it has no order, and only differs after an update
        return hash((*mover.state_dict().values(),)) if has_scaled(mover) else 0
    if isinstance(mover, LoaderIterator):
        return batches_given(mover)
    return int(mover._cursor.now.upcoming().position) if _is_our_loader(mover) else 0


def _optimizer_of(scheduler: LRScheduler) -> Optimizer | None:
    return optimizers.inner(getattr(scheduler, "optimizer", None))


def memory_of(tensor: torch.Tensor) -> int:
    """Return what a parameter has in common with its entry in a state dict."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _named(kind: str, value: object) -> str:
    names = (f"`{name}`" for name, held in script_variables() if held is value)
    return f"{kind} {next(names, f'({type(value).__name__})')}"


def _left_out(kind: str, value: object) -> str:
    can_be_moved = kind in ("scheduler", "loader")
    also = ", and delete any code that moves it forward on a resume" if can_be_moved else ""
    return (
        f"The {_named(kind, value)} is not in state, so it starts afresh on a resume. "
        f"Add it to state{also}."
    )


def _of_parameters(optimizer: Optimizer, parameters: Sequence[torch.Tensor]) -> str:
    return (
        f"The {_named('optimizer', optimizer)} trains parameters that no entry of state holds "
        f"({len(parameters)}, the first of shape {list(parameters[0].shape)}), so they start "
        "afresh on a resume. Add their module, or the parameters themselves, to state."
    )


def script_variables() -> Iterator[tuple[str, object]]:
    """Yield the variables of the script's own code on the call stack, innermost first."""
    frame = inspect.currentframe()
    scopes = []
    while frame is not None:
        if is_script(frame.f_code.co_filename):
            scopes += [frame.f_locals, frame.f_globals]
        frame = frame.f_back
    for scope in {id(scope): scope for scope in scopes}.values():
        yield from ((n, value) for n, value in list(scope.items()) if not n.startswith("__"))


def is_for_statement(caller: str) -> bool:
    """Say whether a `for` is asking for an item, beyond iterators and the module `caller`."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        passes_on = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
        if not (passes_on or frame.f_globals.get("__name__") in (__name__, caller)):
            # Python 3.12 may point past the instruction, into its cache of zeros.
            return dis.opname[code.co_code[: frame.f_lasti + 1 : 2].rstrip(b"\0")[-1]] == "FOR_ITER"
        frame = frame.f_back
    return False


@functools.cache
def is_script(file: str) -> bool:
    """Say whether a source file is the user's own, and no library's."""
    path = Path(file)
    libraries = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (
        is_installed or file.startswith("<frozen") or any(map(path.is_relative_to, libraries))
    )
