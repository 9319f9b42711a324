"""Turn whatever is exported into an ONNX model, and its samples into checked batches."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netwright._extras import needs_extra
from netwright._onnx import feeds, serde, storage
from netwright._onnx.external import StoredTensor
from netwright._onnx.walk import constant_of, name_of, opset_of, tensor_slots
from netwright._wording import suggestion
from netwright.errors import ArgumentError, ExportError
from netwright.graph import Net
from netwright.graph._internal import dialect_of

Shapes = Mapping[str, Sequence[int]]


@dataclass
class Source:
    model: ir.Model  # never changed
    batches: list[dict[str, Any]]
    size: int
    file: Path | None = None  # an ONNX file that holds `model`
    caffe2: Net | None = None  # what `model` was converted from
    notes: list[str] = field(default_factory=list)


def open_source(
    source: Any, samples: Iterable[Any] | None, shapes: Shapes, opset: int | None, **for_torch: Any
) -> Source:
    if isinstance(samples, Mapping | str | np.ndarray) or hasattr(samples, "detach"):
        raise ArgumentError(
            f"samples is a {type(samples).__name__}, but it is an iterable of batches. "
            "Pass samples=[batch]."
        )
    given = [] if samples is None else list(samples)
    if samples is not None and not given:
        raise ArgumentError("samples is empty. Give at least one batch, or leave it out.")
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        with needs_extra("exporting a PyTorch module"):
            from netwright.exporter._capture._torch import capture
        net, batches = capture(source, given, opset=opset, **for_torch)
        return Source(net.ir, batches, _size(net.ir))
    if named := [name for name, value in for_torch.items() if value is not None]:
        raise ArgumentError(f"{named[0]} is for PyTorch modules. Leave it out, or use Net.rename.")
    net, file = _open(source)
    batches = [_by_name(net, batch, number) for number, batch in enumerate(given)]
    for name in shapes.keys() - set(net.inputs):
        raise ArgumentError(
            f"a shape is given for {name!r}, which is no input. {suggestion(name, net.inputs)}"
        )
    if dialect_of(net.ir).is_onnx:
        found = Source(net.ir, batches, _size(net.ir, file), file)
        if opset is not None and opset != net.opset:
            found.model, found.file = _converted(net, opset), None
            found.notes.append(f"converted from opset {net.opset} to {opset}, as asked")
    else:
        from netwright.exporter._for_caffe2 import caffe2_source

        found = caffe2_source(net, batches, shapes, opset)
    found.batches = [feeds.checked(found.model, b, f"samples[{n}]") for n, b in enumerate(batches)]
    return found


def _open(source: Any) -> tuple[Net, Path | None]:
    if isinstance(source, Net):
        return source, None
    if isinstance(source, onnx.ModelProto):
        return Net(source), None
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"a {type(source).__name__} cannot be exported. "
            "Give a torch.nn.Module, a Net or a path."
        )
    path = Path(source)
    is_folder = path.is_dir() and any(path.glob("predict_net.pb*"))
    if is_folder or path.suffix in (".pb", ".pbtxt"):
        from netwright import caffe2

        return caffe2.load(path), None
    return Net.load(path), path


def _by_name(net: Net, batch: Any, number: int) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, tuple | list) else (batch,)
        if len(items) != len(net.inputs):
            raise ArgumentError(
                f"samples[{number}] has {len(items)} items, but the net takes {net.inputs}. "
                "Give one for each input, without labels."
            )
        batch = dict(zip(net.inputs, items, strict=True))
    return {n: a.numpy(force=True) if hasattr(a, "detach") else a for n, a in batch.items()}


def _size(model: ir.Model, file: Path | None = None) -> int:
    """Return the bytes of a model's files, or those that saving it would take."""
    tensors = [tensor for tensor, _ in tensor_slots(model)]
    if file is not None:
        data = {t.file.path: t.file.size for t in tensors if isinstance(t, StoredTensor)}
        return file.stat().st_size + sum(data.values())
    if storage.fits_one_file(model):
        return storage.inlined(model).ByteSize()
    return storage.weight_bytes(model)


def _converted(net: Net, opset: int) -> ir.Model:
    try:
        proto = onnx.version_converter.convert_version(net.to_proto(), opset)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        reason = str(error).rpartition("failed: ")[2]
        raise ExportError(
            f"ONNX cannot convert the net from opset {opset_of(net.ir)} to {opset}: {reason}. "
            "Leave out opset."
        ) from None
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = max(proto.ir_version, needed)
    return serde.from_proto(proto)


def generated_batches(model: ir.Model, shapes: Shapes) -> list[dict[str, Any]]:
    """Make up inputs. Integers that look up a table's rows are spread over those rows."""
    rng = np.random.default_rng(0)
    batches = [feeds.generated(model, rng, shapes) for _ in range(4)]
    for value in feeds.real_inputs(model):
        tables = [
            constant_of(node.inputs[0])
            for node, position in value.uses()
            if node.op_type == "Gather" and position == 1 and not node.attributes.get_int("axis", 0)
        ]
        if rows := [table.shape.numpy()[0] for table in tables if table is not None]:
            for batch in filter(None, batches):
                ones = batch[name_of(value)]
                batch[name_of(value)] = rng.integers(min(rows), size=ones.shape, dtype=ones.dtype)
    return [batch for batch in batches if batch is not None]
