"""Follow a value back to what made it."""

import onnx_ir as ir


def inputs_of(value: ir.Value | None, op_type: str, **attributes: object) -> list[ir.Value]:
    """Return the inputs of the node that makes a value, or none if that is another operator."""
    node = None if value is None else value.producer()
    if node is None or (node.domain, node.op_type) != ("", op_type):
        return []
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    return [*filter(None, node.inputs)] if attributes.items() <= given.items() else []


def source_of(value: ir.Value | None, op_type: str, **attributes: object) -> ir.Value | None:
    return next(iter(inputs_of(value, op_type, **attributes)), None)


def joined(value: ir.Value | None, axis: int) -> list[ir.Value]:
    """Return the parts that a value is made of along an axis, which counts from the end."""
    rank = 0 if value is None or value.shape is None else len(value.shape)
    return inputs_of(value, "Concat", axis=axis) or inputs_of(value, "Concat", axis=axis + rank)
