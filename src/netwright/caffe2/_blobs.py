"""Give each value a blob: the one it was loaded from, unless that would change a number."""

import math
from collections.abc import Container, Sequence

import onnx_ir as ir

from netwright._onnx.index import unused_name
from netwright._onnx.walk import name_of, reads
from netwright.caffe2._origins import blob_of, header_of, is_state, step_of
from netwright.caffe2._schedule import Item


def writes(item: Item) -> Sequence[ir.Value]:
    return item.outputs if isinstance(item, ir.Node) else (item,)


def in_place(item: Item) -> dict[int, int]:
    """Return the position of the input that each output overwrote, as the operator was loaded."""
    if not isinstance(item, ir.Node) or (step := step_of(item)) is None or step.op is None:
        return {}
    inputs = list(step.op.input)[: len(item.inputs)]
    outputs = list(step.op.output)[: len(item.outputs)]
    return {number: inputs.index(blob) for number, blob in enumerate(outputs) if blob in inputs}


class Blobs:
    """`homes` is where each value is written. State keeps its blob, whatever the edit."""

    def __init__(self, model: ir.Model, init: list[Item], predict: list[Item]) -> None:
        graph = model.graph
        self._items = [*init, *predict]
        values = [*graph.inputs, *(value for item in self._items for value in writes(item))]
        self.outputs = _output_blobs(model)
        self.homes = {value: _loaded(value) for value in values} | self.outputs
        self.homes |= {value: name_of(value) for value in graph.inputs}
        self._taken = {*self.homes.values(), *map(name_of, values)}
        given = {*graph.inputs, *(value for item in init for value in writes(item))}
        self._pinned = self._pin_state(values, given) | set(graph.inputs)
        self._last_read: dict[ir.Value, float] = {}
        for time, item in enumerate(self._items):
            if not isinstance(item, ir.Node):
                continue
            for value in reads(item):
                every_run = time >= len(init) and value in given and value not in self._pinned
                self._last_read[value] = math.inf if every_run else time
        self._last_read |= dict.fromkeys(graph.outputs, math.inf)
        self._move_overwritten(graph)

    def _pin_state(self, values: list[ir.Value], given: Container[ir.Value]) -> set[ir.Value]:
        groups: dict[str, list[ir.Value]] = {}
        for value in filter(is_state, values):
            groups.setdefault(blob_of(value).blob, []).append(value)  # type: ignore[union-attr]
        pinned = set()
        for blob, members in groups.items():
            if members[0] in given and members[-1] not in given:
                named = [v for v in members if v.is_graph_input() or not _has_loaded_name(v)]
                self.homes |= dict.fromkeys(members, name_of(named[0]) if named else blob)
                pinned.update(members)
        self.homes |= {value: name_of(value) for value in pinned if value.is_graph_input()}
        return pinned

    def _move_overwritten(self, graph: ir.Graph) -> None:
        holders = {self.homes[value]: value for value in graph.inputs}
        for time, item in enumerate(self._items):
            for number, value in enumerate(writes(item)):
                holder = holders.get(self.homes[value])
                if holder is not None and self.is_needed(holder, time, number):
                    # A value that is named as its blob is an output, or might be fetched.
                    stays = holder in self._pinned or holder.name == self.homes[holder]
                    if (moved := value if stays else holder) not in self._pinned:
                        self.homes[moved] = self.spare(moved)
                holders[self.homes[value]] = value

    def is_needed(self, value: ir.Value, time: int, output: int) -> bool:
        """Say whether it does harm if that output of the item at `time` overwrites `value`."""
        item = self._items[time]
        last = self._last_read.get(value, -1)
        if last != time or not isinstance(item, ir.Node):
            return last > time
        position = in_place(item).get(output)
        return position is None or item.inputs[position] is not value

    def spare(self, value: ir.Value) -> str:
        """Return a blob for `value` alone."""
        name = name_of(value)
        if name != self.homes[value] and "@" in name:
            return name
        return self.fresh(f"{name}_kept")

    def fresh(self, name: str) -> str:
        name = unused_name(name, self._taken)
        self._taken.add(name)
        return name


def _has_loaded_name(value: ir.Value) -> bool:
    origin = blob_of(value)
    return origin is not None and origin.name == value.name


def _loaded(value: ir.Value) -> str:
    origin = blob_of(value)
    return origin.blob if origin and _has_loaded_name(value) else name_of(value)


def _output_blobs(model: ir.Model) -> dict[ir.Value, str]:
    """Return where a caller fetches each output: under its name, or where it always did."""
    names = {value: name_of(value) for value in model.graph.outputs}
    loaded = set(header_of(model).outputs)
    taken = set(names.values())
    return {
        value: _loaded(value) if name in loaded and _loaded(value) not in taken else name
        for value, name in names.items()
    }
