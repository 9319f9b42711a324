"""NetDefs become a graph in which each write to a blob is a value of its own."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from netwright._onnx.walk import hold, name_of
from netwright.caffe2 import _arguments, _fills
from netwright.caffe2._origins import (
    DOMAIN,
    SIDE_OUTPUTS,
    Blob,
    Header,
    Step,
    is_state,
    remember,
    step_of,
)
from netwright.caffe2._schema import Proto, copied
from netwright.errors import ConversionError

# All their inputs but the first are trained, so an init net that lacks one is not the right one.
_LAYERS = {"Conv", "ConvTranspose", "FC", "SpatialBN", "InstanceNorm", "PRelu"}
_LAYERS |= {"Int8Conv", "Int8ConvRelu", "Int8FC"}


def free_reads(ops: Iterable[Proto]) -> list[str]:
    """Return the blobs that operators read before any of them writes there."""
    written: set[str] = set()
    found: dict[str, None] = {}
    for op in ops:
        found.update((blob, None) for blob in op.input if blob not in written)
        written.update(op.output)
    return list(found)


def check_pair(init: Proto, predict: Proto) -> None:
    provided = {blob for op in init.op for blob in op.output}
    needed = free_reads(predict.op)
    if inputs := free_reads(init.op):
        raise ConversionError(
            f"the init net reads {inputs[:5]}, which nothing gives it, as a predict net would. "
            "The two may be swapped."
        )
    if not needed and provided & {blob for op in predict.op for blob in op.output}:
        raise ConversionError("both are init nets. Give the predict net as well.")
    trained = {blob for op in predict.op if op.type in _LAYERS for blob in op.input[1:]}
    missing = [blob for blob in needed if blob in trained and blob not in provided]
    if init.op and (
        missing or (needed and provided.isdisjoint([*needed, *predict.external_input]))
    ):
        raise ConversionError(
            f"the init net does not provide {(missing or needed)[:5]}. It is cut short, or belongs "
            "to another net. Give the init net that was exported with this predict net."
        )


def lift(init: Proto | None, predict: Proto | None, *, was_complete: bool = False) -> ir.Model:
    """Return the graph of two nets, or of either. The nets lose their operators."""
    first, second = (list(net.op) if net is not None else [] for net in (init, predict))
    placeholders = _placeholders(first, predict) if second and not was_complete else {}
    skipped = {step.place for step in placeholders.values()}
    ops = [(place, op) for place, op in enumerate((*first, *second)) if place not in skipped]
    provided = {blob for place, op in ops if place < len(first) for blob in op.output}
    declared = list(predict.external_input) if predict is not None else []
    free = free_reads(second)
    written = {blob for op in second for blob in op.output}
    inputs = [
        blob
        for blob in dict.fromkeys((*declared, *free))
        if blob not in provided and (blob in free or blob not in written)
    ]
    builder = _Builder([op for _, op in ops], inputs, written.intersection(free))
    for place, op in ops:
        builder.add(op, place, is_init=place < len(first))
    graph = builder.graph
    graph.outputs.extend(builder.latest.values() if predict is None else builder.outputs(predict))
    graph.name = (predict if predict is not None else init).name  # type: ignore[union-attr]
    for net in filter(None, (init, predict)):
        net.ClearField("op")
    header = Header(
        init and copied(init),
        predict and copied(predict),
        tuple(inputs),
        tuple(map(name_of, graph.outputs)),
        frozenset(builder.latest),
        placeholders,
        was_complete,
    )
    model = ir.Model(graph, ir_version=10)
    remember(model, header)
    return model


def _placeholders(init_ops: list[Proto], predict: Proto) -> dict[str, Step]:
    """Return the fills that only stand in for inputs."""
    uses = Counter(blob for op in init_ops for blob in (*op.input, *op.output))
    free = free_reads(predict.op)
    wanted = {*free, *predict.external_input}
    fills = {
        op.output[0]: (place, op)
        for place, op in enumerate(init_ops)
        if op.output and op.output[0] in wanted and uses[op.output[0]] == 1
    }
    found = [blob for blob, (_, op) in fills.items() if _fills.is_placeholder(op)]
    if not found and free and all(blob in uses for blob in free):
        # The model zoo has zeros of any shape for its one input, which is the first blob read.
        found = [blob for blob in free[:1] if blob in fills and _fills.is_zero(fills[blob][1])]
    return {blob: Step(True, copied(fills[blob][1]), fills[blob][0]) for blob in found}


class _Builder:
    def __init__(self, ops: list[Proto], inputs: list[str], state: set[str]) -> None:
        self.state = state
        self.inputs = set(inputs)
        self.writes = Counter(blob for op in ops for blob in op.output)
        self.seen: Counter[str] = Counter()
        self.taken = {*inputs, *self.writes}
        self.node_names: set[str] = set()
        self.latest = {blob: ir.Value(name=blob) for blob in inputs}
        for blob, value in self.latest.items():
            remember(value, Blob(blob, blob, blob in state))
        self.graph = ir.Graph(list(self.latest.values()), [], nodes=[])

    def _write(self, blob: str) -> ir.Value:
        """The last write has the blob's name, unless an input does."""
        self.seen[blob] += 1
        name = blob
        if blob in self.inputs or self.seen[blob] < self.writes[blob] or not blob:
            name = _unused(f"{blob}@{self.seen[blob]}", self.taken)
        value = self.latest[blob] = ir.Value(name=name)
        remember(value, Blob(blob, name, blob in self.state))
        return value

    def add(self, op: Proto, place: int, *, is_init: bool) -> None:
        if fill := _fills.read(op):
            tensor, rest = fill
            value = self._write(op.output[0])
            hold(value, tensor)
            for item in map(_arguments.attribute, rest.arg):
                if item.name in ("Y_scale", "Y_zero_point"):
                    value.metadata_props[item.name] = str(item.value)
            remember(value, Step(is_init, rest, place))
            self.graph.register_initializer(value)
            return
        inputs = [self.latest[blob] for blob in op.input]
        outputs = [self._write(blob) for blob in op.output]
        first = outputs[0].name if outputs else ""
        name = _unused(op.name or f"{op.type}_{first}", self.node_names)
        attributes = [_arguments.attribute(argument) for argument in op.arg]
        node = ir.Node(DOMAIN, op.type, inputs, attributes, outputs=outputs, name=name)
        remember(node, Step(is_init, copied(op), place, name))
        self.graph.append(node)

    def outputs(self, predict: Proto) -> list[ir.Value]:
        """Return the results: those declared, less by-products, and those an exporter misses."""
        declared = [
            self.latest[b] for b in dict.fromkeys(predict.external_output) if b in self.latest
        ]
        found = [value for value in declared if value.uses() or not is_side_output(value)]
        read = {blob for op in predict.op for blob in op.input}
        last = None
        if len(self.graph) and set(found).isdisjoint(self.graph[-1].outputs):
            last = self.graph[-1].outputs[0] if self.graph[-1].outputs else None
        for blob, value in self.latest.items():
            step = step_of(value.producer() or value)
            if step is None or step.is_init or step.op is None or step.op.is_gradient_op:
                continue
            is_update = is_state(value) and (blob not in self.inputs or bool(found))
            if value.uses() or value in found or is_side_output(value) or is_update:
                continue
            # The exporter declares only blobs that nothing reads, so none written in place.
            if blob in read or value is last or not declared:
                found.append(value)
        return found or declared


def is_side_output(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type in SIDE_OUTPUTS and bool(value.index())


def _unused(name: str, taken: set[str]) -> str:
    candidate = name
    number = len(taken)
    while candidate in taken:
        candidate = f"{name}_{number}"
        number += 1
    taken.add(candidate)
    return candidate
