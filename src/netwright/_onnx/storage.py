"""ONNX files: loading with clear errors, and saving atomically and deterministically.

A data file is named after its content. So it never overwrites the data of the old model, and the
one rename of the model file switches from the old pair of files to the new. The old data file is
then deleted, if netwright wrote it and no other model in the folder names it.
"""

import contextlib
import mmap
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
import xxhash
from google.protobuf.message import DecodeError

from netwright._io.files import StrPath, check_writable, read_head, replacing, temporary_name
from netwright._io.kinds import DESCRIPTIONS, kind_of
from netwright._io.outputs import check_outputs
from netwright._onnx.proto import external, serde
from netwright._onnx.proto.external import StoredTensor
from netwright._onnx.walk import tensor_slots
from netwright._wording import size_text
from netwright.errors import GraphError

FILE_LIMIT = 2**31 - 1  # protobuf's
_INLINE_LIMIT = FILE_LIMIT - 2**26  # leaves room for the graph itself
_LIGHT_LIMIT = 2**27  # serialising takes three copies of the weights
_SMALLEST_EXTERNAL = 1024  # shape inference reads small tensors, and only from the model file
_ALIGNMENT = 4096
_VARINTS = ("int32_data", "int64_data", "uint64_data")
_FILES = "netwright.files"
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
    add_files(model, [path, *data_files(model)])
    return model


def files_of(model: ir.Model) -> Sequence[Path]:
    """Return the files that a model, or those that it was made from, were read from."""
    files: Sequence[Path] = model.meta.get(_FILES, ())
    return files


def add_files(model: ir.Model, files: Iterable[Path]) -> None:
    model.meta[_FILES] = (*files_of(model), *(file.absolute() for file in files))


def data_files(model: ir.Model) -> set[Path]:
    return {t.file.path for t, _ in tensor_slots(model) if isinstance(t, StoredTensor)}


def weight_bytes(model: ir.Model) -> int:
    return sum(stored_size(tensor) for tensor, _ in tensor_slots(model))


def stored_size(tensor: ir.TensorProtocol) -> int:
    """Return the bytes that a tensor's values take as they are coded now."""
    if isinstance(tensor, serde.SparseTensor):
        return len(tensor.raw.raw_data)
    if is_varint(tensor):
        return onnx.TensorProto(**{name: getattr(tensor.raw, name) for name in _VARINTS}).ByteSize()
    return tensor.nbytes


def is_varint(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.serde.TensorProtoTensor) and any(
        getattr(tensor.raw, name) for name in _VARINTS
    )


def fits_one_file(model: ir.Model) -> bool:
    return weight_bytes(model) <= _INLINE_LIMIT


def is_light(model: ir.Model) -> bool:
    """Say whether a scratch copy may hold its weights itself. Else they are better mapped."""
    return weight_bytes(model) <= min(_LIGHT_LIMIT, _INLINE_LIMIT)


def inlined(model: ir.Model) -> onnx.ModelProto:
    """Return a proto that holds all its weights itself."""
    if not fits_one_file(model):
        raise GraphError(
            f"the weights take {size_text(weight_bytes(model))}, and one ModelProto holds 2 GiB. "
            "Use net.save, which writes external data, or net.ir."
        )
    return serde.to_proto(model, in_memory)


def inlined_size(model: ir.Model) -> int:
    """Return the bytes that `inlined` takes: for a model that is not light, a few more."""
    if is_light(model):
        return inlined(model).ByteSize()
    outside = _outside(model)
    proto = serde.to_proto(model, lambda t: _record(t, "", 0) if id(t) in outside else in_memory(t))
    return proto.ByteSize() + sum(map(stored_size, outside.values()))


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


def write_bytes(data: bytes | memoryview, path: StrPath, like: Iterable[Path]) -> None:
    """Write a serialised model, and delete the data that only the model it replaces read."""
    target = Path(os.path.realpath(path))
    old_data = _own_data(target)
    with replacing(path, like) as temporary:
        temporary.write_bytes(data)
    for name in _unreferenced(target.parent, [file.name for file in old_data]):
        with contextlib.suppress(OSError):  # Windows keeps a file that a net has open
            target.with_name(name).unlink()


def write(model: ir.Model, path: StrPath, *, is_scratch: bool = False) -> None:
    """Write a model, also in place of its own file. The data file goes beside a link's target."""
    check_writable(path)
    stored = data_files(model)
    check_outputs([path], stored)
    target = Path(os.path.realpath(path))
    home = Path(path).parent.resolve()
    like = [*files_of(model), *_own_data(target)]
    # Readers look for the data beside the name that they are given, and a link is a second name.
    fits = is_light(model) if is_scratch else fits_one_file(model)
    is_whole = fits and (not stored or home != target.parent)
    records = {} if is_whole else _write_data(_outside(model), target, like)
    proto = serde.to_proto(model, lambda tensor: records.get(id(tensor)) or in_memory(tensor))
    for name in {str(record.location) for record in records.values()}:
        if not os.path.lexists(home / name):
            (home / name).symlink_to(os.path.relpath(target.with_name(name), home))
    write_bytes(proto.SerializeToString(deterministic=True), path, like)


def _own_data(path: Path) -> set[Path]:
    """Return the data files that `write` made for the model that is at a path now."""
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{16}\.data")
    names = [name for name in os.listdir(path.parent) if ours.fullmatch(name)]
    with contextlib.suppress(OSError, ValueError):  # there is no model, or it is empty
        return {path.with_name(name) for name in _named_in(path, names)}
    return set()


def _named_in(model: Path, names: list[str]) -> list[str]:
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [name for name in names if content.find(os.fsencode(name)) >= 0]


def _unreferenced(folder: Path, names: list[str]) -> list[str]:
    """Return the data files that no model in the folder names, such as a copy of the old one."""
    for file in folder.iterdir():
        if not names:
            break
        try:
            if file.is_file() and (file.suffix.lower() in _TEXT_SUFFIXES or starts_as_onnx(file)):
                names = sorted(set(names).difference(_named_in(file, names)))
        except (FileNotFoundError, ValueError):  # gone meanwhile, or empty
            continue
        except OSError:  # it may be a model that needs them
            return []
    return names


def starts_as_onnx(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(1) == b"\x08"


def _outside(model: ir.Model) -> dict[int, ir.TensorProtocol]:
    """Return the tensors that belong in a data file, by their ids."""
    return {
        id(tensor): tensor
        for tensor, _ in tensor_slots(model)
        if tensor.dtype != ir.DataType.STRING and not isinstance(tensor, serde.SparseTensor)
        if tensor.nbytes >= _SMALLEST_EXTERNAL
    }


def _write_data(
    tensors: dict[int, ir.TensorProtocol], path: Path, like: Iterable[Path]
) -> dict[int, ir.ExternalTensor]:
    """Write the data file, and return the record that stands for each tensor, by its id."""
    if not tensors:
        return {}
    digest = xxhash.xxh3_64()
    offsets = {}
    unnamed = path.with_name(temporary_name(path.name))
    with replacing(unnamed, like=[path, *like]) as temporary, temporary.open("wb") as file:
        for key, tensor in tensors.items():
            file.write(bytes(-file.tell() % (_ALIGNMENT if tensor.nbytes >= 2**16 else 64)))
            offsets[key] = file.tell()
            digest.update(b"%d" % file.tell())
            for chunk in external.chunks(tensor):
                digest.update(chunk)
                file.write(chunk)
    name = f"{path.name}.{digest.hexdigest()}.data"
    unnamed.replace(path.with_name(name))
    return {key: _record(tensor, name, offsets[key]) for key, tensor in tensors.items()}


def _record(tensor: ir.TensorProtocol, file: str, offset: int) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        file,
        offset,
        tensor.nbytes,
        tensor.dtype,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )
