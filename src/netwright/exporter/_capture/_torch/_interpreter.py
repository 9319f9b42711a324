"""Run TorchScript as Python, operator by operator, so that tracing sees its sizes and guards."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netwright.errors import ExportError

# What works on sizes, lists and tuples, by the name of its node. A size stays a symbolic number.
_PLAIN: dict[str, Callable[..., Any]] = {
    "size": lambda tensor, *axis: tensor.size(*axis) if axis else list(tensor.shape),
    "len": lambda items: items.shape[0] if isinstance(items, Tensor) else len(items),
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(["ListUnpack", "TupleUnpack", "unchecked_cast"], lambda item: item),
    **dict.fromkeys(["NumToTensor", "Int", "ScalarImplicit"], lambda number: number),
    **dict.fromkeys(["TupleIndex", "__getitem__"], operator.getitem),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "append": list.append,
    "dim": Tensor.dim,
    "Bool": bool,
    "Uninitialized": lambda: None,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name) for name in ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "add": lambda a, b, alpha=1: a + b if alpha == 1 else a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "floordiv": operator.floordiv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}


class Interpreted(nn.Module):
    """Stands in for a `ScriptModule`, and holds its tensors under the same names."""

    def __init__(self, script: nn.Module) -> None:
        super().__init__()
        for name, weight in script.named_parameters(recurse=False):
            self.register_parameter(name, weight)
        for name, buffer in script.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        for name, layer in script.named_children():
            self.add_module(name, Interpreted(layer))
        self.training = False
        self._script: Callable[[], Any] = lambda: script  # as an attribute, it would become a layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_script" not in vars(self):
                raise
            return getattr(self._script(), name)

    def forward(self, *args: object, **kwargs: object) -> object:
        method: Any = self._script().forward
        rest = method.schema.arguments[1 + len(args) :]
        given = [self, *args, *(kwargs.get(item.name, item.default_value) for item in rest)]
        return _run(method.inlined_graph, given, {})[0]


def _run(block: Any, arguments: Sequence[object], values: dict[int, Any]) -> list[Any]:
    values |= zip((value.unique() for value in block.inputs()), arguments, strict=True)
    for node in block.nodes():
        outputs = [value.unique() for value in node.outputs()]
        result = _step(node, [values[value.unique()] for value in node.inputs()], values)
        is_several = len(outputs) > 1 or node.kind().endswith(("Unpack", "::If", "::Loop"))
        values |= zip(outputs, result if is_several else [result], strict=False)
    return [values[value.unique()] for value in block.outputs()]


def _step(node: Any, inputs: list[Any], values: dict[int, Any]) -> Any:
    space, name = node.kind().split("::")
    match name:
        case "Constant":
            return (
                None if node.output().type().kind() == "FunctionType" else node.output().toIValue()
            )
        case "GetAttr":
            return getattr(inputs[0], node.s("name"))
        case "SetAttr":
            return setattr(inputs[0], node.s("name"), inputs[1])
        case "If":
            return _run(list(node.blocks())[0 if inputs[0] else 1], [], values)
        case "Loop":
            count, goes_on, *carried = inputs
            for step in range(count):
                if not goes_on:
                    break
                goes_on, *carried = _run(next(node.blocks()), [step, *carried], values)
            return carried
        case "dtype" | "device":
            return getattr(inputs[0], name)
    if name in _PLAIN:
        return _PLAIN[name](*inputs)
    if name in _ON_NUMBERS and not any(isinstance(item, Tensor) and item.ndim for item in inputs):
        return _ON_NUMBERS[name](*inputs)
    if space == "prim":
        raise ExportError(f"the module's TorchScript has {node.kind()}, which cannot be traced.")
    schema = torch.parse_schema(node.schema())
    function = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    named = {
        a.name: item for a, item in zip(schema.arguments, inputs, strict=False) if a.kwarg_only
    }
    return function(*inputs[: len(inputs) - len(named)], **named)
