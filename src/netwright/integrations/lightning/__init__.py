"""Exact resume and pickle-free checkpoints for Lightning."""

from netwright._extras import needs_extra

with needs_extra("netwright.integrations.lightning"):
    from netwright.integrations.lightning._callback import ExactResume
    from netwright.integrations.lightning._io import ArchiveIO, load_from_checkpoint

__all__ = ["ArchiveIO", "ExactResume", "load_from_checkpoint"]
