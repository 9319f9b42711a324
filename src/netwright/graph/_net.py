"""`Net`, the one graph class."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir

from netwright._collector import collector_paused
from netwright._io.files import StrPath
from netwright._io.outputs import check_outputs
from netwright._io.storage import local_path
from netwright._onnx import agreement, storage
from netwright._onnx import feeds as _feeds
from netwright._onnx import opset as _opset
from netwright._onnx.index import Index
from netwright._onnx.proto import external, serde
from netwright._onnx.runtime import Session
from netwright._onnx.types import Types
from netwright._onnx.walk import all_graphs, name_of, opset_of
from netwright.errors import ArgumentError, GraphError
from netwright.graph import _edits, _join, _metadata, _parts
from netwright.graph._change import Build, Change
from netwright.graph._dialect import dialect_of

Tensor = str | onnx_ir.Value
Node = str | onnx_ir.Node


class Net:
    """An ONNX or Caffe2 net. Each edit is valid, or it raises `GraphError` and changes nothing.

    A ModelProto is copied; an onnx-ir model is edited in place. Nodes without a name, and names
    that occur twice, get unique ones, which are saved once the net has been edited.

    An edit's function gets `op` and tensors. `op.Name(*inputs, **attributes)` makes a node and
    returns its output, or a tuple of them with `_outputs=2`. An input is a tensor, the name of
    one, an array, or Python numbers, which take their operand's dtype. An input may be given by
    keyword, so `op.Unsqueeze(x, axes=[1])` is right in every opset. It cannot make an If, Loop or
    Scan. An edit that changes a type or shape drops the declared sizes that inference cannot
    confirm.

    >>> import onnx
    >>> header = '<ir_version: 8, opset_import: ["": 17]>'
    >>> graph = "g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"
    >>> net = nw.Net(onnx.parser.parse_model(header + graph))
    >>> net.reroute("y", lambda op, y: op.Relu(y))
    1
    >>> net.set_shape("x", ["N", 2])
    >>> net.run({"x": np.float32([[1, -2], [-3, 4]])})["y"].tolist()
    [[0.0, 2.0], [3.0, 0.0]]
    """

    def __init__(self, model: onnx.ModelProto | onnx_ir.Model) -> None:
        if isinstance(model, onnx.ModelProto):
            model = serde.from_proto(copy.deepcopy(model))
        elif not isinstance(model, onnx_ir.Model):
            raise ArgumentError(
                f"Net takes an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}. "
                "Open a file with Net.load(path)."
            )
        external.attach(model, None)
        self._model = model
        self._session: tuple[list[object], Session] | None = None
        self._dialect = dialect_of(model)
        self._known: Types | None = Types(Index(model))

    @classmethod
    @collector_paused()
    def load(cls, path: StrPath) -> Net:
        """Open an ONNX file. External data is read when needed, and only from the same folder."""
        try:
            return cls(storage.read(path))
        except GraphError as error:
            raise GraphError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        nodes = len(self._model.graph)
        return f"<{self._dialect.name} Net of {nodes:,} nodes: {self.inputs} -> {self.outputs}>"

    @property
    def ir(self) -> onnx_ir.Model:
        """The onnx-ir model itself. Changes made there are unchecked; get it anew for each."""
        self._known = None
        return self._model

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that must be fed."""
        return [name_of(value) for value in _feeds.real_inputs(self._model)]

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs."""
        return [name_of(value) for value in self._model.graph.outputs]

    @property
    def weights(self) -> list[str]:
        """The names of the initializers, those in subgraphs too."""
        graphs = (self._model.graph, *self._index.owners)
        return [name for graph in graphs for name in graph.initializers]

    @property
    def opset(self) -> int:
        """The version of ONNX's standard operators; 0 for a Caffe2 net."""
        return opset_of(self._model)

    @property
    def metadata(self) -> MutableMapping[str, str]:
        """The model's string properties. Edits, cuts and exports keep them."""
        return _metadata.Metadata(self._model)

    @metadata.setter
    def metadata(self, properties: Mapping[str, str]) -> None:
        properties = dict(properties)
        for key, text in properties.items():
            _metadata.check(self._model, key, text)
        self._model.metadata_props.clear()
        self._model.metadata_props.update(properties)

    def producer(self, tensor: Tensor) -> onnx_ir.Node | None:
        """Return the node that writes a tensor, or None for an input or a weight."""
        return self._index.value(tensor).producer()

    def consumers(self, tensor: Tensor) -> list[onnx_ir.Node]:
        """Return the nodes that read a tensor, those in subgraphs too, in order."""
        index = self._index
        readers = [node for node in index.value(tensor).consumers() if node in index.places]
        return sorted(readers, key=lambda n: [index.places[o] for o in (n, *index.around(n))][::-1])

    def weight(self, name: Tensor) -> np.ndarray:
        """Return a copy of an initializer, or of a Constant node's value."""
        return np.array(_edits.weight(self._index, name)[1].numpy())

    def set_weight(self, name: Tensor, array: np.ndarray) -> None:
        """Replace a weight by an array of its dtype. Another shape must fit its consumers."""
        with self._change("set weight", name) as change:
            _edits.set_weight(change, name, array)

    def reroute(self, tensor: Tensor, build: Build, consumers: Iterable[Node] | None = None) -> int:
        """Make consumers read `build(op, tensor)` instead, and return how many changed.

        By default that is every consumer, in subgraphs too, and the net's output, which counts as
        one and keeps its name: the old tensor becomes `NAME_before`. An If, Loop or Scan among
        `consumers` stands for its bodies too.
        """
        with self._change("reroute", tensor) as change:
            return _edits.reroute(change, tensor, build, consumers)

    def add_output(self, name: str, build: Build, inputs: Iterable[Tensor] | None = None) -> None:
        """Add `build(op, *inputs)` as an output. `inputs` defaults to the net's outputs."""
        with self._change("add output", name) as change:
            _edits.add_output(change, name, build, self.outputs if inputs is None else inputs)

    def replace_input(
        self,
        tensor: Tensor,
        build: Build,
        *,
        name: str | None = None,
        dtype: object = None,
        shape: Sequence[int | str | None] | None = None,
    ) -> None:
        """Take a new input, of which `build(op, input)` makes what the old one was.

        Its name, dtype and shape default to the old input's. An axis that this frees is freed
        through the whole net, as by `set_shape`.
        """
        with self._change("replace input", tensor) as change:
            edited = _edits.replace_input(change, tensor, build, name, dtype, shape)
        self._become(edited)

    def set_shape(
        self,
        tensor: Tensor,
        shape: Sequence[int | str | None] | int | str | None,
        *,
        constants: Mapping[str, str | Sequence[int | str]] | None = None,
    ) -> None:
        """Free or fix an input's axes through the whole net. A name or None frees an axis.

        `set_shape("batch", 8)` sets one axis by its name. Inputs whose axis has the same name, or
        must have the same size, change too.

        A constant that may hold the old size is refused by name, until `constants` says what it
        is: `"fixed"`, or a formula in the new axes' names, such as `"T - 1"` or `[1, "T // 4", 4]`.
        Its keys name constants or their nodes, and take `*` as a wildcard. To free an axis, the net
        must run on made-up inputs, within 30 seconds if it has a Loop. Functions are inlined.
        """
        self._require_onnx("set_shape", "nw.caffe2.to_onnx(net, sample=...).set_shape")
        with self._change("set the shape of", tensor) as change:
            edited = _edits.set_shape(change, tensor, shape, constants)
        self._become(edited)

    def replace(self, node: Node, build: Build) -> None:
        """Swap a node for `build(op, *its_inputs)`, and drop the weights that only it read.

        Return a tuple for a node with several outputs. The results take the old outputs' names.
        An optional input that the node leaves out is None.
        """
        with self._change("replace node", node) as change:
            _edits.replace(change, node, build)

    def to_opset(self, opset: int) -> None:
        """Move the net to another version of ONNX's standard operators, in place.

        Each operator keeps its meaning, in every branch and function, or its node is refused by
        name. So is a net that ONNX Runtime would no longer load. The IR version follows the opset,
        and a function is inlined only if its body must change.
        """
        self._require_onnx("to_opset", "nw.caffe2.to_onnx(net, opset=...)")
        with Change(self._types, self._dialect, f"move to opset {opset!r}"):
            edited = _opset.converted(self._model, opset)
            if opset != self.opset:
                agreement.check_same(self._model, edited)
        self._become(edited)

    def remove(self, node: Node) -> None:
        """Remove a node, and the weights that only it read.

        Its consumers read its first input that is not a weight. An output keeps its name.
        """
        with self._change("remove node", node) as change:
            _edits.remove(change, node)

    def rename(self, old: Tensor | Node, new: str) -> None:
        """Rename a tensor everywhere, or a node."""
        with self._change("rename", old) as change:
            _edits.rename(change.index, old, new)

    def expose(self, tensor: Tensor) -> None:
        """Make a tensor of the main graph an output."""
        with self._change("expose", tensor) as change:
            _edits.expose(change, tensor)

    def cut(
        self, inputs: Iterable[Tensor] | None = None, outputs: Iterable[Tensor] | None = None
    ) -> Net:
        """Return the part between tensors as a new net, with all that it needs and no more.

        They may lie inside one branch or loop body. What a loop carries is then an input.
        """
        starts, ends = (
            None if side is None else [name_of(self._index.value(t)) for t in _edits.as_list(side)]
            for side in (inputs, outputs)
        )
        return Net(_parts.cut(self._index.model, starts, ends))

    def split_init(self) -> tuple[Net, Net]:
        """Return an init net without inputs, and a predict net that takes its outputs as inputs.

        The init net has the weights and all that is computed from them alone. Random operators,
        and those of unknown domains, stay in the predict net. Without weights, the init net has no
        outputs, and ONNX Runtime cannot load it.
        """
        init, predict = _parts.split_init(self._index.model)
        for half in init, predict:
            storage.add_files(half, storage.files_of(self._model))
        return Net(init), Net(predict)

    @classmethod
    def complete(cls, init: Net, predict: Net) -> Net:
        """Join an init net and a predict net into a new net, or name where they do not fit."""
        whole = _parts.complete(init._index.model, predict._index.model)
        for half in init, predict:
            storage.add_files(whole, storage.files_of(half._model))
        return cls(whole)

    @classmethod
    def join(cls, first: Net, second: Net, *, connect: Mapping[str, Tensor]) -> Net:
        """Return a new net in which `connect` feeds inputs of `second` with tensors of `first`.

        It has the inputs of both that are not connected. Its outputs are those of `second`, then
        those of `first` that are not connected. A name that clashes gets a number, as in `mask_1`;
        to share an input, connect it too. The older opset is raised. A free batch stays free, and
        any other free axis takes the size that `second` fixes. Metadata that clashes is kept as
        `first.KEY`. Neither part is changed.
        """
        for part in first, second:
            if not isinstance(part, Net):
                raise ArgumentError(
                    f"Net.join takes two Nets, not {type(part).__name__}. Open a file with "
                    "Net.load(path), or wrap a model as Net(model)."
                )
            part._require_onnx("join", "nw.caffe2.to_onnx on it first")
        if not isinstance(connect, Mapping):
            raise ArgumentError(
                f"connect is a {type(connect).__name__}. Give a dict from inputs of the second "
                f"net, {second.inputs}, to tensors of the first, such as {first.outputs}."
            )
        names = {str(getattr(k, "name", k)): str(getattr(v, "name", v)) for k, v in connect.items()}
        try:
            return cls(_join.join(first._index.model, second._index.model, names))
        except GraphError as error:
            raise GraphError(f"cannot join the nets: {error}") from None

    def run(self, feeds: Mapping[str, Any] | None = None) -> dict[str, np.ndarray]:
        """Run on ONNX Runtime's CPU provider, and return the outputs by name."""
        self._require_onnx("run", "nw.caffe2.to_onnx(net).run")
        arrays = _feeds.checked(self._model, {} if feeds is None else feeds, "feeds")
        if not self.outputs:  # the init half of a net without weights
            return {}
        outline = _outline(self._model)
        if self._session is None or self._session[0] != outline:
            self._session = None  # frees the old one first
            self._session = outline, Session(self._index.model)
        return self._session[1].run(arrays)

    def save(self, path: StrPath) -> None:
        """Write the net atomically. The same net gives the same bytes.

        Weights go to a data file beside it if they came from one, or exceed 2 GiB. New files are as
        private as those that the net was read from. A link is written through; if it leads to
        another folder, weights below 2 GiB go into the model file, so that both names load.
        """
        self._require_onnx("save", "nw.caffe2.save")
        Index(self._model)  # refuses a cycle made through `ir`
        sources = filter(Path.is_file, storage.files_of(self._model))
        check_outputs([path], [file for file in sources if not storage.starts_as_onnx(file)])
        storage.write(self._model, local_path(path))

    def to_proto(self) -> onnx.ModelProto:
        """Return a new ModelProto that holds all its weights itself."""
        self._require_onnx("to_proto", "nw.caffe2.to_onnx(net).to_proto")
        return storage.inlined(self._index.model)

    @property
    def _index(self) -> Index:
        return self._types.index

    @property
    def _types(self) -> Types:
        if self._known is None:
            self._known = Types(Index(self._model))
        return self._known

    def _become(self, edited: onnx_ir.Model | None) -> None:
        """Take the contents of an edited copy of the model."""
        if edited is not None:
            self._index.supersede(edited)
            self._known = None

    def _change(self, verb: str, subject: Tensor | Node) -> Change:
        name = getattr(subject, "name", subject)
        return Change(self._types, self._dialect, f"{verb} {name!r}", str(name))

    def _require_onnx(self, method: str, instead: str) -> None:
        if not self._dialect.is_onnx:
            raise GraphError(f"Net.{method} is for ONNX, and this is a Caffe2 net. Use {instead}.")


def _outline(model: onnx_ir.Model) -> list[object]:
    """Return what tells whether a model has changed, however it was changed."""
    parts: list[object] = [dict(model.opset_imports)]
    for graph in all_graphs(model):
        parts += [(v.name, str(v.type), str(v.shape)) for v in (*graph.inputs, *graph.outputs)]
        parts += [(value, value.const_value) for value in graph.initializers.values()]
        parts += [(n.op_type, n.inputs, n.outputs, *n.attributes.data.values()) for n in graph]
        parts.extend(graph.outputs)
    return parts
