"""What changes in a run and is in no state dict: gradients, frozen flags, modes and buffers."""

import warnings
from collections.abc import Collection, Mapping
from typing import TypedDict

import torch

from netwright._state import _modules, _tree
from netwright._state._entries import Holdings
from netwright._state._modules import Attribute

_GRAD = ".grad"
_SMALL = 1024  # elements of a buffer that is cheap to compare by its values


def gradients(held: Holdings) -> dict[str, torch.Tensor]:
    return {name + _GRAD: t.grad for name, t in held.distinct().items() if t.grad is not None}


def gradient_owner(held: Holdings, key: object) -> torch.Tensor | None:
    return held.tensors.get(str(key).removesuffix(_GRAD))


def restore_gradients(
    held: Holdings, saved: Mapping[str, torch.Tensor], spared: Collection[int], *, clear: bool
) -> None:
    """Restore all but the `spared` tensors' gradients. With `clear`, unsaved ones become None."""
    found = {id(gradient_owner(held, key)): gradient for key, gradient in saved.items()}
    for tensor in held.distinct().values():
        if id(tensor) in spared:
            continue
        if (gradient := found.get(id(tensor))) is None:
            if clear and tensor.grad is not None:
                tensor.grad = None
        # One that exists may be a view of a bucket.
        elif tensor.grad is None or not _tree.fill_tensor(tensor.grad, gradient):
            dtype = getattr(tensor, "grad_dtype", tensor.dtype) or gradient.dtype
            tensor.grad = gradient.detach().to(tensor.device, dtype)


class Flags(TypedDict):
    """The names of the tensors without `requires_grad`, and of the modules in evaluation mode."""

    frozen: list[str]
    evaluating: list[str]


def flags(held: Holdings) -> Flags:
    return {
        "frozen": [name for name, tensor in held.distinct().items() if not tensor.requires_grad],
        "evaluating": [name for name, module in held.modules.items() if not module.training],
    }


def refrozen(held: Holdings, before: Flags, now: Flags) -> set[str]:
    """Name the tensors that are frozen in just one of two runs, which may name them otherwise."""
    a, b = ({id(held.tensors.get(name)) for name in each["frozen"]} for each in (before, now))
    return {
        name for name, tensor in held.distinct().items() if (id(tensor) in a) != (id(tensor) in b)
    }


def restore_frozen(
    held: Holdings, saved: Flags, edited: Collection[str], spared: Collection[int], *, forked: bool
) -> None:
    """Restore `requires_grad`. A fork keeps it where its script is `edited` to start otherwise."""
    frozen = {id(held.tensors.get(name)) for name in saved["frozen"]}
    overruled = []
    for name, tensor in held.distinct().items():
        wanted = id(tensor) not in frozen
        if id(tensor) in spared or tensor.requires_grad == wanted:
            continue
        if name in edited:
            if forked:
                continue
            overruled.append(name)
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.requires_grad_(wanted)
    if overruled:
        warnings.warn(
            f"The script sets requires_grad of {overruled[0]} otherwise than when this run began, "
            "and the checkpoint's value is restored. To change it, do so after restoring.",
            stacklevel=2,
        )


def restore_modes(held: Holdings, start: Flags, saved: Flags, in_step: bool) -> None:
    """Repeat the saved run's `train()` and `eval()` calls on single modules.

    Outside a step, a whole model in evaluation mode is only being validated, and is left alone.
    """
    at_start, evaluating = set(start["evaluating"]), set(saved["evaluating"])
    for name in at_start ^ evaluating:
        parts = name.split(".")
        outer = (".".join(parts[:stop]) for stop in range(1, len(parts) + 1))
        root = next((key for key in outer if key in held.modules), None)
        if name in held.modules and (in_step or root not in evaluating):
            held.modules[name].training = name not in evaluating


def _buffers(held: Holdings, *, persistent: bool) -> dict[str, Attribute]:
    return {
        f"{name}.{attribute.name}": attribute
        for name, module in held.modules.items()
        for attribute in _modules.buffers(module, persistent=persistent)
    }


def local_buffers(held: Holdings) -> dict[str, object]:
    """Return the buffers of the state dicts, such as running means, which may differ by rank."""
    found = {name: a.value for name, a in _buffers(held, persistent=True).items()}
    return {name: value for name, value in found.items() if type(value) is torch.Tensor}


class HiddenState:
    """The attributes of modules that their state dicts omit, and that a run changes."""

    def __init__(self, held: Holdings) -> None:
        # Most non-persistent buffers are constant masks and tables, not worth storing.
        self._unchanged = {name: _stamp(value) for name, value in _mostly_constant(held).items()}

    def read(self, held: Holdings) -> dict[str, object]:
        found = {
            name: value
            for name, value in _mostly_constant(held).items()
            if self._unchanged.get(name) != _stamp(value)
        }
        for name, module in held.modules.items():
            for attribute in _modules.hidden_state(module):
                found[f"{name}.{attribute.name}"] = _tree.storable(attribute.value)
        return {name: _detached(value) for name, value in found.items()}

    def write(self, held: Holdings, saved: Mapping[str, object]) -> None:
        for key, value in saved.items():
            name, _, attribute = key.rpartition(".")
            self._unchanged.pop(key, None)
            if (module := held.modules.get(name)) is None or not hasattr(module, attribute):
                continue
            own = getattr(module, attribute)
            if isinstance(own, _tree.GENERATORS):
                _tree.fill_generator(own, value)
            elif _modules.is_metric(module):
                # Metrics of one collection share their sums, and each would add to them.
                setattr(module, attribute, _copied(value, getattr(module, "device", "cpu")))
                vars(module)["_computed"] = None
            elif not (
                isinstance(own, torch.Tensor)
                and isinstance(value, torch.Tensor)
                and _tree.fill_tensor(own, value)
            ):
                setattr(module, attribute, value)


def _mostly_constant(held: Holdings) -> dict[str, object]:
    buffers = {name: a.value for name, a in _buffers(held, persistent=False).items()}
    return {name: value for name, value in buffers.items() if type(value) is torch.Tensor} | {
        f"{name}.{setting.name}": setting.value
        for name, module in held.modules.items()
        for setting in _modules.settings(module)
    }


def _stamp(value: object) -> tuple[object, ...]:
    """Return what differs once a setting has changed, or a buffer was replaced or written to."""
    if not isinstance(value, torch.Tensor):
        return (value,)
    address = value.data_ptr() if value.layout is torch.strided else 0
    # A write through `.data` leaves the version as it is.
    values = value.tolist() if address and value.numel() <= _SMALL else None
    return id(value), address, 0 if value.is_inference() else value._version, values


def _detached(value: object) -> object:
    if isinstance(value, list):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


def _copied(value: object, device: torch.device | str) -> object:
    if isinstance(value, list):
        return [_copied(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
