"""The private names of NumPy."""

from typing import Any

import numpy as np

NAMES = ["numpy.random.mtrand:_rand", "numpy.random.mtrand:_rand._bit_generator"]

_SMALL = np.random.SFC64(0)


def global_random_state() -> Any:
    """Return the `RandomState` behind the functions of `np.random`."""
    return np.random.mtrand._rand


def spare_normal() -> dict[str, object]:
    """Return the normal deviate that `np.random` keeps for its next call.

    Only `get_state` shows it, and copying a Mersenne Twister's 624 words there costs more than
    seeding a batch. So it is shown a generator of four words instead.
    """
    legacy = global_random_state()
    real = legacy._bit_generator
    legacy._bit_generator = _SMALL
    try:
        state = legacy.get_state(legacy=False)
    finally:
        legacy._bit_generator = real
    return {"has_gauss": state["has_gauss"], "gauss": state["gauss"]}
