"""The parameters, buffers and layers that modules gain during a run."""

import warnings
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from netwright._state._objects._modules import tensors_of

Added = dict[str, dict[str, bool]]  # by module and name: whether a tensor is a parameter


class Growth:
    """Remembers which tensors each module had when the run began."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._start = {place: {*tensors_of(module)} for place, module in modules.items()}
        self._has_warned = False

    def added(self, modules: Mapping[str, nn.Module]) -> Added:
        """Return the new tensors that a restart can register by itself, and warn of the others."""
        now = {place: tensors_of(module) for place, module in modules.items()}
        uses = Counter(id(tensor) for tensors in now.values() for tensor in tensors.values())
        found: Added = {}
        for place, tensors in now.items():
            if (built := self._start.get(place)) is None:
                if place.rpartition(".")[0] in self._start and modules[place].state_dict():
                    self._warn(f"added {place}")
                continue
            unmasked = (name.removesuffix("_orig") for name in tensors)
            if not built <= {*tensors, *unmasked}:  # a hook computes what was a tensor
                self._warn(f"taken tensors out of {place}")
            if not built < tensors.keys():
                continue
            for name, tensor in tensors.items():
                if name in built:
                    continue
                if uses[id(tensor)] == 1 and type(tensor) in (torch.Tensor, nn.Parameter):
                    found.setdefault(place, {})[name] = isinstance(tensor, nn.Parameter)
                else:
                    self._warn(f"added {place}.{name}")
        return found

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            warnings.warn(
                f"The run has {what}, which a restart cannot repeat. Its checkpoints resume only "
                "if the script does so before the run begins.",
                stacklevel=2,
            )
        self._has_warned = True
