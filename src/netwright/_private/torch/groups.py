"""The settings of a process group."""

from datetime import timedelta

import torch.distributed as dist

NAMES = [
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroup._device_types",
    "torch.distributed:ProcessGroupGloo._Options._timeout",
]


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Return the timeout that a process group was made with."""
    backends = (group._get_backend(device) for device in group._device_types)
    options = (getattr(backend, "options", None) for backend in backends)
    return max((option._timeout for option in options if option is not None), default=None)
