"""A module and its sample batches, seen as ONNX sees them: named tensors in, named tensors out."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from netwright._private.torch.export import pytree
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._torch._evaluation import full_precision, widen

_PACKED = (
    "a PackedSequence, whose layout a graph cannot hold. Take and return the padded batch and its "
    "lengths, and call pack_padded_sequence and pad_packed_sequence inside forward."
)


class FlatCall(nn.Module):
    """Calls `module` with the structure of `batch`, taking and returning only tensors.

    Whatever in the batch is not a tensor, such as a flag, is fixed at its value there.
    """

    def __init__(
        self,
        module: nn.Module,
        signature: inspect.Signature,
        batch: object,
        input_names: Sequence[str] | None,
    ) -> None:
        super().__init__()
        self.module = module
        self.notes: list[str] = []
        self._signature = signature
        self._given_names = list(input_names or ())
        self._device = next(module.parameters(), torch.empty(0)).device
        self._leaves, self._structure, names = self._flatten(batch, "samples[0]")
        if not names:
            raise ArgumentError(
                "samples[0] holds no tensor. Give the tensors that forward takes, alone or in "
                "tuples, lists or dicts; tensors inside other objects are not seen."
            )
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
        return [
            widen(leaf.detach()).to(self._device) for leaf in leaves if isinstance(leaf, Tensor)
        ]

    def feeds(self, tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
        return {n: t.numpy(force=True) for n, t in zip(self.input_names, tensors, strict=True)}

    def arrays(self, tensors: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """Return the outputs that a graph has to match."""
        with full_precision():
            outputs = self._outputs([tensor.clone() for tensor in tensors])
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    def _outputs(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Call the module, and name the tensors that it returns."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        call = self._signature.bind_partial()
        call.arguments.update(pytree.tree_unflatten(leaves, self._structure))
        return dict(self._named_tensors(self.module(*call.args, **call.kwargs), ""))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # Without the copy, an input that is returned loses its name, and a float16 amax its dtype.
        return tuple(map(torch.clone, self._outputs(tensors).values()))

    def _flatten(self, batch: object, where: str) -> tuple[list[object], Any, list[str]]:
        arguments = pytree.tree_map_only(np.ndarray, torch.tensor, self._bind(batch, where))
        placed, structure = pytree.tree_flatten_with_path(arguments)
        names = [self._name(path) for path, leaf in placed if isinstance(leaf, Tensor)]
        return [leaf for _, leaf in placed], structure, names

    def _bind(self, batch: object, where: str) -> dict[str, object]:
        parameters = self._signature.parameters
        if any(map(_is_packed, pytree.tree_leaves(batch, _is_packed))):
            raise ArgumentError(f"{where} holds {_PACKED}")
        args = []
        kwargs = {}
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

    def _named_tensors(self, value: object, name: str) -> Iterator[tuple[str, Tensor]]:
        if value is None:
            return
        if isinstance(value, Tensor):
            yield name or "output", widen(value)
            return
        if "transformers" in sys.modules and isinstance(value, sys.modules["transformers"].Cache):
            self.notes = [
                "the file has no key-value cache; nw.integrations.transformers.export writes one"
            ]
            return
        for key, field in _fields(value, name).items():
            is_unnamed = not name and isinstance(key, int) and not isinstance(value, Mapping)
            prefix = "output" if is_unnamed else name
            yield from self._named_tensors(field, f"{prefix}_{key}" if prefix else str(key))


def _fields(value: object, name: str) -> Mapping[object, object]:
    if _is_packed(value):
        raise ExportError(f"the module returns {_PACKED}")
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        keys = value._asdict() if hasattr(value, "_asdict") else range(len(value))
        return dict(zip(keys, value, strict=True))
    raise ExportError(
        f"the module returns {name or 'its output'} as a {type(value).__name__}, which a graph "
        "cannot. Return tensors, alone or in tuples, lists, dicts or dataclasses."
    )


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


def _is_packed(value: object) -> bool:
    return isinstance(value, PackedSequence)


def _plain(argument: object) -> object:
    """Open a mapping that torch cannot look into, such as a tokenizer's result."""
    if isinstance(argument, Mapping) and not isinstance(argument, dict):
        return dict(argument)
    return argument


def _constants(leaves: Sequence[object]) -> dict[int, object]:
    return {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
