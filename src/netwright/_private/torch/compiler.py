"""Steer `torch.compile`, and tell when a call is being traced."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar, cast

import torch

NAMES = [
    "torch._dynamo.config:optimize_ddp",
    "torch._dynamo.config:automatic_dynamic_shapes",
    "torch._dynamo.config:recompile_limit",
    "torch._dynamo.config:accumulated_recompile_limit",
    "torch._dynamo.config:fail_on_recompile_limit_hit",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._get_dispatch_mode",
    "torch:_C._TorchDispatchModeKey",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback",
    "torch._dynamo.eval_frame:skip_code",
    "torch.autograd.forward_ad:_current_level",
]

_TRACING = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_by_shape_alone(stack: ExitStack) -> None:
    """Have `torch.compile` choose kernels by their input's shapes, until `stack` is closed.

    By default they also depend on DDP's buckets, and on the shapes that a process has met: it
    turns to symbolic shapes at the second, and to eager mode at the ninth.
    """
    if (config := sys.modules.get("torch._dynamo.config")) is None:
        return
    settings = {
        "optimize_ddp": False,
        "automatic_dynamic_shapes": False,
        "recompile_limit": config.accumulated_recompile_limit,
        "fail_on_recompile_limit_hit": not config.suppress_errors,
    }
    for name, value in settings.items():
        stack.callback(setattr, config, name, getattr(config, name))
        setattr(config, name, value)


def eager(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, whose wrapper takes as long as a small kernel."""
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
    from torch._dynamo.eval_frame import skip_code

    disabled = torch.compiler.disable(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    skip_code(call.__code__)
    return cast(_Function, functools.wraps(function)(call))


def is_recorded() -> bool:
    """Say whether an exporter, a tracer or a function transform needs PyTorch's own operators."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING)):
        return True
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0
