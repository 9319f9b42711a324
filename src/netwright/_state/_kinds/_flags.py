"""`requires_grad`, and the `train()` and `eval()` calls on single modules."""

from typing import Any

from netwright._state._inventory import Inventory
from netwright._state._kinds._kind import Kind
from netwright._state._restart import Restart
from netwright._state._saved import FLAGS


class Flags(Kind):
    name = FLAGS

    def __init__(self, held: Inventory) -> None:
        self._start = _flags(held)

    def read(self, held: Inventory) -> dict[str, object]:
        return {"start": self._start, "flags": _flags(held)}

    def write(self, held: Inventory, saved: Any, restart: Restart) -> None:
        def frozen(flags: Any) -> set[int]:
            return {id(held.tensors.get(name)) for name in flags["frozen"]}

        kept = {*restart.spared}
        # The script may have frozen another layer, or gained one. Then it is amended, or a fork.
        if restart.forked or restart.amend:
            kept |= frozen(saved["start"]) ^ frozen(self._start)
        still = frozen(saved["flags"])
        for tensor in held.distinct.values():
            wanted = id(tensor) not in still
            can_train = tensor.is_floating_point() or tensor.is_complex()
            if id(tensor) not in kept and tensor.requires_grad != wanted and can_train:
                tensor.requires_grad_(wanted)
        self._write_modes(held, saved, in_step=restart.saved.layout["in_step"])

    def _write_modes(self, held: Inventory, saved: Any, *, in_step: bool) -> None:
        """Outside a step, a whole model in evaluation mode is only being validated."""
        evaluating = set(saved["flags"]["evaluating"])
        for name in set(saved["start"]["evaluating"]) ^ evaluating:
            parts = name.split(".")
            outer = (".".join(parts[:stop]) for stop in range(1, len(parts) + 1))
            root = next((key for key in outer if key in held.modules), None)
            if name in held.modules and (in_step or root not in evaluating):
                held.modules[name].training = name not in evaluating


def _flags(held: Inventory) -> dict[str, list[str]]:
    return {
        "frozen": [name for name, tensor in held.distinct.items() if not tensor.requires_grad],
        "evaluating": [name for name, module in held.modules.items() if not module.training],
    }
