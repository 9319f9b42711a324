"""A module and its sample batches, seen as ONNX sees them: named tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._torch._bags import LooplessBags


class FlatCall(nn.Module):
    """Calls `module` with the structure of `batch`, taking and returning only tensors.

    Whatever in the batch is not a tensor, such as a flag, is fixed at its value there.
    """

    def __init__(self, module: nn.Module, batch: object, input_names: Sequence[str] | None) -> None:
        super().__init__()
        self.module = module
        self._signature = inspect.signature(module.forward)
        self._given_names = list(input_names or ())
        self._device = next(module.parameters(), torch.empty(0)).device
        self._leaves, self._structure, names = self._flatten(batch, "samples[0]")
        if not names:
            raise ArgumentError("samples[0] holds no tensor. Give the tensors that forward takes.")
        self.input_names = choose_names(input_names, names, "input_names")

    def tensors(self, batch: object, where: str) -> list[Tensor]:
        """Return a batch's tensors in input order, if it is built like the first batch."""
        leaves, structure, names = self._flatten(batch, where)
        if structure != self._structure or _constants(leaves) != _constants(self._leaves):
            raise ArgumentError(
                f"{where} has the tensors {names} and the constants {_constants(leaves)}, but "
                f"samples[0] has {self.input_names} and {_constants(self._leaves)}. "
                "Give every batch the same arguments, and whatever varies as a tensor."
            )
        return [leaf.detach().to(self._device) for leaf in leaves if isinstance(leaf, Tensor)]

    def outputs(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Call the module, and name the tensors that it returns."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        call = self._signature.bind_partial()
        call.arguments.update(pytree.tree_unflatten(leaves, self._structure))
        return dict(_named_tensors(self.module(*call.args, **call.kwargs), ""))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with LooplessBags():
            outputs = self.outputs(tensors).values()
        # An input that is returned as it is would lose its name to the output.
        return tuple(t.clone() if any(t is given for given in tensors) else t for t in outputs)

    def _flatten(self, batch: object, where: str) -> tuple[list[Any], pytree.TreeSpec, list[str]]:
        arguments = pytree.tree_map_only(np.ndarray, torch.tensor, self._bind(batch, where))
        placed, structure = pytree.tree_flatten_with_path(arguments)
        names = [self._name(path) for path, leaf in placed if isinstance(leaf, Tensor)]
        return [leaf for _, leaf in placed], structure, names

    def _bind(self, batch: object, where: str) -> dict[str, Any]:
        parameters = self._signature.parameters
        args, kwargs = [], {}
        if not isinstance(batch, Mapping):
            args = list(batch) if isinstance(batch, tuple | list) else [batch]
        elif set(batch) == set(self._given_names) and not set(batch) <= set(parameters):
            args = [batch[name] for name in self._given_names]
        else:
            kwargs = dict(sorted(batch.items()))
        try:
            call = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"{where} does not fit {type(self.module).__name__}.forward"
                f"({', '.join(parameters)}): {error}. A batch holds the arguments of forward, as "
                "a tuple or a dict by name, and no labels."
            ) from None
        if "use_cache" in parameters:  # Transformers' cache is an object, which no graph returns
            call.arguments.setdefault("use_cache", False)
        return {name: _plain(call.arguments[name]) for name in parameters if name in call.arguments}

    def _name(self, path: Sequence[Any]) -> str:
        parts = [str(dataclasses.astuple(key)[0]) for key in path]
        packed = self._signature.parameters[parts[0]].kind is inspect.Parameter.VAR_KEYWORD
        return "_".join(parts[1:] if packed else parts)


def choose_names(given: Sequence[str] | None, found: list[str], argument: str) -> list[str]:
    """Return the user's names if there are any, one for each tensor found."""
    if given is None:
        return found
    if isinstance(given, str) or len(given) != len(found) or len(set(given)) != len(found):
        raise ArgumentError(
            f"{argument} is {given!r}, but the module has {len(found)}: {found}. "
            "Give a list with a different name for each."
        )
    return list(given)


def _plain(argument: Any) -> Any:
    """Open a mapping that torch cannot look into, such as a tokenizer's result."""
    opaque = isinstance(argument, Mapping) and not isinstance(argument, dict)
    return dict(argument) if opaque else argument


def _constants(leaves: Sequence[Any]) -> dict[int, Any]:
    return {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if value is None:
        return
    if isinstance(value, Tensor):
        yield name or "output", value
        return
    if isinstance(value, Mapping):
        fields = dict(value)
    elif dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        fields = value._asdict()
    elif isinstance(value, tuple | list):
        fields, name = dict(enumerate(value)), name or "output"
    else:
        raise ExportError(
            f"the module returns {name or 'its output'} as a {type(value).__name__}, which a graph "
            "cannot. Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    for key, field in fields.items():
        yield from _named_tensors(field, f"{name}_{key}" if name else str(key))
