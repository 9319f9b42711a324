"""What each operator may be given. Anything else is refused, never guessed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from netwright._wording import count_text
from netwright.caffe2._lowering.emitter import Emitter

ORDER = ("NCHW", "NHWC")
FLAG = (0, 1)
# Layer builders put these on any operator. They tune memory or cuDNN, and no result.
_SURPLUS = {"use_cudnn", "cudnn_exhaustive_search", "exhaustive_search", "ws_nbytes_limit"}
_SURPLUS |= {"shared_buffer", "float16_compute", "deterministic", "cudnn_state", "algo", "order"}
_SURPLUS |= {"enable_tensor_core", "convolution_transform_strategy", "net_pos"}


class Quantised(NamedTuple):
    """An Int8 tensor, which stands for `scale * (codes - zero_point)`."""

    codes: ir.Value
    scale: float
    zero_point: int


@dataclass
class Call:
    """One operator being converted. `call["name"]` is an argument, and None if it is absent."""

    type: str
    arguments: Mapping[str, Any]
    wanted: Sequence[bool]  # for each output, whether anything needs it
    engine: str = ""

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def get(self, name: str, default: Any) -> Any:
        return self.arguments.get(name, default)

    def wants(self, output: int) -> bool:
        return any(self.wanted[output : output + 1])

    @property
    def is_nhwc(self) -> bool:
        return bool(self["order"] == "NHWC")


Result = ir.Value | Quantised
Lowered = Result | Sequence[Result | None]  # an operator's output, or several
Lower = Callable[..., Lowered]
_Lower = TypeVar("_Lower", bound=Lower)
# An argument's kind: int, float or str; list for integers; object for any; or the values allowed.
Kind = type | tuple[object, ...]
_KIND_NAMES = {int: "an integer", float: "a float", str: "a string", list: "a list of integers"}


@dataclass(frozen=True)
class Operator:
    lower: Lower  # takes an emitter, the call and its inputs; returns its outputs
    inputs: range
    arguments: Mapping[str, Kind]
    required: Sequence[str]

    def inputs_text(self) -> str:
        low, high = self.inputs[0], self.inputs[-1]
        return count_text(low, "input") if low == high else f"{low} to {high} inputs"

    def problems(self, node: ir.Node) -> Iterator[str]:
        if len(node.inputs) not in self.inputs:
            yield f"{count_text(len(node.inputs), 'input')}, where {self.inputs_text()} convert"
        for name in self.required:
            if name not in node.attributes:
                yield f"no argument {name!r}"
        for name, item in node.attributes.items():
            if (kind := self.arguments.get(name)) is None:
                if name not in _SURPLUS:
                    yield f"argument {name!r}"
            elif isinstance(kind, tuple):
                if item.value not in kind:
                    yield f"{name}={item.value!r:.40}, where {_choices(kind)} convert"
            elif not (
                item.type is ir.AttributeType.INTS if kind is list else isinstance(item.value, kind)
            ):
                yield f"{name}={item.value!r:.40}, which is not {_KIND_NAMES[kind]}"


def _choices(allowed: tuple[object, ...]) -> str:
    return f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 10 else str(list(allowed))


OPERATORS: dict[str, Operator] = {}


def lowers(
    types: str, inputs: int | tuple[int, int] = 1, /, *required: str, **arguments: Kind
) -> Callable[[_Lower], _Lower]:
    low, high = (inputs, inputs) if isinstance(inputs, int) else inputs

    def register(lower: _Lower) -> _Lower:
        for name in types.split():
            OPERATORS[name] = Operator(lower, range(low, high + 1), arguments, required)
        return lower

    return register


def in_nchw(g: Emitter, call: Call, x: ir.Value, apply: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Apply an ONNX operator in the call's layout. ONNX Runtime cancels adjacent transposes."""
    return g.channels_last(apply(g.channels_first(x))) if call.is_nhwc else apply(x)
