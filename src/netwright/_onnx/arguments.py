"""Turn the Python arguments of `op.Name(...)` into the inputs and attributes of its schema."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from netwright.errors import GraphError

_Type = ir.AttributeType
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def signature(schema: OpSchema) -> str:
    inputs = [formal.name for formal in schema.inputs]
    return f"inputs {inputs} and attributes {sorted(schema.attributes)} in this net's opset"


def data_type(dtype: object) -> ir.DataType:
    """Read a dtype as NumPy spells it, or as ONNX numbers it."""
    try:
        return (
            ir.DataType(dtype)
            if isinstance(dtype, int)
            else ir.DataType.from_numpy(np.dtype(dtype))  # type: ignore[call-overload]
        )
    except (TypeError, ValueError):
        raise GraphError(
            f"{dtype!r} is not a dtype of ONNX. Give a NumPy name, such as 'float32' or 'uint8'."
        ) from None


def tensor(array: np.ndarray) -> ir.TensorProtocol:
    if array.dtype.kind in "OSU":
        items = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return ir.StringTensor(items, shape=ir.Shape(array.shape))
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    return ir.Tensor(native, data_type(native.dtype))


def split(
    schema: OpSchema, inputs: Sequence[object], keywords: Mapping[str, object]
) -> tuple[tuple[object, ...], list[ir.Attr]]:
    by_position = dict(enumerate(inputs))
    attributes = []
    for name, item in keywords.items():
        if name in schema.attributes:
            if item is not None:
                attributes.append(_attribute(schema, name, item))
            continue
        names = [formal.name for formal in schema.inputs]
        if name not in names[len(inputs) :]:
            raise GraphError(
                f"{schema.name} has no argument {name!r}. It takes {signature(schema)}."
            )
        by_position[names.index(name)] = item
    count = max(
        (position + 1 for position, item in by_position.items() if item is not None), default=0
    )
    if count > schema.max_input:
        raise GraphError(f"{schema.name} got {count} inputs. It takes {signature(schema)}.")
    return tuple(map(by_position.get, range(count))), attributes


def _attribute(schema: OpSchema, name: str, item: object) -> ir.Attr:
    if isinstance(item, ir.Attr):
        return item
    kind = _Type(schema.attributes[name].type.value)  # type: ignore[attr-defined]
    if name in _DTYPE_ATTRIBUTES and kind is _Type.INT:
        return ir.AttrInt64(name, data_type(item).value)
    if kind is _Type.TENSOR:
        return ir.AttrTensor(name, tensor(np.array(item)))
    kinds = {"INT": "biu", "FLOAT": "biuf", "STRING": "U"}.get(kind.name.removesuffix("S"), "")
    array = np.asarray(item)
    is_list = kind.name.endswith("S")
    if kinds and (array.dtype.kind in kinds or not array.size) and array.ndim == is_list:
        dtype = {"biu": int, "biuf": float, "U": str}[kinds]
        return ir.Attr(name, kind, array.astype(dtype).tolist())
    wanted = f"must be {kind.name.lower()}, not {item!r}" if kinds else "cannot be set by an edit"
    raise GraphError(f"attribute {name!r} of {schema.name} {wanted}. It takes {signature(schema)}.")


def numbers(
    schema: OpSchema | None,
    position: int,
    item: object,
    operands: Mapping[int, ir.DataType | None],
) -> np.ndarray:
    """Return Python numbers as an array of their operand's dtype, if that holds them."""
    where = f"input {position} of {schema.name if schema else 'the operator'}"
    try:
        exact = np.array(item)
    except (TypeError, ValueError):
        exact = np.array(None)
    if exact.dtype.kind not in "biuf":
        raise GraphError(f"{where} is {item!r}. Give a tensor, its name, an array or numbers.")
    dtype = _dtype_for(schema, position, exact, operands)
    with np.errstate(all="ignore"):
        array = exact.astype(dtype.numpy())
    if dtype.is_floating_point():
        holds = np.array_equal(np.isfinite(array), np.isfinite(exact))
    else:
        holds = np.array_equal(array, exact)
    if not holds:
        raise GraphError(
            f"{where} is {item!r}, which its operand's dtype {array.dtype} cannot hold. "
            "Cast the operand first."
        )
    return array


def _dtype_for(
    schema: OpSchema | None,
    position: int,
    exact: np.ndarray,
    operands: Mapping[int, ir.DataType | None],
) -> ir.DataType:
    is_float = exact.dtype.kind == "f" and exact.size > 0
    natural = ir.DataType.BOOL if exact.dtype.kind == "b" else ir.DataType.INT64
    natural = ir.DataType.FLOAT if is_float else natural
    known = [dtype for dtype in operands.values() if dtype is not None]
    if schema is None:
        return known[0] if known else ir.DataType.FLOAT
    formals = schema.inputs
    formal = formals[min(position, len(formals) - 1)]
    for other, dtype in operands.items():
        if dtype is not None and formals[min(other, len(formals) - 1)].type_str == formal.type_str:
            return dtype
    allowed = [d for d in ir.DataType if f"tensor({d.name.lower()})" in formal.types]
    floats = [dtype for dtype in known if is_float and dtype.is_floating_point()]
    return next(d for d in (*floats, natural, ir.DataType.FLOAT, *allowed) if d in (allowed or [d]))
