"""Digests of all the bytes of a value, which are the same in every process."""

import ctypes
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from netwright._private.torch.dtensors import local_of
from netwright._private.torch.tensors import sparse_parts
from netwright._state._tree import walk


def digest(value: object, inspect: Callable[[object], None] = lambda _: None) -> str:
    """Return the XXH3-64 of a dense tensor's row-major bytes, or a like digest of anything else.

    Of a DTensor, it is that of this rank's part. `inspect` sees each object on the way that is
    no function, class, built-in scalar, list, tuple, dict or set, and may raise.
    """
    if isinstance(value, torch.Tensor):
        inspect(value)
        return _of_tensor(local_of(value).detach())
    pickler = _Pickler(file := io.BytesIO(), inspect)
    pickler.dump(value)
    return xxhash.xxh3_64_hexdigest(file.getbuffer())


def form_of(tensor: Any) -> str:
    """Spell the dtype and shape of a tensor or an array."""
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def has_memory(tensor: torch.Tensor) -> bool:
    """A wrapper subclass has none, nor has what FSDP has gathered and freed, or a view of it."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


def _of_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_meta:
        return digest(None)
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as torchao's, has no memory
        return digest([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
    if tensor.is_quantized:
        return _of_tensor(tensor.dequantize())
    if tensor.layout is not torch.strided:
        return digest(sparse_parts(tensor.to_sparse_coo()))
    if not has_memory(tensor):
        inside = [value for _, value in walk(vars(tensor)) if isinstance(value, torch.Tensor)]
        return digest(inside) if inside else xxhash.xxh3_64_hexdigest(b"")
    dense = tensor.resolve_conj().resolve_neg().cpu().contiguous()
    hashed = xxhash.xxh3_64()
    # `Tensor.numpy` would keep the storage from being resized ever after.
    hashed.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    return hashed.hexdigest()


class _Pickler(pickle.Pickler):
    """Spells a value out, for hashing only: nothing ever loads it."""

    def __init__(self, file: io.BytesIO, inspect: Callable[[object], None]) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # or equal values would differ by which of their parts are one object
        self._inspect = inspect

    def reducer_override(self, value: object) -> Any:
        if value is str:
            return NotImplemented
        if callable(value) and hasattr(value, "__qualname__"):  # a class or a function
            return str, (value.__qualname__,)
        self._inspect(value)
        if isinstance(value, torch.Tensor):
            return str, (form_of(value) + digest(value),)
        if isinstance(value, torch.Generator):
            return str, (digest(value.get_state()),)
        return NotImplemented
