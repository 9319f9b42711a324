"""The hooks of an optimizer, and the state of a gradient scaler."""

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

NAMES = [
    "torch.optim:Optimizer._optimizer_load_state_dict_post_hooks",
    "torch:_C._autograd._profiler_enabled",
    "torch.optim:Optimizer._optimizer_step_pre_hooks",
    "torch.optim:Optimizer._optimizer_step_post_hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
]

is_profiled = torch._C._autograd._profiler_enabled


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether an optimizer has run its base class's `__init__`, which wrappers skip."""
    return hasattr(optimizer, "_optimizer_load_state_dict_post_hooks")


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether a hook or the profiler waits for the optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or is_profiled())


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Say whether a scaler is enabled and has been given a loss."""
    return getattr(scaler, "_scale", None) is not None
