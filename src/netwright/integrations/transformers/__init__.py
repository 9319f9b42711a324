"""Transformers and Accelerate: exact resume, pickle-free checkpoints, and export to the device."""

from netwright._extras import needs_extra

with needs_extra("netwright.integrations.transformers"):
    from netwright.exporter._internal import export
    from netwright.integrations.transformers._accelerate import AcceleratorProgress
    from netwright.integrations.transformers._trainer import Trainer

__all__ = ["AcceleratorProgress", "Trainer", "export"]
