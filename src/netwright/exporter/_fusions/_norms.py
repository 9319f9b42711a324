"""Keep ONNX Runtime from fusing a residual Add and a LayerNormalization.

Its SkipLayerNormalization takes several times as long as the two. It looks for an Add, so the same
addition as a Sum is left alone.
"""

import onnx_ir as ir

from netwright._onnx.walk import constant_of


def keep_norms_apart(model: ir.Model) -> None:
    for norm in model.graph.all_nodes():
        if norm.op_type != "LayerNormalization" or norm.domain or norm.inputs[0] is None:
            continue
        node = norm.inputs[0].producer()
        is_addition = node is not None and (node.domain, node.op_type) == ("", "Add")
        if node and is_addition and all(constant_of(value) is None for value in node.inputs):
            node.op_type = "Sum"
