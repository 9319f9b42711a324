"""A model as `accumulate` sees it: plain, or under DDP or FSDP2 with their sums switched off."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from netwright._private.torch.compiler import compile_by_shape_alone
from netwright._private.torch.fsdp import FsdpGroup
from netwright._private.torch.modules import parameter_slots
from netwright.errors import ArgumentError
from netwright.parallel._group import Group
from netwright.parallel._shares import world_size
from netwright.parallel._tree import Gradients, as_leaf


def is_sharded(tensor: Tensor) -> bool:
    """Recognise a DTensor without the second that importing its class takes."""
    return hasattr(tensor, "device_mesh")


class Model:
    """The parameters of a module during one step. `stack` puts its wrappers back as they were."""

    def __init__(self, root: nn.Module, stack: ExitStack) -> None:
        compile_by_shape_alone(stack)
        self.modules = dict(root.named_modules())
        self.kinds = {*map(type, self.modules.values())}
        fsdp = sys.modules.get("torch.distributed.fsdp")
        wrappers = DistributedDataParallel, *([fsdp.FSDPModule] if fsdp else [])
        self._units: list[Any] = []
        for module in self.modules.values():
            if isinstance(module, wrappers):
                self._silence(module, stack)

        owned = (p for module in self.modules.values() for p in parameter_slots(module).values())
        self.parameters = [*{id(p): p for p in owned if p is not None}.values()]
        self.keys = {id(parameter): key for key, parameter in enumerate(self.parameters)}
        self._groups = {
            group: [self.keys[id(parameter)] for parameter in group.parameters()]
            for unit in self._units
            for group in FsdpGroup.all_of(unit)
        }
        for group in self._groups:
            group.stop_reducing(stack)

    def _silence(self, wrapper: Any, stack: ExitStack) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            stack.enter_context(wrapper.no_sync())
            stack.callback(setattr, wrapper, "static_graph", wrapper.static_graph)
            wrapper.static_graph = False
            wrapper.require_forward_param_sync = False  # of buffers, from rank 0
        else:
            self._units.append(wrapper)
            wrapper.reshard()  # a forward pass with no backward leaves the root gathered
            stack.callback(wrapper.reshard)

    def name(self, parameter: Tensor) -> str:
        owned = self.modules[""].named_parameters()
        return next((name for name, found in owned if found is parameter), "a parameter")

    def stay_gathered(self, stack: ExitStack) -> None:
        """Gather FSDP2's parameters now, for a round in which some ranks have no micro-batch."""
        for unit in self._units:
            unit.unshard()
            stack.callback(unit.reshard)
        for group in self._groups:
            group.stop_resharding(stack)

    def take_own_gradients(self) -> Gradients:
        """Remove and return each `.grad`."""
        gradients = {}
        for key, parameter in enumerate(self.parameters):
            if (gradient := parameter.grad) is not None:
                gradients[key] = gradient
                parameter.grad = None
        return gradients

    def take_gradients(self) -> Gradients:
        """Remove and return what a micro-batch gave, each at its parameter's full size."""
        gradients = self.take_own_gradients()
        for group, keys in self._groups.items():
            for key, gradient in zip(keys, group.take_gradients(), strict=True):
                if gradient is not None:
                    parameter = self.parameters[key]
                    gradients[key] = gradient.to(parameter.device, parameter.dtype)
        for key, gradient in gradients.items():
            if type(gradient) is not Tensor and is_sharded(gradient):
                raise ArgumentError(
                    f"nw.accumulate: {self.name(self.parameters[key])} is tensor parallel, so its "
                    "sums depend on the number of ranks. Use DDP or FSDP2, or drop micro_batches."
                )
            if gradient.is_sparse:
                gradients[key] = as_leaf(gradient)
        return gradients

    def check(self, group: Group) -> None:
        """Refuse, on all ranks, a model that cannot give the same bits on any number of them."""
        facts = group.each(self._facts)
        for rank, found in enumerate(facts):
            for name in [*facts[0], *found]:
                if found.get(name) != facts[0].get(name):
                    raise ArgumentError(
                        f"nw.accumulate: {name} is not the same on ranks 0 and {rank}. Build the "
                        "model under one torch.manual_seed on all ranks, or wrap it in DDP. "
                        "Start without gradients, and give all ranks the same OMP_NUM_THREADS."
                    )

    def _facts(self) -> dict[str, object]:
        facts: dict[str, object] = {"the number of threads": torch.get_num_threads()}
        for path, module in self.modules.items():
            if cause := _obstacle(module):
                raise ArgumentError(f"nw.accumulate: {path or 'the model'} {cause}")
            if world_size() > 1:
                tensors = *module.named_parameters(path, False), *module.named_buffers(path, False)
                facts |= {name: _digest(tensor) for name, tensor in tensors}
        if world_size() > 1:
            held = self.modules[""].named_parameters()
            facts |= {f"{name}.grad": _digest(p.grad) for name, p in held if p.grad is not None}
        return facts


def _obstacle(module: nn.Module) -> str | None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if isinstance(module, nn.SyncBatchNorm) and module.training:
        return (
            "is a SyncBatchNorm, whose statistics depend on the number of ranks. Use BatchNorm, "
            "whose statistics are those of one micro-batch on any number."
        )
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        return "is under FullyShardedDataParallel. Use FSDP2 (fully_shard) or DDP."
    if any(map(nn.parameter.is_lazy, [*module.parameters(False), *module.buffers(False)])):
        return "is a lazy module with no weights yet. Call the model once before training."
    sizes = [p.device_mesh.size() for p in module.parameters(False) if is_sharded(p)]  # type: ignore[attr-defined]
    if isinstance(module, DistributedDataParallel):
        sizes.append(dist.get_world_size(module.process_group))
    if set(sizes) - {world_size()}:
        return (
            f"spans {min(sizes)} of the {world_size()} ranks, but micro-batches are spread over "
            "all of them. Wrap it over the default process group."
        )
    return None


def _digest(tensor: Tensor) -> object:
    if is_sharded(tensor):
        return tensor.shape
    values = tensor.detach().cpu()
    if values.layout is not torch.strided:
        values = values.to_sparse().coalesce().values()
    return xxhash.xxh3_64_intdigest(values.contiguous().view(-1).view(torch.uint8).numpy().data)
