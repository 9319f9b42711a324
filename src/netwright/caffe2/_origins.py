"""What a loaded net remembers of its files, in `meta`, so that it is written back as it came."""

from dataclasses import dataclass, field

import onnx_ir as ir

from netwright.caffe2._schema import Proto

DOMAIN = "caffe2"
# Operators whose outputs after the first are by-products, and whether Caffe2 insists on one.
SIDE_OUTPUTS = {"Concat": True, "Reshape": True, "Int8Reshape": True, "DepthConcat": True}
SIDE_OUTPUTS |= dict.fromkeys(["LRN", "Dropout", "Int8Concat", "InstanceNorm", "SpatialBN"], False)

_HEADER = "netwright.caffe2"
_STEP = "netwright.caffe2.step"
_BLOB = "netwright.caffe2.blob"


@dataclass(frozen=True)
class Step:
    """The operator behind a node, or the fill behind a weight."""

    is_init: bool
    op: Proto | None = None
    place: float = float("inf")  # among the operators of both nets
    name: str | None = None  # the node's, as loaded


@dataclass(frozen=True)
class Blob:
    """The blob that a value is one write to."""

    blob: str
    name: str  # the value's, as loaded
    is_state: bool = False  # the predict net overwrites what it was given, for its next run


@dataclass(frozen=True)
class Header:
    """The two NetDefs without their operators, and what loading made of them."""

    init: Proto | None
    predict: Proto | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    blobs: frozenset[str]
    placeholders: dict[str, Step]
    was_complete: bool  # it came from one file that says nothing of the init net's fields
    # For a lone half, the digests of the files that are known to be its other half.
    partners: set[bytes] = field(default_factory=set)


def header_of(model: ir.Model) -> Header:
    header: Header = model.meta[_HEADER]
    return header


def step_of(item: ir.Node | ir.Value) -> Step | None:
    step: Step | None = item.meta.get(_STEP)
    return step


def blob_of(value: ir.Value) -> Blob | None:
    blob: Blob | None = value.meta.get(_BLOB)
    return blob


def is_state(value: ir.Value) -> bool:
    blob = blob_of(value)
    return blob is not None and blob.is_state


def remember(item: ir.Model | ir.Node | ir.Value, origin: Header | Step | Blob) -> None:
    item.meta[{Header: _HEADER, Step: _STEP, Blob: _BLOB}[type(origin)]] = origin
