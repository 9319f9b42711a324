"""State that a module keeps between calls, which a graph cannot hold.

A tensor is state if a call writes it and the outputs depend on what it held before. One that is
only written, such as a saved attention map, or only filled once, such as a cache, is not.
"""

import copy
import dataclasses
import inspect
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.modules.lazy import LazyModuleMixin

from netwright._onnx.walk import ancestors, name_of
from netwright._private.torch.export import pytree
from netwright._private.torch.tensors import times_written
from netwright.errors import ExportError
from netwright.exporter._capture._torch._evaluation import full_precision

_BOOKKEEPING = set(vars(nn.Module()))


def stateful(cause: str) -> ExportError:
    return ExportError(
        f"the module keeps state between calls, which an ONNX file cannot: {cause}. Make forward "
        "take the state as an argument and return the new one, or change it only in training."
    )


@contextmanager
def preserving(module: nn.Module) -> Iterator[None]:
    """Put back, in place, the layers' attributes, their containers and all but parameters."""
    saved = [(container, copy.copy(container)) for _, container in containers(module)]
    tensors = [(t, t.clone()) for _, t in _tensors(module) if t.layout == torch.strided]
    try:
        yield
    finally:
        for container, content in saved:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                tensor.data = values


def takes(call: nn.Module, batch: Sequence[Tensor]) -> bool:
    """Say whether a call succeeds. The module and the batch are left as they were."""
    try:
        with preserving(call), full_precision():
            call(*map(torch.clone, batch))
    except Exception:
        return False
    return True


def classes(module: nn.Module) -> set[type]:
    """Return the classes of a module's layers, and their bases, but for torch's own."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    return {kind for kind in kinds if not kind.__module__.startswith("torch.")}


def global_scopes(module: nn.Module) -> list[dict[str, Any]]:
    """Return the global names of each `forward` of those classes."""
    forwards = filter(None, (vars(kind).get("forward") for kind in classes(module)))
    return [getattr(inspect.unwrap(forward), "__globals__", {}) for forward in forwards]


def _scopes(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the attributes of each layer, and those of the user's own objects that it holds."""
    for prefix, layer in module.named_modules():
        if not isinstance(layer, LazyModuleMixin):
            yield prefix, vars(layer)
            for name, item in vars(layer).items():
                if isinstance(getattr(item, "__dict__", None), dict) and _is_own(item):
                    yield f"{prefix}.{name}", vars(item)


def _is_own(item: object) -> bool:
    """Tell the user's objects from a library's, such as a logger, which other threads may use."""
    home = type(item).__module__
    is_installed = "-packages" in str(getattr(sys.modules.get(home), "__file__", ""))
    is_library = is_installed or home.partition(".")[0] in sys.stdlib_module_names
    return not is_library or isinstance(item, SimpleNamespace) or dataclasses.is_dataclass(item)


def containers(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, scope in _scopes(module):
        yield prefix, scope
        for name, item in scope.items():
            if type(item) in (dict, defaultdict, Counter, list, deque):
                yield f"{prefix}.{name}", item


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers and the other tensors that layers hold, but no parameter."""
    yield from module.named_buffers(remove_duplicate=False)
    for prefix, scope in _scopes(module):
        for name in scope.keys() - _BOOKKEEPING:
            for leaf in pytree.tree_leaves(scope[name]):
                if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
                    yield f"{prefix}.{name}", leaf


class Writes:
    """The tensors that a traced call replaces or changes in place."""

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        before = [(name, t, times_written(t)) for name, t in _tensors(module)]
        yield
        after = {(name, id(t), times_written(t)) for name, t in _tensors(module)}
        self._written = [(n, t) for n, t, version in before if (n, id(t), version) not in after]

    def refuse_state(self, model: ir.Model, program: ExportedProgram) -> None:
        """Needs: the model as torch exported it, with each tensor under its name."""
        # To copy into a tensor reads its shape and its type, but not its values.
        shapes = {node.outputs[0] for node in model.graph.all_nodes() if node.op_type == "Shape"}
        read = set(map(name_of, ancestors(model.graph.outputs, stop=shapes)))
        state = read & set(program.graph_signature.buffers_to_mutate.values())
        for name, tensor in self._written:
            aliases = (key for key, held in program.constants.items() if held is tensor)
            if not read.isdisjoint([name, *aliases]):
                state.add(name)
        if names := sorted(repr(name.removeprefix("module.")) for name in state):
            raise stateful(f"forward reads and then writes {', '.join(names[:4])}")
