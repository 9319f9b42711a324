"""Codecs for torch's types, and tensors over memory that an archive has read."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from netwright._private.torch.tensors import negative_view, quantized, sparse_parts
from netwright.archive._file._memory import Geometry, View, memory_at
from netwright.archive._table import Body
from netwright.archive._types._registry import (
    BY_CLASS,
    Branch,
    Unsavable,
    add,
    add_record,
    add_singletons,
    add_text,
)

TENSOR = "torch.Tensor"
PARAMETER = "torch.Parameter"
_ORIGIN = 4096  # the address that the first byte of a device's buffer is given
_MOST_AXES = 64
T = TypeVar("T")


def _instances(cls: type[T]) -> dict[str, T]:
    found = (value for value in vars(torch).values() if isinstance(value, cls))
    return {str(value).removeprefix("torch."): value for value in found}


DTYPES: dict[str, torch.dtype] = _instances(torch.dtype)
_NAME_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}
_BY_ROWS = torch.sparse_csr, torch.sparse_bsr
_BY_COLUMNS = torch.sparse_csc, torch.sparse_bsc


def _tensor(tensor: Tensor) -> object:
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.layout not in (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS):
            raise Unsavable("it is a nested or opaque tensor. Save unbind() or to_dense() of it.")
        return _SPARSE
    if tensor.ndim > _MOST_AXES:
        raise Unsavable(f"it has more than {_MOST_AXES} axes. Save a reshape of it.")
    if tensor.is_quantized:
        return _QUANTIZED
    if tensor.is_meta:
        return _META
    return _view(tensor)


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _view(tensor: Tensor) -> View:
    size = tensor.itemsize
    is_on_host = _is_on_host(tensor)
    view = View(
        TENSOR if type(tensor) is Tensor else PARAMETER,
        tensor,
        _NAME_OF_DTYPE[tensor.dtype],
        size,
        tuple(tensor.shape),
        tuple([stride * size for stride in tensor.stride()]),
        # On MPS a pointer is a buffer's handle, so only offsets in one buffer can be compared.
        tensor.data_ptr() if is_on_host else _ORIGIN + int(tensor.storage_offset()) * size,
        {"requires_grad": True} if tensor.requires_grad else {},
        vars(tensor),
    )
    if not is_on_host:
        view.body["device"] = str(tensor.device)
        view.space = f"{tensor.device} {tensor.untyped_storage().data_ptr()}"
        view.download = _downloader(tensor)
    if tensor.is_conj() or tensor.is_neg():
        view.body["conj"] = tensor.is_conj()
        view.body["neg"] = tensor.is_neg()
        view.resolved = lambda: _view(tensor.detach().resolve_conj().resolve_neg())
    return view


def _downloader(tensor: Tensor) -> Callable[[int, int], np.ndarray]:
    """Return a function that copies a range of a tensor's buffer to the host, from any thread."""
    stream = _stream_of(tensor.device)

    def download(start: int, stop: int) -> np.ndarray:
        if stream is not None:  # each thread has a current stream of its own
            stream.synchronize()
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return whole.set_(tensor.untyped_storage())[start - _ORIGIN : stop - _ORIGIN].cpu().numpy()

    return download


def _stream_of(device: torch.device) -> torch.Stream | None:
    return torch.accelerator.current_stream(device) if device.type in ("cuda", "xpu") else None


def _finish(tensor: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _add_tensor_kind(
    name: str, split: Callable[[Tensor], dict[str, object]], build: Callable[..., Tensor]
) -> object:
    def to_items(tensor: Tensor) -> list[object]:
        role = {"parameter": type(tensor) is not Tensor, "requires_grad": tensor.requires_grad}
        return [split(tensor.detach()) | role]

    def from_items(items: list[Any]) -> Tensor:
        parts = dict(items[0])
        role = parts.pop("parameter"), parts.pop("requires_grad")
        return _finish(build(**parts), *role)

    return add(Branch(name=name, split=to_items, build=from_items))


def _split_sparse(tensor: Tensor) -> dict[str, object]:
    if tensor.layout in _BY_ROWS:
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in _BY_COLUMNS:
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = [*sparse_parts(tensor)]
    fields: dict[str, Any] = {
        "layout": tensor.layout,
        "shape": list(tensor.shape),
        "coalesced": tensor.is_sparse and tensor.is_coalesced(),
        "parts": parts,
    }
    try:
        _build_sparse(**fields)  # what saves, loads
    except RuntimeError as error:
        raise Unsavable(f"its indices are invalid ({error}). Build it from valid ones.") from error
    return fields


def _build_sparse(
    layout: torch.layout, shape: list[int], coalesced: bool, parts: list[Tensor]
) -> Tensor:
    if layout is torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=coalesced, check_invariants=True
        )
    compressed, plain, values = parts
    build = partial(torch.sparse_compressed_tensor, values=values, size=shape, layout=layout)
    try:
        return build(compressed, plain, check_invariants=True)
    except RuntimeError:  # torch checks that each row is sorted, but its own products are not
        places = torch.arange(plain.shape[-1], device=plain.device).expand_as(plain)
        rows = torch.searchsorted(compressed, places.contiguous(), right=True)
        build(compressed, plain.gather(-1, ((rows << 32) + plain).argsort()), check_invariants=True)
    return build(compressed, plain, check_invariants=False)


def _split_quantized(tensor: Tensor) -> dict[str, object]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Unsavable(f"torch cannot rebuild a {tensor.dtype} tensor. Save dequantize() of it.")
    if tensor.qscheme() == torch.per_tensor_affine:
        return {
            "values": tensor.int_repr(),
            "scale": tensor.q_scale(),
            "zero": tensor.q_zero_point(),
        }
    return {
        "values": tensor.int_repr(),
        "scale": tensor.q_per_channel_scales(),
        "zero": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _build_generator(device: torch.device, state: bytes) -> torch.Generator:
    words = torch.frombuffer(bytearray(state + b""), dtype=torch.uint8)
    return torch.Generator(device).set_state(words)


_SPARSE = _add_tensor_kind("torch.sparse", _split_sparse, _build_sparse)
_QUANTIZED = _add_tensor_kind("torch.quantized", _split_quantized, quantized)
_META = _add_tensor_kind(
    "torch.meta",
    lambda tensor: {"size": list(tensor.shape), "stride": tensor.stride(), "dtype": tensor.dtype},
    lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="meta"),
)
BY_CLASS[Tensor] = BY_CLASS[torch.nn.Parameter] = _tensor
for _cls in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
    add_singletons(f"torch.{_cls.__name__}", _cls, _instances(_cls))
add_text("torch.device", torch.device, str, torch.device)
add_text("torch.version", torch.torch_version.TorchVersion, str, torch.torch_version.TorchVersion)
add(Branch(name="torch.Size", split=iter, build=torch.Size), torch.Size)
add_record(
    "torch.Generator",
    torch.Generator,
    lambda generator: (generator.device, generator.get_state().numpy().tobytes()),
    _build_generator,
)


class Storage:
    """The bytes of one entry, which every tensor made from it shares.

    Args:
        size: How many bytes to allocate.
        mapped: Bytes to use in place instead.
    """

    def __init__(self, size: int, mapped: memoryview | None) -> None:
        if mapped is None:
            storage = torch.UntypedStorage(size)
        else:
            storage = torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
        self.memory = memory_at(storage.data_ptr(), size)
        self._on_device = {"cpu": storage}

    def array(self) -> np.ndarray:
        return self._bytes().numpy()

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._on_device["cpu"])

    def tensor(self, tag: str, body: Body, layout: Geometry, device: str) -> Tensor:
        if device not in self._on_device:
            try:
                self._on_device[device] = self._bytes().to(device).untyped_storage()
            except (RuntimeError, AssertionError, ImportError) as error:
                raise ValueError(
                    f"it cannot be put on {device} ({error}). Pass device='cpu'."
                ) from error
        dtype = DTYPES[str(layout.spec)]
        size = dtype.itemsize
        strides = [stride // size for stride in layout.strides]
        tensor = torch.empty(0, dtype=dtype, device=device)
        tensor.set_(self._on_device[device], layout.offset // size, layout.shape, strides)
        if body.get("conj"):
            tensor = tensor.conj()
        if body.get("neg"):
            tensor = negative_view(tensor)
        return _finish(tensor, tag == PARAMETER, bool(body.get("requires_grad")))
