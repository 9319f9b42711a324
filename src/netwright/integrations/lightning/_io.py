"""Lightning's checkpoint files as archives."""

import os
import sys
import time
from typing import Any, TypeVar, cast
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.core import saving

from netwright._io.files import StrPath
from netwright._io.storage import is_url, locate, remove, split
from netwright.archive import save
from netwright.checkpoint._internal import substitute, walk
from netwright.errors import ArgumentError
from netwright.integrations._log import log, log_saved
from netwright.store import load
from netwright.store._internal import SharedBase

Module = TypeVar("Module", bound=pl.LightningModule | pl.LightningDataModule)

# Configs are stored as plain dicts and lists, and this key says where and what they were.
_CONFIGS = "netwright.configs"
_TYPE_KEYS = "hparams_type", "datamodule_hparams_type"


class ArchiveIO(CheckpointIO):
    """A plugin that writes checkpoints with `nw.save`: atomic, checksummed and free of pickle.

    Args:
        incremental: Store only what differs from a `base-ID.safetensors` in the same folder, which
            the plugin writes, renews and removes. Copy the folder, not a single file.

    >>> plugin = nw.integrations.lightning.ArchiveIO()  # for pl.Trainer(plugins=[plugin])
    >>> plugin.save_checkpoint({"epoch": 3}, "last.ckpt")
    >>> nw.load("last.ckpt", key="epoch")
    3
    """

    _bases: SharedBase | None = None
    _resumed_from: StrPath | None = None

    def __init__(self, *, incremental: bool = False) -> None:
        self._bases = SharedBase() if incremental else None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        """Write a checkpoint to a path or an fsspec URL."""
        if storage_options is not None:
            raise ArgumentError(
                "ArchiveIO takes no storage_options. Configure the store through fsspec or its "
                "environment variables."
            )
        began = time.monotonic()
        if not is_url(place := locate(path)):
            os.makedirs(os.path.dirname(place) or ".", exist_ok=True)
        if self._bases is None:
            save(_with_plain_configs(checkpoint), place)
        else:
            self._bases.save(_with_plain_configs(checkpoint), place, after=self._resumed_from)
        log_saved(place, began)

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint onto a device, by default the CPU. No code in it ever runs."""
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        checkpoint: dict[str, Any] = load(path, device=device)
        self._resumed_from = path
        if isinstance(checkpoint, dict) and _CONFIGS in checkpoint:
            checkpoint = _with_configs(checkpoint)
        return checkpoint

    def remove_checkpoint(self, path: StrPath) -> None:
        """Delete a checkpoint if it exists."""
        remove(place := locate(path))
        if self._bases is not None:
            self._bases.collect(split(place)[0])
        log.info("pruned %s", place)


def load_from_checkpoint(cls: type[Module], path: StrPath, **kwargs: Any) -> Module:
    """Return `cls.load_from_checkpoint(path, **kwargs)` for a file that `ArchiveIO` wrote.

    Lightning's own method bypasses plugins. The module is on the CPU unless `map_location` names
    another device.

    >>> from lightning.pytorch.demos import BoringModel
    >>> weights = BoringModel().state_dict()
    >>> nw.save({"state_dict": weights, "pytorch-lightning_version": "2.6.0"}, "last.ckpt")
    >>> model = nw.integrations.lightning.load_from_checkpoint(BoringModel, "last.ckpt")
    """
    with patch.object(saving, "pl_load", ArchiveIO().load_checkpoint):
        return cast(Module, cls.load_from_checkpoint(locate(path), **kwargs))


def _with_plain_configs(checkpoint: dict[str, Any]) -> object:
    omegaconf = sys.modules.get("omegaconf")
    plain: dict[int, object] = {}
    places = []
    for keys, value in walk(checkpoint):
        if omegaconf is not None and isinstance(value, omegaconf.Container):
            # A part of a config may refer to the rest, which is not stored.
            is_part = value._get_parent() is not None
            plain[id(value)] = omegaconf.OmegaConf.to_container(
                value, resolve=is_part, enum_to_str=True
            )
            places.append(("omegaconf", keys))
        elif type(value) is AttributeDict:
            plain[id(value)] = _without_attributes(value)
            places.append(("attributes", keys))
    if not places:
        return checkpoint
    typed = [key for key in _TYPE_KEYS if key in checkpoint]
    rest = {key: value for key, value in checkpoint.items() if key not in typed}
    return substitute(rest | {_CONFIGS: {"places": places, "typed": typed}}, plain)


def _without_attributes(value: object) -> object:
    if type(value) is AttributeDict:
        return {key: _without_attributes(item) for key, item in value.items()}
    return value


def _with_configs(checkpoint: dict[str, Any]) -> Any:
    about = checkpoint.pop(_CONFIGS)
    for kind, keys in reversed(about["places"]):  # the innermost first
        value: Any = dict(walk(checkpoint)).get(keys)
        if kind == "omegaconf":
            from omegaconf import OmegaConf

            config: Any = substitute(checkpoint, {id(value): OmegaConf.create(value)})
        else:
            config = substitute(checkpoint, {id(value): AttributeDict(value)})
        checkpoint = config
    for key in about["typed"]:
        checkpoint[key] = type(checkpoint[key.replace("hparams_type", "hyper_parameters")])
    return checkpoint
