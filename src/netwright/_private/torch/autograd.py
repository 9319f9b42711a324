"""The backward pass that is running, and the hooks on a gradient."""

from collections.abc import Callable
from typing import Any

import torch

NAMES = [
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:_C._will_engine_execute_node",
    "torch:_C._current_graph_task_id",
    "torch.autograd:Variable._execution_engine",
]

after_backward = torch.autograd.Variable._execution_engine.queue_callback
current_backward = torch._C._current_graph_task_id
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Say whether a hook needs the gradient. One that only counts passes sets `needs_grad`."""
    hooks = tensor._post_accumulate_grad_hooks
    is_needed = hooks and any(getattr(hook, "needs_grad", True) for hook in hooks.values())
    return bool(is_needed or tensor._backward_hooks)
