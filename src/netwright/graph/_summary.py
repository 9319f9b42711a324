"""What a net holds and wastes, and whether it is valid."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import TypedDict

import onnx
import onnx_ir as ir

from netwright._onnx import inference, storage, type_names, types
from netwright._onnx.feeds import real_inputs, type_text
from netwright._onnx.index import Index
from netwright._onnx.passes import prune
from netwright._onnx.runtime import Session
from netwright._onnx.tensors import constants, dtype_name, duplicates
from netwright._onnx.walk import all_graphs, all_nodes, copy_model, name_of, values_of
from netwright._wording import matches
from netwright.errors import GraphError
from netwright.graph._dialect import dialect_of

_LARGEST = 10


class _Weight(TypedDict):
    name: str | None
    dtype: str
    shape: list[int]
    bytes: int


class _Waste(TypedDict):
    bytes: int
    names: list[str | None]


class Summary(TypedDict):
    """What `netwright inspect --json` prints."""

    kind: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    opsets: dict[str, int]
    metadata: dict[str, str]
    operators: dict[str, int]
    parameters: int
    bytes: int
    dtypes: dict[str, dict[str, int]]
    largest: list[_Weight]
    waste: dict[str, _Waste]


def operator_counts(model: ir.Model) -> dict[str, int]:
    own = dialect_of(model).domain
    counts = Counter(
        node.op_type if node.domain == own else f"{node.domain}.{node.op_type}"
        for node in all_nodes(model)
    )
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def summary(model: ir.Model) -> Summary:
    tensors = constants(all_graphs(model))
    sizes = {value: storage.stored_size(tensor) for value, tensor in tensors.items()}
    dtypes: dict[str, Counter[str]] = defaultdict(Counter)
    for value, tensor in tensors.items():
        dtypes[dtype_name(tensor)].update(tensors=1, parameters=tensor.size, bytes=sizes[value])
    pruned = copy_model(model)
    prune(pruned)
    alive = set(map(name_of, constants(all_graphs(pruned))))
    living = {value: tensor for value, tensor in tensors.items() if value.name in alive}
    waste = {
        "dead": {value: sizes[value] for value in tensors if value not in living},
        "duplicate": {value: sizes[value] for value in duplicates(living)},
        "varint": {
            value: sizes[value] - tensor.nbytes
            for value, tensor in living.items()
            if storage.is_varint(tensor) and sizes[value] > tensor.nbytes
        },
    }
    return {
        "kind": dialect_of(model).name.lower(),
        "inputs": {name_of(value): type_text(value) for value in real_inputs(model)},
        "outputs": {name_of(value): type_text(value) for value in model.graph.outputs},
        "opsets": {domain or "ai.onnx": v for domain, v in model.opset_imports.items()},
        "metadata": dict(model.metadata_props),
        "operators": operator_counts(model),
        "parameters": sum(tensor.size for tensor in tensors.values()),
        "bytes": sum(sizes.values()),
        "dtypes": {name: dict(counts) for name, counts in dtypes.items()},
        "largest": [
            {
                "name": value.name,
                "dtype": dtype_name(tensors[value]),
                "shape": list(tensors[value].shape.numpy()),
                "bytes": sizes[value],
            }
            for value in sorted(sizes, key=lambda value: -sizes[value])[:_LARGEST]
        ],
        "waste": {
            kind: {"bytes": sum(found.values()), "names": [value.name for value in found]}
            for kind, found in waste.items()
        },
    }


def find_tensors(model: ir.Model, text: str) -> list[dict[str, str]]:
    """Return the name, type and origin of each tensor with a text in its name, in order."""
    known = types.Types(Index(model))
    return [
        {"name": name_of(value), "type": type_names.text(known.of(value)), "from": _origin(value)}
        for value in values_of(model.graph)
        if value.name and matches(text, value.name)
    ]


def _origin(value: ir.Value) -> str:
    if (node := value.producer()) is not None:
        return f"{node.op_type} node {node.name!r}"
    return "weight" if value.is_initializer() else "input"


def verify(model: ir.Model) -> None:
    """Pass a model through ONNX's checker, and load it in ONNX Runtime."""
    try:
        if storage.fits_one_file(model):
            onnx.checker.check_model(storage.inlined(model), full_check=True)
        else:
            with tempfile.TemporaryDirectory(prefix="netwright-") as folder:
                path = Path(folder, "model.onnx")
                storage.write(model, path)
                onnx.checker.check_model(path, full_check=True)
    except inference.InferenceErrors as error:
        raise GraphError(
            f"it is not valid ONNX: {inference.reason(error)}. Export the model again."
        ) from None
    if model.graph.outputs:
        Session(model)
