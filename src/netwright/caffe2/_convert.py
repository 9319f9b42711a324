"""`to_onnx`: lower each operator in turn, and list all that cannot be."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike

from netwright._collector import collector_paused
from netwright._onnx import storage
from netwright._onnx.passes import prune
from netwright._onnx.walk import ancestors, is_used, name_of, reads, values_of
from netwright._wording import count_text, plain
from netwright.caffe2 import _inputs
from netwright.caffe2._lowering import OPERATORS
from netwright.caffe2._lowering.emitter import Emitter, UnsupportedError
from netwright.caffe2._lowering.registry import Call, Quantised
from netwright.caffe2._origins import blob_of, is_state, step_of
from netwright.caffe2._storage import require_caffe2
from netwright.errors import ArgumentError, ConversionError, GraphError
from netwright.graph import Net
from netwright.graph import _internal as graph_internal

_OPSETS = range(13, onnx.defs.onnx_opset_version() + 1)
_DEFAULT_OPSET = 17


def to_onnx(
    net: Net, *, sample: Mapping[str, ArrayLike] | None = None, opset: int | None = None
) -> Net:
    """Return the net as ONNX, or list every operator and argument that does not convert.

    `sample` is one feed, which gives the inputs' dtypes and shapes; first axes may vary. Without
    it, an input converts if its readers fix its rank. `opset` is 13 or later, and 17 by default.
    A quantised output is its uint8 codes, with `Y_scale` and `Y_zero_point` in its metadata.

    >>> from pathlib import Path
    >>> _ = Path("predict_net.pbtxt").write_text('op { type: "Relu" input: "x" output: "y" }')
    >>> sample = {"x": np.float32([[-1, 2]])}
    >>> nw.caffe2.to_onnx(nw.caffe2.load("predict_net.pbtxt"), sample=sample).run(sample)["y"]
    array([[0., 2.]], dtype=float32)
    """
    require_caffe2(net, "it as it is")
    if sample is not None and not isinstance(sample, Mapping):
        raise ArgumentError(
            f"sample is a {type(sample).__name__}. Give a dict of arrays for {net.inputs}."
        )
    return convert(net.ir, _inputs.declared(net.ir, [] if sample is None else [sample], {}), opset)


@collector_paused()
def convert(model: ir.Model, inputs: _inputs.Declared, opset: int | None) -> Net:
    if (opset := _DEFAULT_OPSET if opset is None else opset) not in _OPSETS:
        raise ArgumentError(f"opset is {opset!r}. Choose from {_OPSETS[0]} to {_OPSETS[-1]}.")
    if not model.graph.outputs:
        raise ConversionError("the net has no output. Choose one with net.expose.")
    graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=model.graph.name or "caffe2")
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    result = ir.Model(graph, ir_version=version, producer_name="netwright")
    job = _Conversion(model.graph, inputs, result)
    needed = ancestors(model.graph.outputs)
    for node in model.graph:
        # The predict net's other operators count: they may change what its next run reads.
        if not ((step := step_of(node)) and step.is_init) or not needed.isdisjoint(node.outputs):
            job.lower(node)
    for node in _writes_through_aliases(model.graph):
        job.problems["a write to a blob that an Alias shares with another"].append(name_of(node))
    job.refuse([name for name, (_, dims) in inputs.items() if dims is None])
    job.finish(model.graph)
    prune(result)
    storage.add_files(result, storage.files_of(model))
    try:
        graph_internal.verify(result)
    except GraphError as error:
        raise ConversionError(
            f"the net does not convert with these inputs or this opset. {error} Check the "
            "sample's dtypes and shapes."
        ) from None
    return Net(result)


class _Conversion:
    def __init__(self, source: ir.Graph, inputs: _inputs.Declared, result: ir.Model) -> None:
        values = {name_of(value): value for value in values_of(source)}
        self.g = g = Emitter(result, values)
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.known: dict[ir.Value, ir.Value | Quantised] = {}
        for name, (dtype, dims) in inputs.items():
            if dims is not None:
                fed = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(dims))
                g.graph.inputs.append(self.known.setdefault(values[name], fed))  # type: ignore[arg-type]
        for name, value in source.initializers.items():
            if name not in inputs:
                assert value.const_value is not None
                self.known[value] = weight = g.constant(_as_utf8(name, value.const_value))
                weight.name = name
                step = step_of(value)
                if step and step.op and step.op.type.startswith("Int8"):
                    self.known[value] = _quantised(name, weight, value.metadata_props)
        self.carried = {
            blob.blob
            for value in values.values()
            if is_state(value)
            and (step := step_of(value.producer() or value))
            and step.is_init
            and value.name not in inputs
            and (blob := blob_of(value))
        }

    def lower(self, node: ir.Node) -> None:
        kind = node.op_type
        operator = OPERATORS.get(kind)
        if operator is None:
            problems = [_unknown(kind)]
        else:
            problems = [f"{kind} with {problem}" for problem in operator.problems(node)]
            blobs = [blob.blob for value in node.outputs if (blob := blob_of(value))]
            if (step := step_of(node)) and not step.is_init and not self.carried.isdisjoint(blobs):
                problems.append(f"{kind} that updates a weight for the next run")
            if not problems and all(value in self.known for value in reads(node)):
                try:
                    self._lower(node)
                except UnsupportedError as error:
                    problems.append(f"{kind} with {error}")
        for problem in problems:
            self.problems[problem].append(name_of(node))

    def _lower(self, node: ir.Node) -> None:
        g = self.g
        kind = node.op_type
        inputs = [self.known[value] for value in reads(node)]
        is_int8 = kind.startswith("Int8") and kind != "Int8Quantize"
        if any(isinstance(value, Quantised) != is_int8 for value in inputs):
            raise UnsupportedError("an input of unknown scale" if is_int8 else "an Int8 input")
        arguments = {name: item.value for name, item in node.attributes.items()}
        engine = step.op.engine if (step := step_of(node)) and step.op else ""
        call = Call(kind, arguments, [is_used(value) for value in node.outputs], str(engine))
        g.stem = name_of(node.outputs[0]) if node.outputs else kind
        g.nodes.clear()
        lowered = OPERATORS[kind].lower(g, call, *inputs)
        results = [lowered] if isinstance(lowered, ir.Value | Quantised) else lowered
        if any(call.wanted[len(results) :]):
            raise UnsupportedError("a side output that is in use")
        made = {value for new in g.nodes.values() for value in new.outputs}
        for value, result in zip(node.outputs, results, strict=False):
            if result is not None:
                codes = result.codes if isinstance(result, Quantised) else result
                if codes not in made:
                    result = codes = g.Identity(codes)
                made.discard(codes)
                codes.name = value.name
                self.known[value] = result

    def refuse(self, shapeless: Sequence[str]) -> None:
        lines = [
            f"  {plain(problem)}: {plain(repr(nodes[0]))}"
            + (f" and {count_text(len(nodes) - 1, 'other node')}" if nodes[1:] else "")
            for problem, nodes in self.problems.items()
        ]
        if lines:
            lines.insert(0, "the net cannot be converted, because of")
            lines.append(
                "If the inputs' shapes and the opset are right, replace or remove those nodes, or "
                "leave them out with `netwright cut`."
            )
        if shapeless:
            lines.append(
                f"Caffe2's files do not say what shape {list(shapeless)} have. Give a sample, "
                "or on the command line --samples or --shape."
            )
        if lines:
            raise ConversionError("\n".join(lines))

    def finish(self, source: ir.Graph) -> None:
        graph = self.g.graph
        for value in source.outputs:
            if isinstance(result := self.known[value], Quantised):
                result.codes.metadata_props["Y_scale"] = repr(result.scale)
                result.codes.metadata_props["Y_zero_point"] = str(result.zero_point)
                result = result.codes
            graph.outputs.append(result)
        for node in graph:
            node.name = ""


def _writes_through_aliases(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the operators that also change another blob, which is still needed."""
    places = {node: place for place, node in enumerate(graph)}
    sharing: dict[object, list[ir.Value]] = {}
    for node in graph:
        if node.op_type == "Alias":
            for source, alias in zip(reads(node), node.outputs, strict=False):
                sharing[_home(alias)] = sharing.setdefault(_home(source), [source])
                sharing[_home(alias)].append(alias)
            continue
        written = [*map(_home, node.outputs)]
        others = (v for home in written for v in sharing.get(home, ()) if _home(v) not in written)
        if any(
            value.is_graph_output() or any(places[n] > places[node] for n in value.consumers())
            for value in others
        ):
            yield node


def _home(value: ir.Value) -> object:
    return blob.blob if (blob := blob_of(value)) else value


def _quantised(name: str, codes: ir.Value, notes: Mapping[str, str]) -> Quantised:
    scale = notes.get("Y_scale", "1")
    zero = notes.get("Y_zero_point", "0")
    try:
        return Quantised(codes, float(scale), int(float(zero)))
    except (ValueError, OverflowError):
        raise ConversionError(
            f"the weight {name!r} has Y_scale {plain(scale)} and Y_zero_point {plain(zero)}, where "
            "each must be one number. The init net may be damaged; export it again."
        ) from None


def _as_utf8(name: str, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """ONNX strings are UTF-8, and ONNX Runtime cannot return others to Python."""
    if not isinstance(tensor, ir.StringTensor):
        return tensor
    before = list(tensor.string_data())
    after = [item.decode(errors="backslashreplace").encode() for item in before]
    if after != before:
        warnings.warn(
            f"{name!r} has strings that are not UTF-8, which ONNX requires. Their stray bytes are "
            "now spelt out, as in \\xff. To choose otherwise, use net.set_weight first.",
            stacklevel=5,
        )
    return ir.StringTensor(after, shape=tensor.shape)


def _unknown(kind: str) -> str:
    if kind.endswith("Fill") and "Given" not in kind:
        return f"operator {kind} (random weights: is this the init net from before training?)"
    return f"operator {kind}"
