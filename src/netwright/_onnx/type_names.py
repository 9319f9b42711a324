"""Types as messages and summaries spell them."""

import onnx
import onnx_ir as ir

UNKNOWN = "unk__"  # how inference names a size that it does not know


def text(proto: onnx.TypeProto) -> str:
    """Spell a type, as in `float32 [N, ?, 4]`."""
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind if getattr(proto, kind).elem_type:
            tensor = getattr(proto, kind)
            shape = f" [{', '.join(map(_dim_text, tensor.shape.dim))}]" * tensor.HasField("shape")
            return f"{'sparse ' * (kind != 'tensor_type')}{dtype_text(tensor.elem_type)}{shape}"
        case "sequence_type" | "optional_type" as kind:
            return f"{kind.removesuffix('_type')}({text(getattr(proto, kind).elem_type)})"
        case "map_type":
            return f"map({dtype_text(proto.map_type.key_type)}, {text(proto.map_type.value_type)})"
    return "of unknown type"


def _dim_text(dim: onnx.TensorShapeProto.Dimension) -> str:
    if dim.HasField("dim_value"):
        return str(dim.dim_value)
    return "?" if dim.dim_param.startswith(UNKNOWN) else dim.dim_param or "?"


def dtype_text(code: int) -> str:
    """Spell one of ONNX's data types as NumPy does."""
    if code == ir.DataType.UNDEFINED or code not in list(ir.DataType):
        return "unknown"
    return "string" if code == ir.DataType.STRING else ir.DataType(code).numpy().name
