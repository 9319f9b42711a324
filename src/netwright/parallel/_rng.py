"""Capture and restore the global random number generators: Python's, NumPy's and torch's.

Torch's are those of the CPU, CUDA, XPU and MPS. A captured state holds only dicts, lists, numbers,
strings and bytes, so any serialiser takes it.
"""

import hashlib
import random
import struct
from types import ModuleType
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from netwright.errors import CheckpointError


class RngState(TypedDict):
    python: list[Any]
    numpy: dict[str, object]
    torch: bytes
    cuda: list[bytes]
    xpu: NotRequired[list[bytes]]
    mps: NotRequired[bytes]


def capture() -> RngState:
    """Return the state of every global generator, without drawing from any."""
    version, words, gauss = random.getstate()
    state: RngState = {
        "python": [version, struct.pack(f"<{len(words)}I", *words), gauss],
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": _as_bytes(torch.get_rng_state()),
        "cuda": _capture_devices(torch.cuda),
    }
    if xpu := _capture_devices(torch.xpu):
        state["xpu"] = xpu
    if torch.backends.mps.is_available():
        state["mps"] = _as_bytes(torch.mps.get_rng_state())
    return state


def _capture_devices(backend: ModuleType) -> list[bytes]:
    # Asking an unused backend for its generators would start it, and break forked workers.
    return list(map(_as_bytes, backend.get_rng_state_all())) if backend.is_initialized() else []


def restore(state: RngState) -> None:
    """Put the generators back as `capture` found them. Absent devices are passed over."""
    saved = state["numpy"]["bit_generator"]
    current = type(np.random.get_bit_generator()).__name__  # type: ignore[attr-defined, unused-ignore]
    if saved != current:
        raise CheckpointError(
            f"NumPy's global generator was saved as {saved}, but is now {current}. "
            f"Call numpy.random.set_bit_generator(numpy.random.{saved}()) before resuming."
        )
    version, packed, gauss = state["python"]
    random.setstate((version, struct.unpack(f"<{len(packed) // 4}I", packed), gauss))
    np.random.set_state(_with_arrays(state["numpy"]))
    torch.set_rng_state(_as_tensor(state["torch"]))
    for backend, devices in (torch.cuda, state["cuda"]), (torch.xpu, state.get("xpu", [])):
        if devices and backend.is_available():
            # Until it starts, a backend only queues states, and applies a queued seed after them.
            backend.init()
            for device, saved_state in enumerate(devices[: backend.device_count()]):
                backend.set_rng_state(_as_tensor(saved_state), device)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(_as_tensor(state["mps"]))


def reseed(state: RngState, rank: int) -> None:
    """Give a rank that was not saved a stream of its own, derived from a saved rank's."""
    seed_from((rank, state))


def seed_from(key: object) -> None:
    """Seed every global generator from the `repr` of a key."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    for_python, for_numpy, for_torch = struct.unpack_from("<QIQ", digest)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if torch.accelerator.current_accelerator() is None:
        torch.default_generator.manual_seed(for_torch)  # a hundredth of the cost of the next
    else:
        torch.manual_seed(for_torch)


def _as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return [value.dtype.str, value.tobytes()] if isinstance(value, np.ndarray) else value


def _with_arrays(value: Any) -> Any:
    """Arrays come back as lists, from which NumPy copies a state several times sooner."""
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    return np.frombuffer(value[1], value[0]).tolist() if isinstance(value, list) else value
