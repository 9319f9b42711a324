"""Transformers and Accelerate: exact resume, pickle-free checkpoints, and export to the device."""

from netwright._extras import needs_extra

with needs_extra("netwright.integrations.transformers"):
    from netwright.integrations._accelerate import AcceleratorProgress
    from netwright.integrations._export import export
    from netwright.integrations._trainer import Trainer

__all__ = ["AcceleratorProgress", "Trainer", "export"]
