"""The buckets and the forward pass of DistributedDataParallel."""

from typing import Any

import torch
from torch import nn

NAMES = [
    "torch.nn.parallel:DistributedDataParallel._has_rebuilt_buckets",
    "torch.nn.parallel:DistributedDataParallel._build_params_for_reducer",
    "torch.distributed:Reducer._rebuild_buckets",
    "torch.distributed:Reducer._push_all_rebuilt_params",
    "torch.nn.parallel:DistributedDataParallel._get_ddp_logging_data",
    "torch.nn.parallel:DistributedDataParallel._active_ddp_module",
]


def is_inside_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def settle_buckets(ddp: Any) -> bool:
    """Let DDP regroup its gradients now if it is about to, and say whether it ever has."""
    ddp._has_rebuilt_buckets = ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets()
    return bool(ddp._has_rebuilt_buckets)


def queue_all_buckets(ddp: Any) -> None:
    """Make DDP's next regrouping follow the order in which the parameters were declared."""
    ddp.reducer._push_all_rebuilt_params()


def bucket_order(ddp: Any) -> list[int]:
    """Return the numbers of `reduced_parameters` in the order of the regrouped buckets."""
    if not ddp._get_ddp_logging_data().get("has_rebuilt_buckets"):
        ddp.logger.set_runtime_stats_and_log()  # as its next forward pass would
    buckets = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return [*map(int, buckets.replace(",", " ").split())]


def reduced_parameters(ddp: Any) -> list[tuple[torch.Tensor, bool]]:
    """Return the parameters whose gradients DDP averages, and whether those are sparse."""
    return [*zip(*ddp._build_params_for_reducer(), strict=True)]
