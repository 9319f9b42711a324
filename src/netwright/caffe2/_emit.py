"""A graph becomes NetDefs again."""

import math

import onnx_ir as ir

from netwright._onnx.walk import name_of, reads
from netwright.caffe2 import _arguments, _fills
from netwright.caffe2._blobs import Blobs, in_place, writes
from netwright.caffe2._lift import free_reads, is_side_output
from netwright.caffe2._lowering import OPERATORS
from netwright.caffe2._origins import SIDE_OUTPUTS, Header, header_of, step_of
from netwright.caffe2._schedule import Item, place_of, schedule
from netwright.caffe2._schema import NetDef, OperatorDef, Proto, copied
from netwright.errors import ConversionError


def emit(
    model: ir.Model, movable: frozenset[str] | None = None
) -> tuple[Proto | None, Proto | None]:
    """Return the init net and the predict net. A lone half has None as the other."""
    graph = model.graph
    header = header_of(model)
    first, second = schedule(model, movable)
    writer = _Writer(Blobs(model, first, second), graph)
    init = predict = None
    if header.init is not None or movable is not None:
        init = copied(header.init or NetDef(name=f"{graph.name}_init"))
        waiting = _placeholders(model, header)
        for item in first:
            while waiting and waiting[0][0] < place_of(item):
                init.op.append(waiting.pop(0)[1])
            writer.add(item, init)
        init.op.extend(op for _, op in waiting)
        written = {blob for op in init.op for blob in op.output}
        init.external_output[:] = [
            blob for blob in init.external_output if blob in written or blob not in header.blobs
        ]
    if header.predict is not None:
        predict = copied(header.predict)
        for item in second:
            writer.add(item, predict)
    outputs = writer.blobs.outputs
    for value in sorted(outputs, key=lambda value: outputs[value] in writer.holders):
        writer.copy(value, outputs[value], predict or init)  # to free blobs before any other
    if predict is not None:
        _declare(model, init, predict, list(outputs.values()))
    return init, predict


def _placeholders(model: ir.Model, header: Header) -> list[tuple[float, Proto]]:
    found = []
    for name in map(name_of, model.graph.inputs):
        if (step := header.placeholders.get(name)) is not None:
            found.append((step.place, step.op))
        elif name not in header.inputs and header.init is not None:
            found.append((math.inf, _fills.placeholder(name)))
    return sorted(found, key=lambda pair: pair[0])


def _declare(model: ir.Model, init: Proto | None, predict: Proto, outputs: list[str]) -> None:
    """Bring `external_input` and `external_output` up to date, changing as little as can be."""
    graph = model.graph
    header = header_of(model)
    inputs = [name_of(value) for value in graph.inputs]
    given = {*inputs, *(blob for op in (init.op if init else ()) for blob in op.output)}
    written = {blob for op in predict.op for blob in op.output}
    declared = [
        blob
        for blob in predict.external_input
        if blob in given or (blob in written and blob not in header.inputs)
    ]
    if tuple(inputs) != header.inputs:  # Caffe2's Predictor feeds by position
        declared = [*inputs, *(blob for blob in declared if blob not in inputs)]
    if declared:  # Caffe2 checks the list unless it is empty
        needed = [*free_reads(predict.op), *(blob for blob in outputs if blob not in written)]
        listed = set(declared)
        declared += [blob for blob in dict.fromkeys(needed) if blob not in listed]
    predict.external_input[:] = declared

    sides = {name_of(value) for node in graph for value in node.outputs if is_side_output(value)}
    kept = [
        blob
        for blob in predict.external_output
        if blob in outputs or (blob in sides and blob in written) or blob not in header.blobs
    ]
    if tuple(map(name_of, graph.outputs)) != header.outputs:
        kept = [*outputs, *(blob for blob in kept if blob not in outputs)]
    predict.external_output[:] = kept


class _Writer:
    def __init__(self, blobs: Blobs, graph: ir.Graph) -> None:
        self.blobs = blobs
        self.time = 0
        self.places = {value: blobs.homes[value] for value in graph.inputs}
        self.holders = {blob: value for value, blob in self.places.items()}

    def copy(self, value: ir.Value, blob: str, net: Proto) -> None:
        if self.places[value] != blob:
            net.op.add(type="Copy", input=[self.places[value]], output=[blob])

    def add(self, item: Item, net: Proto) -> None:
        outputs = [self.blobs.homes[value] for value in writes(item)]
        for number, blob in enumerate(outputs):
            holder = self.holders.get(blob)
            if holder is not None and self.blobs.is_needed(holder, self.time, number):
                spare = self.blobs.spare(holder)
                self.copy(holder, spare, net)
                self.places[holder] = spare
        if isinstance(item, ir.Node):
            net.op.append(self._operator(item, outputs, net))
        else:
            assert item.const_value is not None
            step = step_of(item)
            net.op.append(_fills.write(outputs[0], item.const_value, step.op if step else None))
        self.places.update(zip(writes(item), outputs, strict=True))
        self.holders.update(zip(outputs, writes(item), strict=True))
        self.time += 1

    def _operator(self, node: ir.Node, outputs: list[str], net: Proto) -> Proto:
        sources = reads(node)
        step = step_of(node)
        inputs = [self.places[value] for value in sources]
        for output, position in in_place(node).items():
            if output or node.op_type not in OPERATORS:  # it may work only in place
                self.copy(sources[position], outputs[output], net)
                inputs[position] = outputs[output]
        op = copied(step.op) if step and step.op else OperatorDef()
        is_renamed = (inputs, outputs) != (list(op.input), list(op.output))
        if is_renamed and any(argument.HasField("n") or argument.nets for argument in op.arg):
            raise ConversionError(
                f"node {node.name!r} holds nets that name its blobs {[*op.input, *op.output]}, and "
                "an edit has changed one of those. Edit before or after those tensors instead."
            )
        if len(outputs) == 1 and SIDE_OUTPUTS.get(node.op_type) and step is None:
            outputs = [*outputs, self.blobs.fresh(f"{outputs[0]}_sizes")]
        arguments = list(map(copied, _arguments.arguments(node.attributes.values(), op.arg)))
        op.type = node.op_type
        op.input[:] = inputs
        op.output[:] = outputs
        op.ClearField("arg")
        op.arg.extend(arguments)
        if step is not None and step.name not in (None, node.name):
            op.name = node.name
        return op
