"""ONNX files: loading with clear errors, and saving atomically and deterministically.

A data file is named after its content. So it never overwrites the data of the old model, and the
one rename of the model file switches from the old pair of files to the new. The old data file is
then deleted, unless another model in the folder names it.
"""

import contextlib
import mmap
import os
import re
from pathlib import Path

import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import DecodeError

from netwright._io.files import StrPath, check_writable, read_head, replacing, temporary_name
from netwright._io.kinds import DESCRIPTIONS, kind_of
from netwright._onnx.proto import external, serde
from netwright._onnx.proto.external import StoredTensor
from netwright._onnx.walk import tensor_slots
from netwright._wording import size_text
from netwright.errors import GraphError

FILE_LIMIT = 2**31 - 1  # protobuf's
_INLINE_LIMIT = FILE_LIMIT - 2**26  # leaves room for the graph itself
_SMALLEST_EXTERNAL = 1024  # shape inference reads small tensors, and only from the model file
_ALIGNMENT = 4096
_TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".textproto", ".txtpb", ".pbtxt", ".onnxjson")


def read(path: StrPath) -> ir.Model:
    path = Path(path)
    if (kind := kind_of(path)) == "caffe2":
        raise GraphError("it is not an ONNX model, but a Caffe2 net. Open it with nw.caffe2.load.")
    read_head(path)  # refuses a folder
    if kind not in ("onnx", "unknown"):
        raise GraphError(f"it is not an ONNX model, but {DESCRIPTIONS[kind]}. Check the path.")
    if path.stat().st_size > FILE_LIMIT:
        raise GraphError("it is over 2 GiB, which no ONNX file can be. Save it with external data.")
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise GraphError(
            "it is not an ONNX model, or it is truncated. Check the path, or copy it again."
        ) from None
    model = serde.from_proto(proto)
    external.attach(model, path)
    return model


def weight_bytes(model: ir.Model) -> int:
    return sum(stored_size(tensor) for tensor, _ in tensor_slots(model))


def stored_size(tensor: ir.TensorProtocol) -> int:
    """Return the bytes that a tensor's values take as they are coded now."""
    if isinstance(tensor, serde.SparseTensor):
        return len(tensor.raw.raw_data)
    if isinstance(tensor, ir.serde.TensorProtoTensor) and is_varint(tensor):
        raw = tensor.raw
        values = {
            field: getattr(raw, field) for field in ("int32_data", "int64_data", "uint64_data")
        }
        return onnx.TensorProto(**values).ByteSize()
    return tensor.nbytes


def is_varint(tensor: ir.TensorProtocol) -> bool:
    raw = tensor.raw if isinstance(tensor, ir.serde.TensorProtoTensor) else None
    return raw is not None and bool(raw.int32_data or raw.int64_data or raw.uint64_data)


def fits_one_file(model: ir.Model) -> bool:
    return weight_bytes(model) <= _INLINE_LIMIT


def inlined(model: ir.Model) -> onnx.ModelProto:
    """Return a proto that holds all its weights itself."""
    if not fits_one_file(model):
        raise GraphError(
            f"the weights take {size_text(weight_bytes(model))}, and one ModelProto holds 2 GiB. "
            "Use net.save, which writes external data, or net.ir."
        )
    return serde.to_proto(model, in_memory)


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, StoredTensor):
        return tensor
    return ir.Tensor(
        tensor.numpy(),
        tensor.dtype,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=tensor.metadata_props,
    )


def write(model: ir.Model, path: StrPath) -> None:
    check_writable(path)
    path = Path(path)
    tensors = list({id(tensor): tensor for tensor, _ in tensor_slots(model)}.values())
    data_name = None
    if any(isinstance(t, StoredTensor) for t in tensors) or not fits_one_file(model):
        records = _write_data([t for t in tensors if _goes_outside(t)], path)
        data_name = next((str(record.location) for record in records.values()), None)
        proto = serde.to_proto(model, lambda t: records.get(id(t)) or in_memory(t))
    else:
        proto = serde.to_proto(model)
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString(deterministic=True))
    drop_stale_data(path, keep=data_name)


def drop_stale_data(path: Path, keep: str | None = None) -> None:
    """Delete the data files of earlier models at a path, unless a model beside it names one."""
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{16}\.data")
    stale = [name for name in os.listdir(path.parent) if name != keep and ours.fullmatch(name)]
    for name in _unreferenced(path.parent, stale):
        with contextlib.suppress(OSError):  # Windows keeps a file that a net has open
            path.with_name(name).unlink()


def _unreferenced(folder: Path, names: list[str]) -> list[str]:
    """Return the data files that no model in the folder names, such as a copy of the old one."""
    for file in folder.iterdir() if names else ():
        try:
            if file.is_file() and (file.suffix in _TEXT_SUFFIXES or _starts_as_onnx(file)):
                with (
                    file.open("rb") as stream,
                    mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
                ):
                    names = [name for name in names if content.find(os.fsencode(name)) < 0]
        except (FileNotFoundError, ValueError):  # gone meanwhile, or empty
            continue
        except OSError:  # it may be a model that needs them
            return []
    return names


def _starts_as_onnx(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(1) == b"\x08"


def _goes_outside(tensor: ir.TensorProtocol) -> bool:
    is_plain = tensor.dtype != ir.DataType.STRING and not isinstance(tensor, serde.SparseTensor)
    return is_plain and tensor.nbytes >= _SMALLEST_EXTERNAL


def _write_data(tensors: list[ir.TensorProtocol], path: Path) -> dict[int, ir.ExternalTensor]:
    """Write the data file, and return the record that stands for each tensor, by its id."""
    if not tensors:
        return {}
    digest, offsets = xxhash.xxh3_64(), []
    unnamed = path.with_name(temporary_name(path.name))
    with replacing(unnamed) as temporary, temporary.open("wb") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes >= 2**16 else 64)))
            offsets.append(file.tell())
            digest.update(b"%d" % file.tell())
            for chunk in external.chunks(tensor):
                digest.update(chunk)
                file.write(chunk)
    name = f"{path.name}.{digest.hexdigest()}.data"
    unnamed.replace(path.with_name(name))
    return {
        id(tensor): ir.ExternalTensor(
            name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=tensor.name or "",
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )
        for tensor, offset in zip(tensors, offsets, strict=True)
    }
