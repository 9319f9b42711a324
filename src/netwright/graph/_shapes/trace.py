"""Run a net node by node at an axis's old size and at another, and rewrite what goes wrong.

A node goes wrong if it cannot run at the new size, or if it mixes the rows of a batch. If no
rewrite of that node helps, the choices made for the nodes before it are tried again.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.walk import (
    ancestors,
    bodies,
    constant_of,
    is_random,
    is_used,
    reads,
)
from netwright.errors import GraphError
from netwright.graph._shapes import rows
from netwright.graph._shapes.doubts import Doubts
from netwright.graph._shapes.draft import Draft
from netwright.graph._shapes.rewrites import Option, Rewrites
from netwright.graph._shapes.runner import NodeRunner
from netwright.graph._shapes.sizes import (
    REGROUPING,
    Axis,
    Inputs,
    Origin,
    Pair,
    Shape,
    Source,
    Span,
    grown_axes,
    regroupings,
    shape_of,
)

_CHOICES_KEPT = 16  # each holds the tensors that were alive when it was made
_MEASURING = ("Shape", "Size")
_LISTING = ("Concat", "Where", "Unsqueeze", "Reshape", "Expand", "Cast")  # they pass constants on


class NodeError(Exception):
    """A node does not work at the new size. Without a `reason`, it runs but may mix rows."""

    def __init__(self, node: ir.Node, reason: str, operands: Mapping[ir.Value, Pair]) -> None:
        self.node = node
        self.reason = reason
        self.operands = operands


class _Choice(NamedTuple):
    """A node that could be written in more ways, and the state just before it."""

    step: int
    ways: int  # the one that was taken, and those after it
    failed: int  # those before it
    state: "_State"


@dataclass
class _State:
    """A walk through one graph. It holds only the tensors that are still to be read."""

    nodes: list[ir.Node]
    last_reads: dict[ir.Value, int]
    pairs: dict[ir.Value, Pair]
    sources: list[Source]
    choices: deque[_Choice] = field(default_factory=lambda: deque(maxlen=_CHOICES_KEPT))
    step: int = 0

    def copy(self) -> "_State":
        return replace(
            self, pairs=dict(self.pairs), sources=list(self.sources), choices=self.choices.copy()
        )


class Tracer:
    """Rewrites a model in place. With `is_batch`, no node may mix rows.

    Needs: a model without functions, which declares no sizes but those of its inputs. `stated`
    are the values that the user made to follow the size. Changes: nodes' inputs.
    """

    def __init__(
        self, model: ir.Model, doubts: Doubts, stated: Container[ir.Value], *, is_batch: bool
    ) -> None:
        self._model = model
        self._doubts = doubts
        self._stated = stated
        self._is_batch = is_batch
        self._draft = Draft(model)
        self._runner = NodeRunner(model)
        self._skips: dict[ir.Node, int] = {}
        self._kept: dict[ir.Value, Pair] = {}  # the sources, whose shapes new nodes read

    def run(self, inputs: Mapping[ir.Value, Pair]) -> dict[ir.Value, Pair]:
        """Return the outputs, or raise a `NodeError`. The first of `inputs` has the freed axis."""
        graph = self._model.graph
        state = self._start(graph, {}, [])
        for value, pair in inputs.items():
            pair.axes = [self._fresh(axis, state) for axis in grown_axes(pair.old, pair.new)]
            self._record(value, pair, state)
        state = self._trace(state)
        outputs = {value: self._pair(value, state) for value in graph.outputs}
        for value, pair in outputs.items():
            self._doubts.examine_output(value, pair)
        self._draft.finish()
        return outputs

    # The search

    def _start(self, graph: ir.Graph, pairs: dict[ir.Value, Pair], sources: list[Source]) -> _State:
        nodes = self._draft.old_nodes(graph)
        last_reads = {
            value: n for n, node in enumerate(nodes) for value in self._draft.old_reads(node)
        }
        return _State(nodes, last_reads, pairs, sources)

    def _trace(self, state: _State) -> _State:
        while state.step < len(state.nodes):
            try:
                self._advance(state, len(state.nodes))
            except NodeError:
                if (better := self._backtrack(state)) is None:
                    raise
                state = better
        return state

    def _advance(self, state: _State, end: int) -> None:
        while state.step < end:
            node = state.nodes[state.step]
            self._step(node, state)
            for value in self._draft.old_reads(node):
                if state.last_reads[value] == state.step and not value.is_graph_output():
                    state.pairs.pop(value, None)
            state.step += 1

    def _backtrack(self, state: _State) -> _State | None:
        """Return a state past the failing node, reached by other choices, if there is one."""
        nodes = state.nodes
        above = {value.producer() for value in ancestors(self._draft.old_reads(nodes[state.step]))}
        choices = {choice.step: choice for choice in state.choices if nodes[choice.step] in above}
        steps = list(choices)
        trials = [{n: skip} for n in reversed(steps) for skip in range(1, choices[n].ways)]
        trials += [dict.fromkeys(steps[n:], 1) for n in reversed(range(len(steps) - 1))]
        skips = dict(self._skips)
        trials.sort(key=min, reverse=True)  # so each rewrites all that the last did
        for trial in trials:
            self._skips = skips | {
                nodes[n]: skips.get(nodes[n], 0) + choices[n].failed + k for n, k in trial.items()
            }
            attempt = choices[min(trial)].state.copy()
            with contextlib.suppress(NodeError):
                self._advance(attempt, state.step + 1)
                return attempt
        self._skips = skips
        return None

    def _step(self, node: ir.Node, state: _State) -> None:
        if node.outputs and constant_of(node.outputs[0]) is not None:
            return
        self._draft.restore(node)
        operands = self._operands(node, state)
        try:
            old = self._runner.run(node, {value: pair.old for value, pair in operands.items()})
        except GraphError as error:
            raise _UnreachableError(node, str(error), operands) from None
        inputs = Inputs.of(node, operands)
        shape = shape_of(old[0])
        rewrites = Rewrites(self._draft.op, node, inputs, shape, self._is_batch, state.sources)
        choices = rewrites.choices()[self._skips.get(node, 0) :]
        failures: list[NodeError] = []
        for option in itertools.chain(choices, rewrites.repairs()):
            try:
                outputs = self._attempt(node, option, old, state)
                break
            except GraphError as error:
                failures.append(NodeError(node, str(error), operands))
            except NodeError as error:  # in one of its bodies
                failures.append(error)
        else:
            self._draft.restore(node)
            raise failures[0] if failures else NodeError(node, "", operands)
        if (ways := len(choices) - len(failures)) > 1:
            state.choices.append(_Choice(state.step, ways, len(failures), state.copy()))
        self._doubts.examine(node, self._draft.old_inputs(node), inputs, outputs[0], option.inputs)
        for value, pair in zip(node.outputs, outputs, strict=True):
            self._record(value, pair, state)

    def _attempt(
        self, node: ir.Node, option: Option, old: Sequence[object], state: _State
    ) -> list[Pair]:
        """Write a node in one way, and run it at the new size. A bare `GraphError` is mixing."""
        self._draft.write(node, option)
        ends = self._trace_bodies(node, state) if bodies(node) else []
        operands = self._operands(node, state)
        outputs = self._results(node, operands, old, state)
        if option.axes not in (None, outputs[0].axes):
            raise GraphError("it gives another shape")
        for pair, own in zip(outputs, ends, strict=False):
            pair.origin = max(Origin.FED, *(end.origin for end in own))
            pair.axes = [self._inherited(axis, own, state) for axis in pair.axes]
        if self._is_batch and not self._keeps_rows(node, operands, outputs):
            raise GraphError
        return outputs

    # What is known of each tensor

    def _results(
        self, node: ir.Node, operands: Mapping[ir.Value, Pair], old: Sequence[object], state: _State
    ) -> list[Pair]:
        new = old
        pairs = list(operands.values())
        if any(pair.new is not pair.old for pair in pairs):
            new = self._runner.run(node, {value: pair.new for value, pair in operands.items()})
        origin = max((pair.origin for pair in pairs), default=Origin.FILE)
        if node.op_type in _MEASURING:
            origin = min(origin, Origin.SIZES)
        elif is_random(self._model, node) or (bodies(node) and origin > Origin.FILE):
            origin = max(origin, Origin.FED)
        results = []
        for before, after in zip(old, new, strict=True):
            axes = grown_axes(before, after)
            if node.op_type in REGROUPING and pairs[0].axes:
                axes = self._regrouped(pairs[0], shape_of(before), axes, state)
            else:
                axes = [self._inherited(axis, pairs, state) for axis in axes]
            is_varying = origin is Origin.FED and not all(pair.is_same for pair in pairs)
            results.append(Pair(before, after, Origin.FREED if is_varying else origin, axes))
        if origin is Origin.SIZES and node.op_type in _LISTING:
            count = None if node.op_type in ("Concat", "Where") else 1  # the others are not entries
            for value, pair in list(operands.items())[:count]:
                results[0].parts |= pair.constants(value)
        return results

    def _regrouped(self, data: Pair, shape: Shape, axes: list[Axis], state: _State) -> list[Axis]:
        """Return a Reshape's axes with their spans. A length may be cut, and then starts anew."""
        for way in regroupings(data, shape):
            if axes == [axis.bare for axis in way]:
                return way
        return axes if self._is_batch else [self._fresh(axis, state) for axis in axes]

    def _inherited(self, axis: Axis, pairs: Sequence[Pair], state: _State) -> Axis:
        """Return an axis with the spans of the one that it comes from."""
        own = [a for pair in sorted(pairs, key=lambda pair: -pair.origin) for a in pair.axes]
        earlier = [] if self._is_batch else [source.axis for source in state.sources]
        like = next((other for other in (*own, *earlier) if other.growth == axis.growth), None)
        return self._fresh(axis, state) if like is None else axis._replace(spans=like.spans)

    def _fresh(self, axis: Axis, state: _State) -> Axis:
        """Return an axis as one span. That of a batch is the batch itself, and comes first."""
        old, new = state.sources[0].axis.growth if self._is_batch and state.sources else axis.growth
        is_whole = old and not axis.old % old and axis.old * new == axis.new * old
        return axis._replace(spans=(Span(1, old, new),) if is_whole else ())

    def _keeps_rows(
        self, node: ir.Node, operands: Mapping[ir.Value, Pair], outputs: Sequence[Pair]
    ) -> bool:
        inputs = Inputs.of(node, operands)
        used = [pair for value, pair in zip(node.outputs, outputs, strict=True) if is_used(value)]
        if bodies(node):
            return rows.keeps_rows_around(node, inputs, used)
        if not used or used[0].origin is not Origin.FREED:
            return True
        is_read = any(reader.op_type not in _MEASURING for reader in node.successors())
        if node.op_type in rows.ELEMENTWISE and not (is_read or node.outputs[0].is_graph_output()):
            return True  # only its shape matters
        return rows.keeps_rows(node, inputs, used, self._draft.op.opset, self._stated)

    def _operands(self, node: ir.Node, state: _State) -> dict[ir.Value, Pair]:
        return {value: self._pair(value, state) for value in reads(node)}

    def _pair(self, value: ir.Value, state: _State) -> Pair:
        if (found := state.pairs.get(value) or self._kept.get(value)) is not None:
            return found
        if (tensor := constant_of(value)) is not None:
            array = tensor.numpy()
            array = np.char.decode(array).astype(object) if array.dtype.kind == "S" else array
            return Pair(array, array)
        node = value.producer()  # which a rewrite made
        assert node is not None
        operands = self._operands(node, state)
        old = self._runner.run(node, {source: pair.old for source, pair in operands.items()})
        (pair,) = self._results(node, operands, old, state)
        if self._is_batch and not self._keeps_rows(node, operands, [pair]):
            raise GraphError
        return pair

    def _record(self, value: ir.Value, pair: Pair, state: _State) -> None:
        state.pairs[value] = pair
        self._doubts.note(pair)
        if value.graph is self._model.graph:
            for axis in pair.axes:
                if axis.old and all(axis.growth != source.axis.growth for source in state.sources):
                    state.sources.append(Source(value, axis))
                    self._kept[value] = pair

    # Branches and loops

    def _trace_bodies(self, node: ir.Node, state: _State) -> list[list[Pair]]:
        """Trace each branch, taken or not, or two turns of a loop. Return each output's ends."""
        given = [self._pair(value, state) if value else Pair(None, None) for value in node.inputs]
        carried = slice(0, 0)
        if node.op_type == "Loop":
            given[:2] = (Pair(a, a, Origin.FED) for a in (np.array(0), np.array(True)))
            carried = slice(1, len(given) - 1)
        elif node.op_type == "Scan":
            count = node.attributes.get_int("num_scan_inputs", 0)
            axes = node.attributes.get_ints("scan_input_axes", [0] * count)
            given[-count:] = map(_first_along, given[-count:], axes)
            carried = slice(0, len(given) - count)
        elif node.op_type != "If":
            raise NodeError(node, "netwright cannot follow an axis into its body", {})
        turns = []
        for body in bodies(node):
            try:
                turns.append(self._trace_body(body, given, state))
                if later := turns[-1][carried]:
                    start = 2 * (node.op_type == "Loop")
                    given[start : start + len(later)] = later
                    turns.append(self._trace_body(body, given, state))
            except _UnreachableError:
                if node.op_type != "If" or given[0].origin > Origin.SIZES:
                    raise
        ends = [list(own) for own in zip(*turns, strict=True)]
        if self._is_batch and given[0].origin > Origin.SIZES:
            for own in ends:
                if any(end.counts_rows or end.axes != own[0].axes for end in own):
                    raise NodeError(node, "", {})
        return ends[node.op_type == "Loop" :]

    def _trace_body(self, body: ir.Graph, given: Sequence[Pair], state: _State) -> list[Pair]:
        pairs = dict(state.pairs)
        for value, pair in zip(body.inputs, given, strict=False):
            pairs[value] = replace(
                pair, origin=Origin.FREED if pair.axes else max(pair.origin, Origin.FED)
            )
        inner = self._trace(self._start(body, pairs, list(state.sources)))
        return [self._pair(value, inner) for value in body.outputs]


class _UnreachableError(NodeError):
    """A node does not run even at the old size, as in a branch that is for other inputs."""


def _first_along(pair: Pair, position: int) -> Pair:
    """Return what a Scan's body gets in its first turn."""
    old, new = (np.take(np.asarray(array), 0, position) for array in (pair.old, pair.new))
    position %= len(pair.shape)
    others = [axis for axis in pair.axes if axis.position != position]
    axes = [axis._replace(position=axis.position - (axis.position > position)) for axis in others]
    return Pair(np.asarray(old), np.asarray(new), pair.origin, axes)
