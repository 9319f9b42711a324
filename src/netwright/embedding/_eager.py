"""Keep `torch.compile` out of the code that launches kernels, at no cost where it is not in use."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def eager(function: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """Like `torch.compiler.disable`, whose wrapper takes as long as a small kernel."""
    disabled: Callable[_Args, _Result] = torch.compiler.disable(function)

    def call(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    skip_code(call.__code__)
    return functools.wraps(function)(call)
