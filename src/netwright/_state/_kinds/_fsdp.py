"""The gradients that FSDP2 accumulates on each rank while their synchronisation is off."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from netwright._private.torch.dtensors import local_of
from netwright._private.torch.fsdp import (
    FSDP_GROUP_STATE,
    fsdp_groups,
    gathered_mesh,
    unreduced_gradients,
)
from netwright._state import _dtensors
from netwright._state._entries import RESERVED
from netwright._state._inventory import Inventory
from netwright._state._kinds._kind import Kind, mean_of
from netwright._state._restart import Restart

_REDUCED = FSDP_GROUP_STATE[-1]  # under HSDP, the sum over one replica's ranks


class Fsdp(Kind):
    name = f"{RESERVED}.fsdp"

    def read(self, held: Inventory) -> dict[str, object]:
        groups = dict(_groups(held))
        gradients = {}
        layouts = {}
        for group in groups.values():
            for parameter, gradient in unreduced_gradients(group):
                name = held.names[id(parameter)]
                gradients[name] = local_of(gradient)
                if _dtensors.is_dtensor(gradient):  # of tensor parallelism
                    layouts[name] = _dtensors.sharding_of(gradient)
        states = {
            name: {key: getattr(group, key) for key in FSDP_GROUP_STATE}
            for name, group in groups.items()
        }
        return {"groups": states, "gradients": gradients, "layouts": layouts} if groups else {}

    def merge(self, own: Any, ranks: Sequence[Any]) -> Any:
        return own | {"gradients": mean_of([each["gradients"] for each in ranks])}

    def check(self, held: Inventory, saved: Any, restart: Restart) -> None:
        is_reduced = any(state[_REDUCED] is not None for state in saved.get("groups", {}).values())
        if restart.is_resized and (is_reduced or saved.get("layouts")):
            raise restart.refusal(
                "it was saved within an accumulation, whose gradients only the same mesh can use. "
                f"Resume on {restart.saved.about['world_size']} ranks until the optimizer steps."
            )

    def write(self, held: Inventory, saved: Any, restart: Restart) -> None:
        names = {id(held.tensors.get(name)): name for name in saved.get("gradients", ())}
        for place, group in _groups(held):
            for key, value in saved.get("groups", {}).get(place, {}).items():
                setattr(group, key, value)
            for member in group.fsdp_params:
                parameter = member.sharded_param
                if (name := names.pop(id(parameter), None)) is None:
                    continue
                gradient = saved["gradients"][name].to(parameter.device)
                if (layout := saved["layouts"].get(name)) is not None:
                    mesh = gathered_mesh(member)
                    placements = _dtensors.recorded_placements(layout, parameter)
                    gradient = _dtensors.joined(gradient, parameter.shape, mesh, placements)
                member.unsharded_accumulated_grad = gradient
        for name in names.values():  # the model is under FSDP2 no more
            if (parameter := held.tensors.get(name)) is not None:
                parameter.grad = saved["gradients"][name].to(parameter)


def reshard(held: Inventory) -> bool:
    """Give the modules back their sharded parameters, and say whether there are any such."""
    groups = [group for _, group in _groups(held)]
    for group in groups:
        group.reshard()
    return bool(groups)


def _groups(held: Inventory) -> Iterator[tuple[str, Any]]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, module in held.modules.items():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            yield from ((f"{name}.{n}", g) for n, g in enumerate(fsdp_groups(module)))
