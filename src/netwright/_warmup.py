"""Make the first call of each MKL vector function on one thread.

MKL picks a function's kernel at its first call in a process. If several threads make that call
at once, one of them can compute its share with a less accurate kernel (pytorch/pytorch#188792).
An unbroken run meets that at its first step and a resumed run at a later one, so they would
differ. After `warm_up`, every call gets the accurate kernel.
"""

import functools

import torch

# What ATen/cpu/vml.h hands to MKL.
_FUNCTIONS = (
    *("acos", "asin", "atan", "cos", "sin", "tan", "tanh", "erf", "erfc", "erfinv"),
    *("exp", "log", "log10", "log2", "sqrt", "trunc"),
)


@functools.cache  # a forked child inherits MKL's choices along with this cache
def warm_up() -> None:
    """Call each function on one element, which torch never splits among threads."""
    for dtype in torch.float32, torch.float64:
        element = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _FUNCTIONS:
            getattr(element, name)()
