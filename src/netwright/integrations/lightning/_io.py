"""Lightning's checkpoint files as archives."""

import os
import pkgutil
import sys
from typing import Any, TypeVar, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities.data import AttributeDict

from netwright._io.files import StrPath
from netwright._io.kinds import kind_of
from netwright._io.storage import is_url, join, locate, split
from netwright._private.lightning import loading_with
from netwright._private.omegaconf import is_part
from netwright._state._internal import tree
from netwright.archive._internal import Snapshot, read_pickle
from netwright.errors import ArgumentError, CheckpointError
from netwright.integrations._stock_lightning import ADOPTED, KEY
from netwright.store import load
from netwright.store._internal import Contents, Directory, Retention, Writer

Module = TypeVar("Module", bound=pl.LightningModule | pl.LightningDataModule)

# Configs are stored as plain dicts and lists, and this key says where and what they were.
_CONFIGS = "netwright.configs"
_MAKERS = {
    "omegaconf": "omegaconf:OmegaConf.create",
    "attributes": "lightning.fabric.utilities:AttributeDict",
}
_OF_CLI = "lightning.pytorch.cli.instantiate_module"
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

    def __init__(self, *, incremental: bool = False) -> None:
        self._incremental = incremental
        self._writers: dict[str, Writer] = {}
        self._resumed_at: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_writers": {}}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        """Write a checkpoint to a path or an fsspec URL."""
        if storage_options is not None:
            raise ArgumentError(
                "ArchiveIO takes no storage_options. Configure the store through fsspec or its "
                "environment variables."
            )
        folder, name = split(locate(path))
        if not is_url(folder):
            os.makedirs(folder or ".", exist_ok=True)
        parts = {"archive": snapshot_of(checkpoint)}
        metrics = checkpoint.get(KEY, {}).get("metrics", {})
        contents = Contents(parts, checkpoint.get("global_step", 0), metrics=metrics)
        writer = self._writer_in(folder)
        writer.begin(name, contents, meanwhile=False)
        writer.wait()

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint onto a device, by default the CPU. No code in it ever runs."""
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        place = locate(path)
        if not is_url(place) and kind_of(place) == "pickle":
            return dict(_stock_checkpoint(place))
        checkpoint: dict[str, Any] = load(place, device=device)
        self._resumed_at = checkpoint.get("global_step")
        return _with_configs(checkpoint) if _CONFIGS in checkpoint else checkpoint

    def remove_checkpoint(self, path: StrPath) -> None:
        """Delete a checkpoint if it exists."""
        folder, name = split(locate(path))
        self._writer_in(folder).remove(name)

    def _writer_in(self, folder: str) -> Writer:
        directory = Directory(folder, "lightning")
        writer = Writer(
            directory, Retention(None), incremental=self._incremental, resumed_at=self._resumed_at
        )
        return self._writers.setdefault(directory.place, writer)


def load_from_checkpoint(cls: type[Module], path: StrPath, **kwargs: Any) -> Module:
    """Return `cls.load_from_checkpoint(path, **kwargs)` for a file that `ArchiveIO` wrote.

    Lightning's own method bypasses plugins. The module is on the CPU unless `map_location` names
    another device.

    >>> from lightning.pytorch.demos import BoringModel
    >>> weights = BoringModel().state_dict()
    >>> nw.save({"state_dict": weights, "pytorch-lightning_version": "2.6.0"}, "last.ckpt")
    >>> model = nw.integrations.lightning.load_from_checkpoint(BoringModel, "last.ckpt")
    """
    with loading_with(_load_without_imports):
        return cast(Module, cls.load_from_checkpoint(locate(path), **kwargs))


def _load_without_imports(path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Older releases of Lightning import and call whatever these two hyperparameters name."""
    checkpoint = ArchiveIO().load_checkpoint(path, *args, **kwargs)
    for key in "hyper_parameters", "datamodule_hyper_parameters":
        saved = checkpoint.get(key, {})
        module = str(saved.get("_class_path", "builtins.object")).rpartition(".")[0]
        if saved.get("_instantiator", _OF_CLI) != _OF_CLI or module not in sys.modules:
            raise CheckpointError(
                f"{path} names code to run, in _instantiator or _class_path of its {key}. Build "
                'the module yourself, and give it nw.load(path, key="state_dict").'
            )
    return checkpoint


def snapshot_of(checkpoint: dict[str, Any]) -> Snapshot:
    return Snapshot(_with_plain_configs(checkpoint))


def _stock_checkpoint(place: str) -> Any:
    """Read a pickle that an adopted run may still name, as its best."""
    folder = split(place)[0]
    if not os.path.exists(join(folder, ADOPTED)):
        raise CheckpointError(
            f"{place} is a pickle of Lightning's own plugin. To continue its run, call "
            f'`netwright adopt {folder or "."}` once, and pass ckpt_path="last".'
        )
    return read_pickle(place)


def _with_plain_configs(checkpoint: dict[str, Any]) -> object:
    omegaconf = sys.modules.get("omegaconf")
    plain: dict[int, object] = {}
    places = []
    for keys, value in tree.walk(checkpoint, _holds_no_config):
        if omegaconf is not None and isinstance(value, omegaconf.Container):
            # A part of a config may refer to the rest, which is not stored.
            plain[id(value)] = omegaconf.OmegaConf.to_container(
                value, resolve=is_part(value), enum_to_str=True
            )
            places.append(("omegaconf", keys))
        elif type(value) is AttributeDict:
            plain[id(value)] = _without_attributes(value)
            places.append(("attributes", keys))
    if not places:
        return checkpoint
    typed = [key for key in _TYPE_KEYS if key in checkpoint]
    rest = {key: value for key, value in checkpoint.items() if key not in typed}
    return tree.substitute(rest | {_CONFIGS: {"places": places, "typed": typed}}, plain)


def _holds_no_config(keys: tuple[object, ...], value: object) -> bool:
    is_moments = keys[:1] == ("optimizer_states",) and keys[2:] == ("state",)
    return is_moments or isinstance(value, torch.Tensor)


def _without_attributes(value: object) -> object:
    if type(value) is AttributeDict:
        return {key: _without_attributes(item) for key, item in value.items()}
    return value


def _with_configs(checkpoint: Any) -> Any:
    about = checkpoint.pop(_CONFIGS)
    for kind, keys in reversed(about["places"]):  # the innermost first
        plain = tree.at(checkpoint, keys)
        make = pkgutil.resolve_name(_MAKERS[kind])
        checkpoint = tree.substitute(checkpoint, {id(plain): make(plain)})
    for key in about["typed"]:
        checkpoint[key] = type(checkpoint[key.replace("hparams_type", "hyper_parameters")])
    return checkpoint
