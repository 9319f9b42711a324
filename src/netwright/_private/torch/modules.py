"""What an `nn.Module` and its wrappers keep to themselves."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm

NAMES = [
    "torch.nn:Module._parameters",
    "torch.nn:Module._buffers",
    "torch.nn:Module._non_persistent_buffers_set",
    "torch.nn:Module._forward_pre_hooks",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.utils.parametrizations:_SpectralNorm",
    "torch.nn:Module._modules",
    "torch.nn:Module._metadata",
    "torch._dynamo.eval_frame:OptimizedModule._orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:"
    "ActivationWrapper._checkpoint_wrapped_module",
    "torch.nn:Module._forward_hooks",
    "torch.nn:Module._backward_hooks",
    "torch.nn:Module._backward_pre_hooks",
    "torch._dynamo:OptimizedModule._orig_mod",
]

NormLayer = nn.modules.batchnorm._NormBase
# Under these names `torch.compile` and `checkpoint_wrapper` hold the module that they wrap.
WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
VERSIONS = "_metadata"  # the attribute of a state dict that has its modules' versions


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def passing_buffers(module: nn.Module) -> set[str]:
    """Name a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def persistent_buffers(module: nn.Module) -> list[str]:
    """Name a module's own buffers that its state dict has."""
    passing = module._non_persistent_buffers_set
    return [n for n, value in module._buffers.items() if value is not None and n not in passing]


def power_iteration_buffers(module: nn.Module) -> list[str]:
    """Name the buffers in which either of torch's spectral norms keeps its singular vectors."""
    if isinstance(module, nn.utils.parametrizations._SpectralNorm):
        return ["_u", "_v"]
    hooks = (h for h in module._forward_pre_hooks.values() if isinstance(h, SpectralNorm))
    return [hook.name + suffix for hook in hooks for suffix in ("_u", "_v")]


def bare_weights(modules: Iterable[Any], kind: Any) -> list[torch.Tensor] | None:
    """Return the modules' weights, if calling each would run `kind.forward` and nothing else."""
    weights = []
    for module in modules:
        if type(module) is not kind or "weight" not in module._parameters:
            return None
        forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
        if forward or module._backward_hooks or module._backward_pre_hooks:
            return None
        weights.append(module._parameters["weight"])
    return weights


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any of DDP, DataParallel and `torch.compile`."""
    from torch._dynamo import OptimizedModule

    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if isinstance(module, OptimizedModule) else module
