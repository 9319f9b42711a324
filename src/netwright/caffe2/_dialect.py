"""How `Net` builds, splits and joins Caffe2 nets."""

from collections.abc import Mapping

import onnx_ir as ir

from netwright.caffe2 import _arguments
from netwright.caffe2._emit import emit
from netwright.caffe2._lift import check_pair, lift
from netwright.caffe2._lowering import OPERATORS
from netwright.caffe2._origins import DOMAIN, header_of
from netwright.caffe2._schema import Proto, digest
from netwright.errors import ConversionError, GraphError
from netwright.graph._internal import Dialect

# The operators that convert are all functions of their inputs, but for Dropout in training.
_PURE = frozenset(OPERATORS) - {"Dropout", "SpatialBN"}


class Caffe2(Dialect):
    name = "Caffe2"
    domain = DOMAIN
    is_onnx = False

    def attributes(
        self, op_type: str, inputs: int, arguments: Mapping[str, object]
    ) -> list[ir.Attr]:
        known = OPERATORS.get(op_type)
        if known is not None and inputs not in known.inputs:
            raise GraphError(
                f"Caffe2's {op_type} takes {known.inputs_text()}, not {inputs}. "
                f"Give its arguments by name: {sorted(known.arguments)}."
            )
        attributes = []
        for name, value in arguments.items():
            if known is not None and known.arguments.get(name) is float and isinstance(value, int):
                value = float(value)  # Caffe2 refuses an integer there
            if value is not None:
                attributes.append(_arguments.from_python(name, value))
        return attributes

    def split(self, model: ir.Model) -> tuple[ir.Model, ir.Model]:
        init, predict = emit(model, _PURE)
        if predict is None:
            raise GraphError("this is an init net already. Split a net that has both halves.")
        partners = {digest(half) for half in (init, predict)}
        halves = self.model(init, None), self.model(None, predict)
        for half in halves:
            header_of(half).partners.update(partners)
        return halves

    def join(self, init: ir.Model, predict: ir.Model) -> ir.Model:
        first, *more = filter(None, emit(init))
        own, second = emit(predict)
        if second is None:
            raise GraphError("the predict net is an init net. Give the init net first.")
        for part in filter(None, (*more, own)):
            first.op.extend(part.op)
        try:
            check_pair(first, second)
        except ConversionError as error:
            raise GraphError(str(error)) from None
        return self.model(first, second)

    def model(
        self, init: Proto | None, predict: Proto | None, *, was_complete: bool = False
    ) -> ir.Model:
        model = lift(init, predict, was_complete=was_complete)
        self.mark(model)
        return model


CAFFE2 = Caffe2()
