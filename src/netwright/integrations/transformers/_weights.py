"""Every weight of a Trainer's models in its checkpoint, and none of them twice.

`save_pretrained` renames and regroups weights, and peft leaves some out. So the archive names each
tensor as the model does. Where a file in the folder has the same bytes, it refers to that. Of a
frozen weight under an adapter, or in a second pretrained model, it keeps only a digest: the script
builds it again.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from netwright._private.transformers import is_pretrained, load_stock_weights
from netwright._state._internal import RunState, Saved, digest, state_dict
from netwright.archive._internal import Piece, Sharded
from netwright.errors import CheckpointError

AS_BUILT = "as_built"  # the archive's key for the digests, by entry and then by the tensor's name
Digests = dict[str, str]


class Weights:
    """The modules among a run's entries. Make it before anything is restored."""

    def __init__(self, state: RunState, trainer: transformers.Trainer) -> None:
        self._state = state
        self._modules: dict[str, nn.Module] = {
            name: trainer.accelerator.unwrap_model(entry.root, keep_torch_compile=False)
            for name, entry in state.entries.items()
            if isinstance(entry.root, nn.Module)
        }
        self._built = {
            name: {key: _fingerprint(tensor) for key, tensor in self._rebuilt(name, tensors)}
            for name, tensors in self.now().items()
        }

    def now(self) -> dict[str, Any]:
        """Return the modules' state dicts."""
        return {name: state_dict(module) for name, module in self._modules.items()}

    def thinned(self, folder: str) -> dict[str, object]:
        """Return the archive's keys for the modules, given the files that are in `folder`."""
        states = self.now()  # only now, since peft's saving runs a prompt encoder, which may move
        in_files = _tensors_in(folder)
        trained = {n for n, t in self._state.inventory().tensors.items() if t.requires_grad}
        as_built: dict[str, Digests] = {name: {} for name in states}
        keys: dict[str, Any] = {AS_BUILT: as_built}
        for name, tensors in states.items():
            keys[name] = copy(tensors)
            for key, tensor in tensors.items():
                found = _fingerprint(tensor) if isinstance(tensor, torch.Tensor) else ""
                if found in in_files:
                    keys[name][key] = in_files[found]
                elif found == self._built[name].get(key) and f"{name}.{key}" not in trained:
                    as_built[name][key] = found
                    del keys[name][key]
        return keys

    def changed(self, left_out: Digests, name: str, *, since_start: bool = False) -> list[str]:
        """Name a module's tensors that a checkpoint left out, and whose values here are others."""
        own = self.now()[name] if since_start else {}
        found = self._built[name] | {key: _fingerprint(own[key]) for key in own.keys() & left_out}
        return [key for key in left_out if found.get(key) != left_out[key]]

    def load(self, name: str, tensors: Mapping[str, Any]) -> None:
        """Give a module the tensors that a checkpoint stores, and leave it the rest."""
        saved = Saved.of("The best checkpoint", {name: self.now()[name] | tensors}, None, 1)
        self._state.load_entries(saved, [name])

    def _rebuilt(self, name: str, tensors: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors that the script may be expected to build alike at every start."""
        module = self._modules[name]
        is_second = name != "model" and isinstance(module, transformers.PreTrainedModel)
        if not (is_second or _has_adapter(module)):
            return
        parameters = self._state.inventory().tensors
        is_loaded = any(map(is_pretrained, module.parameters()))
        for key, tensor in tensors.items():
            own = parameters.get(f"{name}.{key}")
            # A layer that the pretrained file lacked was drawn at random.
            is_float = type(own) is nn.Parameter and own.is_floating_point()
            is_drawn = is_loaded and own is not None and is_float and not is_pretrained(own)
            if isinstance(tensor, torch.Tensor) and not is_drawn:
                yield key, tensor


def load_from_files(trainer: transformers.Trainer, folder: str) -> list[str]:
    """Load the model from what `save_pretrained` wrote. Name the trained weights that it lacks."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    in_files = _tensors_in(folder)
    names = {piece.key for sharded in in_files.values() for piece in sharded.pieces}
    try:
        if not isinstance(model, transformers.PreTrainedModel):
            load_stock_weights(trainer, folder)
        elif _has_adapter(model):
            _load_added_adapter(model, folder)
        elif names <= model.state_dict().keys():
            load_stock_weights(trainer, folder)
        else:  # only Transformers knows how it renamed them
            converted = type(model).from_pretrained(folder, config=copy(model.config), dtype="auto")
            model.load_state_dict(converted.state_dict())
    except Exception as error:
        raise CheckpointError(
            f"{folder}: its weights do not fit the model: {error}\n"
            "Build the model as the saved run did, or choose another output_dir."
        ) from error
    trained = model.named_parameters() if _has_adapter(model) and in_files else ()
    return [name for name, p in trained if p.requires_grad and _fingerprint(p) not in in_files]


def _load_added_adapter(model: Any, folder: str) -> None:
    """Load what `add_adapter` put in a model, which the stock Trainer cannot."""
    import peft

    stored = peft.load_peft_weights(folder, "cpu")
    tensors = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
    peft.set_peft_model_state_dict(model, tensors, model.active_adapters()[0])


def _has_adapter(module: nn.Module) -> bool:
    return bool(getattr(module, "peft_config", None))


def _fingerprint(tensor: torch.Tensor) -> str:
    """Spell a tensor's type, shape and bytes. Those of a quantised class cannot be read."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return f"{tensor.dtype} {[*tensor.shape]} {digest(tensor) if is_plain else 'unread'}"


def _tensors_in(folder: str) -> dict[str, Sharded]:
    """Find the tensors in the files that the stock code wrote, by their fingerprints."""
    found = {}
    for path in sorted(Path(folder).rglob("*model*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(key)
                shape = [*tensor.shape]
                piece = Piece(path.relative_to(folder).as_posix(), key, [0] * len(shape), shape)
                dtype = str(tensor.dtype).removeprefix("torch.")
                if tensor.numel():
                    found[_fingerprint(tensor)] = Sharded(dtype, shape, [piece])
    return found
