"""An operator's arguments to and from a node's attributes."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from google.protobuf import text_format

from netwright.caffe2._schema import Argument, Proto, copied
from netwright.errors import GraphError

_Type = ir.AttributeType
_FIELDS = {
    "f": _Type.FLOAT,
    "i": _Type.INT,
    "s": _Type.STRING,
    "floats": _Type.FLOATS,
    "ints": _Type.INTS,
    "strings": _Type.STRINGS,
}
_FIELD_OF_TYPE = {kind: field for field, kind in _FIELDS.items()}


def attribute(argument: Proto) -> ir.Attr:
    """Return what an argument says. Nets and tensors, which no edit changes, become their text."""
    fields = [(field.name, value) for field, value in argument.ListFields() if field.name != "name"]
    if not fields:
        return ir.Attr(argument.name, _Type.INTS, ())
    field, value = fields[0]
    if field not in _FIELDS:
        text = text_format.MessageToString(copied(argument, without="name"), as_one_line=True)
        return ir.AttrString(argument.name, text)
    if field in ("s", "strings"):
        value = _text(value) if field == "s" else map(_text, value)
    return ir.Attr(argument.name, _FIELDS[field], tuple(value) if len(field) > 1 else value)


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def arguments(attributes: Iterable[ir.Attr], loaded: Iterable[Proto] = ()) -> list[Proto]:
    """Return the arguments to write. One that says what it did is the loaded one, bit for bit."""
    now = {item.name: item for item in attributes}
    loaded = list(loaded)
    before = {item.name: item for item in map(attribute, loaded)}
    same = {
        name
        for name in now.keys() & before.keys()
        if repr(now[name].value) == repr(before[name].value)
    }
    kept = [argument for argument in loaded if argument.name in same]
    return kept + [_argument(item) for name, item in now.items() if name not in same]


def _argument(item: ir.Attr) -> Proto:
    if item.type not in _FIELD_OF_TYPE:
        raise _unfit(item.name, item.value)
    value = item.value
    if item.type is _Type.STRING:
        value = value.encode(errors="surrogateescape")
    elif item.type is _Type.STRINGS:
        value = [text.encode(errors="surrogateescape") for text in value]
    return Argument(name=item.name, **{_FIELD_OF_TYPE[item.type]: value})


def from_python(name: str, value: object) -> ir.Attr:
    listed = np.asarray(value, object)
    items = [item.item() if isinstance(item, np.generic) else item for item in listed.flat]
    if listed.ndim > 1:
        raise _unfit(name, value)
    if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in items):
        kinds = _Type.INT, _Type.INTS
        items = list(map(int, items))
    elif all(isinstance(item, int | float) for item in items):
        kinds = _Type.FLOAT, _Type.FLOATS
        items = list(map(float, items))
    elif all(isinstance(item, str | bytes) for item in items):
        kinds = _Type.STRING, _Type.STRINGS
        items = [_text(item) if isinstance(item, bytes) else item for item in items]
    else:
        raise _unfit(name, value)
    return ir.Attr(name, kinds[listed.ndim], tuple(items) if listed.ndim else items[0])


def _unfit(name: str, value: object) -> GraphError:
    return GraphError(
        f"argument {name!r} is a {type(value).__name__} that Caffe2 cannot hold. "
        "Give a number, a string, or a flat list of either."
    )
