"""The parameter groups and gradients of FSDP."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

NAMES = [
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.reduce_grads",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.fsdp_params",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.reshard",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._module_info",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._unsharded_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.unsharded_accumulated_grad",
    "torch.distributed.fsdp._common_utils:FSDP_FLATTENED",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.all_reduce_grads",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup._partial_reduce_output",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._unsharded_dtensor_spec",
    "torch.distributed._composable.contract:REGISTRY_KEY",
]

FSDP_GROUP_STATE = "reduce_grads", "all_reduce_grads", "_partial_reduce_output"


class FsdpGroup:
    """Parameters that FSDP2 gathers together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @classmethod
    def all_of(cls, module: Any) -> list["FsdpGroup"]:
        return [*map(cls, module._get_fsdp_state()._fsdp_param_groups)]

    def parameters(self) -> list[nn.Parameter]:
        """Return them as their modules hold them now."""
        places = (member._module_info for member in self._group.fsdp_params)
        return [getattr(place.module, place.param_name) for place in places]

    def take_gradients(self) -> Iterator[torch.Tensor | None]:
        """Remove and yield the gradient of each gathered parameter."""
        for member in self._group.fsdp_params:
            gradient = member.unsharded_accumulated_grad
            member.unsharded_accumulated_grad = None
            if (gathered := getattr(member, "_unsharded_param", None)) is not None:
                gradient = gathered.grad if gradient is None else gradient
                gathered.grad = None
            yield gradient

    def stop_reducing(self, stack: ExitStack) -> None:
        stack.callback(setattr, self._group, "reduce_grads", self._group.reduce_grads)
        self._group.reduce_grads = False

    def stop_resharding(self, stack: ExitStack) -> None:
        stack.callback(vars(self._group).pop, "reshard", None)
        self._group.reshard = lambda: None


def fsdp_groups(module: Any) -> list[Any]:
    """Return FSDP2's own records of a module's parameter groups."""
    return [group._group for group in FsdpGroup.all_of(module)]


def unreduced_gradients(group: Any) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Yield each sharded parameter with the whole gradient that this rank has not sent yet."""
    for member in group.fsdp_params:
        gradient = member.unsharded_accumulated_grad
        if gradient is None and hasattr(member, "_unsharded_param"):
            gradient = member._unsharded_param.grad
        if gradient is not None:
            yield member.sharded_param, gradient


def gathered_mesh(member: Any) -> Any:
    """Return the mesh of tensor parallelism, over which a gathered parameter is still split."""
    return member._unsharded_dtensor_spec.mesh


def is_flattened(parameter: torch.Tensor) -> bool:
    """Recognise a parameter of the older FullyShardedDataParallel."""
    return getattr(parameter, "_fsdp_flattened", False)


def hide_from_fsdp(module: nn.Module) -> None:
    """Make `fully_shard` of a parent leave this module alone, as it does a replicated one."""
    from torch.distributed._composable.contract import REGISTRY_KEY

    setattr(module, REGISTRY_KEY, {"replicate": None})
