"""What capturing a module for ONNX needs of the tracer and the exporter."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree

NAMES = [
    "torch:_check",
    "torch:_pack_padded_sequence",
    "torch:_pad_packed_sequence",
    "torch.nn.modules.transformer:_detect_is_causal_mask",
    "torch.onnx._constants:ONNX_MAX_OPSET",
    "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib",
    "torch.utils._pytree:tree_flatten_with_path",
    "torch.fx.experimental.sym_node:SymNode.expr",
    "torch.fx.experimental.sym_node:SymNode.shape_env",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.get_axioms",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.var_to_range",
]

pytree = _pytree
assume: Callable[[bool], None] = torch._check
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
CAUSAL_MASK_TEST = "_detect_is_causal_mask"  # in torch.nn.modules.transformer


def newest_opset() -> int:
    from torch.onnx._constants import ONNX_MAX_OPSET

    return ONNX_MAX_OPSET


@functools.cache
def cached_translations() -> tuple[object, str, object]:
    """Return arguments for `setattr`, after which exports share a registry of translations.

    Building one is half the time of a small export. Translations that are passed in stay in it.
    """
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def formula_of(number: Any) -> Any:
    """Return a traced size, or a comparison of sizes, as an expression of SymPy."""
    import sympy

    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def assumptions(sizes: Iterable[Any]) -> list[Any]:
    """Return the guards of the trace that these sizes come from, as conditions of SymPy."""
    import sympy

    shapes = next((size.node.shape_env for size in sizes if not isinstance(size, int)), None)
    if shapes is None:
        return []
    guards = list(shapes.get_axioms())
    for symbol, bounds in shapes.var_to_range.items():  # a guard on one size only narrows these
        guards += [sympy.Eq(symbol, bounds.lower)] if bounds.lower == bounds.upper else []
        guards += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        guards += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return guards
