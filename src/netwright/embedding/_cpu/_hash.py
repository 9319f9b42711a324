"""The hash of raw ids, in operators that Numba, PyTorch and ONNX all have.

Trained tables depend on it, so it never changes.
"""

from typing import Any

from torch import Tensor

from netwright.embedding._cpu._jit import kernel, part
from netwright.embedding._cpu._simd import integers


def mixed(x: Tensor) -> Tensor:
    """Return the low 63 bits of SplitMix64's output function. The masks make shifts unsigned."""
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (x ^ ((x >> 31) & 0x1FFFFFFFF)) & 0x7FFFFFFFFFFFFFFF


_mixed: Any = part(mixed)


@kernel
def hash_all(ids: int, rows: int, count: int, size: int) -> None:
    """Write the row of each id, given the addresses of both."""
    for token in range(count):
        integers(rows)[token] = _mixed(integers(ids)[token]) % size
