"""Run a net node by node at an axis's old size and at another, and rewrite what goes wrong.

A node goes wrong if it cannot run at the new size, or, for a batch, if the last row of its result
is not what that row gave alone. If no rewrite of that node helps, the choices made for the nodes
before it are tried again.
"""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.builder import ModelBuilder
from netwright._onnx.distance import distance
from netwright._onnx.index import Index
from netwright._onnx.passes import drop_unused_constants
from netwright._onnx.types import Types
from netwright._onnx.walk import (
    add_weight,
    ancestors,
    bodies,
    constant_of,
    detach,
    is_random,
    is_used,
    reads,
)
from netwright.errors import GraphError
from netwright.graph._shapes import baked
from netwright.graph._shapes.rules import AS_IT_IS, Option, Rules
from netwright.graph._shapes.runner import NodeRunner
from netwright.graph._shapes.sizes import Pair, Source

_CHOICES_KEPT = 16  # each holds the tensors that were alive when it was made


class NodeError(Exception):
    """A node does not work at the new size. Without a `reason`, it runs but mixes rows."""

    def __init__(self, node: ir.Node, reason: str = "", fixed: Sequence[ir.Value] = ()) -> None:
        self.node, self.reason = node, reason
        self.fixed = fixed  # its operands that did not grow


class _Choice(NamedTuple):
    """A node that could be written in more ways, and the state just before it."""

    step: int
    ways: int
    state: "_State"


@dataclass
class _State:
    pairs: dict[ir.Value, Pair]
    sources: list[Source]
    choices: deque[_Choice] = field(default_factory=lambda: deque(maxlen=_CHOICES_KEPT))
    step: int = 0

    def copy(self) -> "_State":
        return _State(dict(self.pairs), list(self.sources), self.choices.copy(), self.step)


class Tracer:
    """Rewrites a model in place. `rows` is how many old batches the new one has; None for a length.

    Needs: a model that declares no sizes but those of its inputs. Changes: nodes' inputs.
    """

    def __init__(self, model: ir.Model, old_size: int, rows: int | None) -> None:
        self.model, self.old_size, self.rows = model, old_size, rows
        self.mixing: list[ir.Node] = []  # whether that reaches an output is for the caller to see
        # For a length: the nodes that certainly, and those that may, depend on the old one.
        self.stuck: dict[ir.Node, bool] = {}
        self.doubtful: dict[ir.Node, bool] = {}
        self._index = Index(model)
        (types := Types(self._index)).infer_once()
        self._op = ModelBuilder(self._index, types, "sized")
        self._runner = NodeRunner(model)
        self._placed: dict[ir.Node, None] = {}
        self._originals: dict[ir.Node, tuple[tuple[ir.Value | None, ...], dict[str, ir.Attr]]] = {}
        self._skips: dict[ir.Node, int] = {}
        self._merged: dict[tuple[int, int], tuple[int, int]] = {}
        self._built: dict[tuple[ir.Value, int, int], ir.Value] = {}
        self._kept: dict[ir.Value, Pair] = {}  # the sources, whose shapes new nodes read

    def run(self, inputs: Mapping[ir.Value, Pair]) -> dict[ir.Value, Pair]:
        """Return the outputs, or raise a `NodeError`. The first of `inputs` has the freed axis."""
        state = _State({}, [])
        for value, pair in inputs.items():
            self._record(value, pair, state)
        state = self._trace(self.model.graph, state)
        outputs = {value: self._pair(value, state) for value in self.model.graph.outputs}
        self._tidy()
        return outputs

    @property
    def has_rewritten(self) -> bool:
        return bool(self._originals)

    def _trace(self, graph: ir.Graph, state: _State) -> _State:
        nodes = [node for node in graph if node not in self._placed]
        last_reads = {v: n for n, node in enumerate(nodes) for v in self._reads(node)}
        while state.step < len(nodes):
            try:
                self._advance(nodes, last_reads, state, len(nodes))
            except NodeError as failure:
                if (better := self._backtrack(nodes, last_reads, state)) is not None:
                    state = better
                    continue
                if failure.reason or failure.node is not nodes[state.step]:
                    raise
                self.mixing.append(failure.node)
                self._step(failure.node, state, accept_mixing=True)
                state.step += 1
        return state

    def _advance(
        self, nodes: Sequence[ir.Node], last_reads: Mapping[ir.Value, int], state: _State, end: int
    ) -> None:
        while state.step < end:
            node = nodes[state.step]
            self._step(node, state)
            for value in self._reads(node):
                if last_reads[value] == state.step and not value.is_graph_output():
                    state.pairs.pop(value, None)
            state.step += 1

    def _backtrack(
        self,
        nodes: Sequence[ir.Node],
        last_reads: Mapping[ir.Value, int],
        state: _State,
    ) -> _State | None:
        """Return a state past the failing node, reached by other choices, if there is one."""
        above = {value.producer() for value in ancestors(self._reads(nodes[state.step]))}
        choices = [choice for choice in state.choices if nodes[choice.step] in above]
        trials = [{c.step: skip} for c in reversed(choices) for skip in range(1, c.ways)]
        trials += [{c.step: 1 for c in choices[n:]} for n in reversed(range(len(choices) - 1))]
        skips, states = dict(self._skips), {choice.step: choice.state for choice in choices}
        for trial in trials:
            self._skips = skips | {nodes[n]: skips.get(nodes[n], 0) + k for n, k in trial.items()}
            attempt = states[min(trial)].copy()
            with contextlib.suppress(NodeError):
                self._advance(nodes, last_reads, attempt, state.step + 1)
                return attempt
            self._skips = skips  # write those nodes as they were again
            self._advance(nodes, last_reads, states[min(trial)].copy(), state.step)
        return None

    def _step(self, node: ir.Node, state: _State, *, accept_mixing: bool = False) -> None:
        if node.outputs and constant_of(node.outputs[0]) is not None:
            return
        self._restore(node)
        operands = {value: self._pair(value, state) for value in reads(node)}
        try:
            old = self._runner.run(node, {value: pair.old for value, pair in operands.items()})
        except GraphError as error:
            if node.graph is self.model.graph:
                raise
            raise _UnreachableError from error
        for body in bodies(node):
            self._trace_body(node, body, state)
        inputs = [operands[value] if value is not None else None for value in node.inputs]
        shape = old[0].shape if old and isinstance(old[0], np.ndarray) else ()
        rules = Rules(
            self._op,
            node,
            inputs,
            shape,
            self.old_size,
            self.rows,
            state.sources,
            self._merged,
            self._built,
        )
        choices, skip = rules.choices(), self._skips.get(node, 0)
        accept_mixing |= node in self.mixing
        outputs = None
        for tried, option in enumerate(self._options(choices, skip, rules), skip + 1):
            with contextlib.suppress(GraphError):
                outputs = self._attempt(node, option, old, state)
                if self._is_right(node, outputs, operands):
                    if tried < len(choices):
                        state.choices.append(
                            _Choice(state.step, len(choices) - tried + 1, state.copy())
                        )
                    break
            self._restore(node)
        else:
            fixed = [value for value, pair in operands.items() if not pair.axes]
            try:
                outputs = self._attempt(node, AS_IT_IS, old, state)
            except GraphError as error:
                raise NodeError(node, str(error), fixed) from None
            if not self._is_right(node, outputs, operands) and not accept_mixing:
                raise NodeError(node, "", fixed)
        if not self.rows and outputs and not node.domain:
            is_new = node in self._originals and node.op_type != "Reshape"
            self.stuck[node] = not is_new and baked.picks_last(node, inputs)
            self.doubtful[node] = is_new or baked.is_doubtful(
                node, inputs, outputs[0], state.sources
            )
        for value, pair in zip(node.outputs, outputs, strict=True):
            self._record(value, pair, state)

    @staticmethod
    def _options(choices: Sequence[Option], skip: int, rules: Rules) -> Iterator[Option]:
        yield from choices[skip:]
        yield from rules.repairs()

    def _attempt(
        self, node: ir.Node, option: Option, old: Sequence[object], state: _State
    ) -> list[Pair]:
        """Write a node in one way, and run it at the new size."""
        if option.inputs or option.attributes:
            made = {position: build() for position, build in option.inputs.items()}
            self._place(node)
            self._originals[node] = tuple(node.inputs), dict(node.attributes)
            for position, value in made.items():
                node.replace_input_with(position, value)
            for name, number in option.attributes.items():
                node.attributes[name] = ir.AttrInt64(name, number)
        operands = {value: self._pair(value, state) for value in reads(node)}
        new = old
        if any(pair.new is not pair.old for pair in operands.values()):
            new = self._runner.run(node, {value: pair.new for value, pair in operands.items()})
        if option.shape not in (None, getattr(new[0], "shape", None) if new else None):
            raise GraphError("it gives another shape")
        contents = [] if node.op_type in ("Shape", "Size") else list(operands.values())
        return [Pair.computed(a, b, contents) for a, b in zip(old, new, strict=True)]

    def _is_right(
        self, node: ir.Node, outputs: Sequence[Pair], operands: Mapping[ir.Value, Pair]
    ) -> bool:
        """Check each row of a batch. The old contents become that row, so no error adds up."""
        is_right = True
        for value, pair in zip(node.outputs, outputs, strict=True):
            if not self.rows or pair.is_mixed or not isinstance(pair.old, np.ndarray):
                continue
            if not pair.is_freed or not pair.old.size or not is_used(value):
                continue
            close = 2e-2 if pair.old.dtype.itemsize == 2 else 1e-4
            # Indices may count rows, as in `row * length + position`.
            is_index = pair.old.dtype in (np.int32, np.int64) and "Gather" not in node.op_type
            rows = dict(pair.last_rows(self.rows))
            fitting = [outer for outer, row in rows.items() if distance(pair.old, row) <= close]
            if fitting or (rows and is_random(self.model, node)):
                pair.strides = tuple(fitting)
                pair.old = np.ascontiguousarray(rows[(fitting or list(rows))[0]])
            elif not (rows and is_index):
                pair.is_mixed, is_right = True, False
        return is_right

    def _trace_body(self, node: ir.Node, body: ir.Graph, state: _State) -> None:
        """Trace a branch, taken or not, or the first turn of a loop."""
        given = [self._pair(value, state) if value is not None else None for value in node.inputs]
        if node.op_type == "Loop":
            counter, condition = np.array(0), np.array(True)
            given[:2] = Pair(counter, counter), Pair(condition, condition)
        elif node.op_type == "Scan":
            count = node.attributes.get_int("num_scan_inputs", 0)
            axes = node.attributes.get_ints("scan_input_axes", [0] * count)
            for place, axis in enumerate(axes, len(given) - count):
                if (pair := given[place]) is not None and all(pair.shape):
                    old, new = (np.asarray(np.take(a, 0, axis)) for a in (pair.old, pair.new))  # type: ignore[call-overload]
                    given[place] = Pair.computed(old, new, [pair])
        elif node.op_type != "If":
            return
        inner = _State(dict(state.pairs), list(state.sources))
        inner.pairs |= {v: p for v, p in zip(body.inputs, given, strict=False) if p is not None}
        with contextlib.suppress(_UnreachableError):
            inner = self._trace(body, inner)
            for value in body.outputs:
                pair = self._pair(value, inner)
                if (
                    pair.is_mixed
                    and pair.shape
                    and not any(self._pair(source, state).is_mixed for source in reads(node))
                ):
                    raise NodeError(self.mixing[-1])

    def _pair(self, value: ir.Value, state: _State) -> Pair:
        if (found := state.pairs.get(value) or self._kept.get(value)) is not None:
            return found
        if (tensor := constant_of(value)) is not None:
            array = tensor.numpy()
            array = np.char.decode(array).astype(object) if array.dtype.kind == "S" else array
            return Pair(array, array)
        if (node := value.producer()) not in self._placed:
            raise _UnreachableError
        assert node is not None
        operands = {source: self._pair(source, state) for source in reads(node)}
        (new,) = self._runner.run(node, {source: pair.new for source, pair in operands.items()})
        contents = [] if node.op_type == "Shape" else list(operands.values())
        return Pair.computed(None, new, contents)

    def _record(self, value: ir.Value, pair: Pair, state: _State) -> None:
        state.pairs[value] = pair
        if value.graph is self.model.graph and not (self.rows and state.sources):
            for axis in pair.axes:
                if axis.old and all(axis[1:] != source.axis[1:] for source in state.sources):
                    state.sources.append(Source(value, axis))
                    self._kept[value] = pair

    def _reads(self, node: ir.Node) -> list[ir.Value]:
        """Return what a node read before it was rewritten."""
        found = [
            value for value in self._originals.get(node, (node.inputs,))[0] if value is not None
        ]
        for body in bodies(node):
            inner = [n for n in body if n not in self._placed]
            found += [value for n in inner for value in self._reads(n) if value.graph is not body]
        return found

    def _place(self, reader: ir.Node) -> None:
        """Add the nodes that were built since the last call. Sizes go where all can read them."""
        index, main = self._index, self.model.graph
        for value in self._op.values.values():
            if value.const_value is not None and value.graph is None:
                add_weight(self.model, value)
                index.values[str(value.name)] = value
        for node in self._op.nodes.values():
            if node not in self._placed and all(v.graph is not None for v in reads(node)):
                is_outer = all(value.graph is main for value in reads(node))
                graph = main if is_outer or reader.graph is None else reader.graph
                local = [p for v in reads(node) if (p := v.producer()) and p.graph is graph]
                index.insert(graph, max(local, key=index.places.__getitem__, default=None), [node])
                self._placed[node] = None

    def _restore(self, node: ir.Node) -> None:
        if node in self._originals:
            inputs, attributes = self._originals.pop(node)
            for position, value in enumerate(inputs):
                node.replace_input_with(position, value)
            node.attributes.data = attributes

    def _tidy(self) -> None:
        for node in reversed(self._op.nodes.values()):
            if not any(map(is_used, node.outputs)):
                detach(node)
        replaced = [value for inputs, _ in self._originals.values() for value in inputs]
        drop_unused_constants(self.model, [*self._op.values.values(), *replaced])


class _UnreachableError(Exception):
    """A branch does not run on these inputs even at the old size."""
