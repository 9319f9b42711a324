"""Lightning's checkpoint files as archives."""

import os
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem

from netwright._io.files import StrPath
from netwright._io.storage import is_url, locate
from netwright.archive import load, save
from netwright.errors import ArgumentError


class ArchiveIO(CheckpointIO):
    """A plugin that writes checkpoints with `nw.save`: atomic, checksummed and free of pickle."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        """Write a checkpoint to a path or an fsspec URL."""
        if storage_options is not None:
            raise ArgumentError(
                "ArchiveIO takes no storage_options. Configure the store through fsspec or its "
                "environment variables."
            )
        if not is_url(place := locate(path)):
            os.makedirs(os.path.dirname(place) or ".", exist_ok=True)
        save(checkpoint, place)

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint onto a device, by default the CPU. No code in it ever runs."""
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        checkpoint: dict[str, Any] = load(path, device=device)
        return checkpoint

    def remove_checkpoint(self, path: StrPath) -> None:
        """Delete a checkpoint if it exists."""
        if (filesystem := get_filesystem(place := os.fspath(path))).exists(place):
            filesystem.rm(place)
