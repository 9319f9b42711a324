"""The `op` that an edit's function gets: it builds the operators of the net's dialect."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx.defs import OpSchema

from netwright._onnx.builder import Builder
from netwright._onnx.types import Types
from netwright.errors import GraphError
from netwright.graph._dialect import Dialect


class NetBuilder(Builder):
    def __init__(self, types: Types, dialect: Dialect, stem: str) -> None:
        super().__init__(types, stem)
        self._dialect = dialect

    def node(self, op_type: str, /, *inputs: object, **keywords: object) -> ir.Node:
        if "_domain" in keywords:
            raise GraphError(
                f"{op_type} has no argument '_domain'. Add such a node through net.ir."
            )
        return super().node(op_type, *inputs, _domain=self._dialect.domain, **keywords)  # type: ignore[arg-type]

    def dtype_of(self, value: ir.Value) -> ir.DataType | None:
        return super().dtype_of(value) if self._dialect.is_onnx else value.dtype

    def _bind(
        self, domain: str, op_type: str, inputs: tuple[object, ...], keywords: Mapping[str, object]
    ) -> tuple[OpSchema | None, tuple[object, ...], Sequence[ir.Attr]]:
        if self._dialect.is_onnx:
            return super()._bind(domain, op_type, inputs, keywords)
        return None, inputs, self._dialect.attributes(op_type, len(inputs), keywords)
