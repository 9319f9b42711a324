"""Pack codes of any width into bytes, and unpack them with operators that fold at load.

Codes are split into planes of 8, 4, 2 and 1 bits. A table turns each byte of a plane into its
codes, shaped so that all planes come out as [..., 2, 2, 2] and can be summed.
"""

from collections.abc import Iterator

import numpy as np


def table(width: int, is_signed: bool) -> np.ndarray:
    """Return the fields of each of a plane's 256 bytes."""
    fields: np.ndarray = (np.arange(256)[:, None] >> np.arange(0, 8, width)) & (2**width - 1)
    if is_signed:
        fields -= (fields >> (width - 1)) << width
    return fields.astype(np.int8).reshape(256, *_twos(8 // width))


def _twos(count: int) -> tuple[int, ...]:
    return (2,) * (count.bit_length() - 1)


def in_eights(array: np.ndarray) -> np.ndarray:
    """Split the last axis into [n, 2, 2, 2], padding it. An axis that broadcasts still does."""
    if array.shape[-1] == 1:
        return array[..., None, None, None]
    padded = np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, -array.shape[-1] % 8)])
    return padded.reshape(*array.shape[:-1], -1, 2, 2, 2)


def planes(codes: np.ndarray, bits: int) -> Iterator[tuple[tuple[int, int, bool], np.ndarray]]:
    """Yield each plane's width, shift and signedness with its bytes, from the top bits down."""
    shift = bits
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        is_signed = shift == bits
        shift = shift - width
        fields = ((codes >> shift) & (2**width - 1)).astype(np.uint8).reshape(-1, 8 // width)
        plane = np.zeros(len(fields), np.uint8)
        for number in range(8 // width):
            plane |= fields[:, number] << (number * width)
        yield (width, shift, is_signed), plane.reshape(*codes.shape[:-3], *_twos(width))
