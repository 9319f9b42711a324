"""State that a module keeps between calls, which a graph cannot hold.

A tensor is state if a call writes it and the outputs depend on what it held before. One that is
only written, such as a saved attention map, or only filled once, such as a cache, is not.
"""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.nn.modules.lazy import LazyModuleMixin

from netwright._onnx.walk import ancestors, name_of
from netwright._private import torch as private
from netwright.errors import ExportError


def stateful(cause: str) -> ExportError:
    return ExportError(
        f"the module keeps state between calls, which an ONNX file cannot: {cause}. Make forward "
        "take the state as an argument and return the new one, or stop it from changing."
    )


@contextmanager
def preserving(module: nn.Module) -> Iterator[None]:
    """Put back, in place, the layers' attributes, their containers and all but parameters."""
    layers = [vars(layer) for layer in module.modules() if not isinstance(layer, LazyModuleMixin)]
    inner = [
        item for layer in layers for item in layer.values() if type(item) in (dict, list, deque)
    ]
    containers = [(container, copy.copy(container)) for container in (*layers, *inner)]
    tensors = [(t, t.clone()) for _, t in _tensors(module) if t.layout == torch.strided]
    try:
        yield
    finally:
        for container, content in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                tensor.data = values


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers and the other tensors that layers hold, but no parameter."""
    yield from module.named_buffers("module", remove_duplicate=False)
    for prefix, layer in module.named_modules(prefix="module"):
        for name, item in vars(layer).items():
            if name not in _BOOKKEEPING:
                for leaf in private.pytree.tree_leaves(item):
                    if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
                        yield f"{prefix}.{name}", leaf


_BOOKKEEPING = set(vars(nn.Module()))


class Writes:
    """The tensors that a traced call replaces or changes in place."""

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        before = [(name, t, private.times_written(t)) for name, t in _tensors(module)]
        yield
        after = {(name, id(t), private.times_written(t)) for name, t in _tensors(module)}
        self._written = [(n, t) for n, t, version in before if (n, id(t), version) not in after]

    def refuse_state(self, model: ir.Model, program: ExportedProgram) -> None:
        """Needs: the model as torch exported it, with each tensor under its name."""
        # To copy into a tensor reads its shape and its type, but not its values.
        nodes = model.graph.all_nodes()
        shapes = {node.outputs[0] for node in nodes if node.op_type == "Shape"}
        read = {name_of(value) for value in ancestors(model.graph.outputs, stop=shapes)}
        written = {name: name for name in program.graph_signature.buffers_to_mutate.values()}
        for name, tensor in self._written:
            written[name] = name
            written |= {key: name for key, held in program.constants.items() if held is tensor}
        if state := sorted(
            {name.removeprefix("module.") for k, name in written.items() if k in read}
        ):
            raise stateful(f"forward reads and then writes {', '.join(map(repr, state[:4]))}")
