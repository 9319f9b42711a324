"""Weights in a file beside the model: checked on loading, and read only when needed."""

import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from netwright._io.files import EmptyFileError, read_head
from netwright._onnx.walk import tensor_slots
from netwright.errors import GraphError, MissingFileError

_CHUNK = 1 << 22


class DataFile:
    """An open data file. Nets keep their weights even if a later save replaces it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())
        self.size = self._status.st_size

    def is_usable(self) -> bool:
        """Say whether another reader would find the same bytes under the file's path."""
        if not self.path.exists():
            return False
        now = self.path.stat()
        return os.path.samestat(now, self._status) and now.st_mtime_ns == self._status.st_mtime_ns

    def view(self, offset: int, size: int) -> memoryview:
        """Map a range. Its memory is given back when the view is dropped."""
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            raise GraphError(f"{self.path} changed after its net was loaded. Load the net again.")
        if not size:
            return memoryview(b"")
        slack = offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            self._file.fileno(), size + slack, access=mmap.ACCESS_READ, offset=offset - slack
        )
        return memoryview(mapped)[slack:]


class StoredTensor(ir.ExternalTensor):
    """An external tensor that reads through its `DataFile`, and keeps nothing in memory."""

    def __init__(self, tensor: ir.ExternalTensor, folder: Path, file: DataFile) -> None:
        super().__init__(
            tensor.location,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
            base_dir=folder,
        )
        self.file = file

    def numpy(self) -> np.ndarray:
        data = self.file.view(self.offset or 0, self.nbytes)
        if self.dtype.bitwidth >= 8:
            return np.frombuffer(data, self.dtype.numpy()).reshape(self.shape.numpy())
        packed = onnx.TensorProto(
            dims=self.shape.numpy(), data_type=self.dtype.value, raw_data=bytes(data)
        )
        return onnx.numpy_helper.to_array(packed)

    def __array__(self, dtype: DTypeLike | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def tobytes(self) -> bytes:
        return bytes(self.file.view(self.offset or 0, self.nbytes))


def chunks(tensor: ir.TensorProtocol) -> Iterator[bytes | memoryview]:
    """Yield a tensor's raw bytes, without ever holding the whole of an external one."""
    if isinstance(tensor, StoredTensor):
        for start in range(0, tensor.nbytes, _CHUNK):
            yield tensor.file.view((tensor.offset or 0) + start, min(_CHUNK, tensor.nbytes - start))
    elif tensor.nbytes > _CHUNK and tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > 8:
        yield np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data  # no copy
    else:
        yield tensor.tobytes()


def attach(model: ir.Model, path: Path | None) -> None:
    """Open the data files of the model at `path`, or of one that knows its own folder."""
    files: dict[tuple[Path, str], DataFile] = {}
    for tensor, put in tensor_slots(model):
        if not isinstance(tensor, ir.ExternalTensor) or isinstance(tensor, StoredTensor):
            continue
        if path is None and not tensor.base_dir:
            raise GraphError(
                f"weight {tensor.name!r} is in the file {tensor.location!r}, but the model does "
                "not say in which folder. Open it with Net.load(path)."
            )
        folder = (Path(tensor.base_dir) if path is None else path.parent).absolute()
        key = folder, os.fspath(tensor.location)
        if key not in files:
            files[key] = _open(tensor, folder, path)
        start = tensor.offset or 0
        size = files[key].size
        if start + tensor.nbytes > size or tensor.length not in (None, tensor.nbytes):
            raise GraphError(
                f"weight {tensor.name!r} needs {tensor.nbytes:,} bytes from byte {start:,} of "
                f"{tensor.location!r}, but its record says {tensor.length} and that file has "
                f"{size:,}. It may be truncated; copy both files again."
            )
        put(StoredTensor(tensor, folder, files[key]))


def _open(tensor: ir.ExternalTensor, folder: Path, model_path: Path | None) -> DataFile:
    location = Path(tensor.location)
    # In a Hugging Face cache the model and its data are both links into one other folder.
    homes = [folder.resolve(), *([model_path.resolve().parent] if model_path else [])]
    is_plain = not (location.is_absolute() or "\0" in str(location))
    if not is_plain or not any(map((folder / location).resolve().is_relative_to, homes)):
        raise GraphError(
            f"weight {tensor.name!r} is in {str(location)!r}, outside the model's folder, where "
            "nothing is ever read. Move the data beside the model and save the model again."
        )
    try:
        read_head(folder / location)
    except EmptyFileError:
        pass  # right for empty tensors, and reported with sizes for any other
    except MissingFileError:
        raise MissingFileError(
            f"{folder / location} does not exist, but it is the external data that holds weight "
            f"{tensor.name!r}. Copy it beside the model."
        ) from None
    return DataFile(folder / location)
