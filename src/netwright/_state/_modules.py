"""A module's state dict without `torch.compile` in its keys, and what a state dict leaves out."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from netwright._state._tree import is_generator

_COMPILED = "_orig_mod"


def plain(key: str) -> str:
    """Return a dotted name as it would be without `torch.compile` at any depth."""
    if not isinstance(key, str) or _COMPILED not in key:
        return key
    return ".".join(part for part in key.split(".") if part != _COMPILED)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any DDP and `torch.compile` wrappers."""
    while True:
        if isinstance(module, DistributedDataParallel | DataParallel):
            module = module.module
        elif _COMPILED in module._modules:
            module = module.get_submodule(_COMPILED)
        else:
            return module


def read(module: nn.Module) -> Mapping[str, object]:
    state = module.state_dict()
    names = {key: plain(key) for key in [*state, *getattr(state, "_metadata", ())]}
    return state if all(old == new for old, new in names.items()) else _renamed(state, names)


def write(module: nn.Module, saved: Mapping[str, object]) -> None:
    """Load a state dict that was saved with or without DDP and `torch.compile`."""
    names = {key: plain(key) for key in [*saved, *getattr(saved, "_metadata", ())]}
    wanted, own = {names[key] for key in saved}, module.state_dict()
    if wanted != set(map(plain, own)):
        own = (module := unwrapped(module)).state_dict()
        if wanted != set(map(plain, own)) and all(key.startswith("module.") for key in wanted):
            names = {old: new.partition(".")[2] for old, new in names.items()}
    spelled = {plain(key): key for key in [*getattr(own, "_metadata", ()), *own]}
    names = {old: spelled.get(new, new) for old, new in names.items()}
    is_same = all(old == new for old, new in names.items())
    module.load_state_dict(saved if is_same else _renamed(saved, names))


def _renamed(state: Mapping[str, object], names: Mapping[str, str]) -> Mapping[str, object]:
    renamed = OrderedDict((names[key], value) for key, value in state.items())
    if (versions := getattr(state, "_metadata", None)) is not None:
        # A wrapper comes before the module in it, so that module's version is the one kept.
        vars(renamed)["_metadata"] = OrderedDict((names[k], v) for k, v in versions.items())
    return renamed


class Attribute(NamedTuple):
    """An attribute of a module."""

    owner: nn.Module
    name: str

    @property
    def value(self) -> object:
        return getattr(self.owner, self.name)


def submodules(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module and those in it, by names that no wrapper changes."""
    for key, child in unwrapped(module).named_modules(prefix=name):
        if _COMPILED not in child._modules:
            yield plain(key), child


def buffers(module: nn.Module, *, persistent: bool) -> Iterator[Attribute]:
    for name, buffer in module._buffers.items():
        if buffer is not None and (name not in module._non_persistent_buffers_set) == persistent:
            yield Attribute(module, name)


def settings(module: nn.Module) -> Iterator[Attribute]:
    """Yield the settings of torch's own layers that schedules and fine-tuning change."""
    if isinstance(module, nn.modules.batchnorm._NormBase):
        yield from (Attribute(module, name) for name in ("momentum", "track_running_stats"))
    elif isinstance(module, nn.modules.dropout._DropoutNd):
        yield Attribute(module, "p")


def is_metric(module: nn.Module) -> bool:
    """Recognise a metric of torchmetrics, without importing that."""
    return {"_defaults", "_persistent", "_update_count"} <= vars(module).keys()


def hidden_state(module: nn.Module) -> Iterator[Attribute]:
    """Yield a module's own random number generators, and a metric's running sums."""
    attributes = vars(module)
    names = [name for name, value in attributes.items() if is_generator(value)]
    if is_metric(module):
        names += [*attributes["_defaults"], "_update_count"]
    return (Attribute(module, name) for name in names)
