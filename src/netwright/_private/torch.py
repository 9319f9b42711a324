"""The private names of PyTorch. Those of heavy modules are imported where they are used."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import timedelta
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils.data import dataloader

from netwright.errors import ArgumentError

NAMES: list[str] = []

# Ranks

NAMES += [
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroup._device_types",
    "torch.distributed:ProcessGroupGloo._Options._timeout",
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch:_foreach_div_",
    "torch:_foreach_mul_",
    "torch:_foreach_norm",
    "torch:Tensor._version",
    "torch.nn:Module._parameters",
    "torch.nn:Module._buffers",
    "torch.nn:Module._non_persistent_buffers_set",
    "torch.nn:Module._forward_pre_hooks",
    "torch.nn.modules.batchnorm:_NormBase",
    "torch.nn.utils.parametrizations:_SpectralNorm",
    "torch._dynamo.config:optimize_ddp",
    "torch._dynamo.config:automatic_dynamic_shapes",
    "torch._dynamo.config:recompile_limit",
    "torch._dynamo.config:accumulated_recompile_limit",
    "torch._dynamo.config:fail_on_recompile_limit_hit",
    "torch.distributed.fsdp:FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.reduce_grads",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.fsdp_params",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.reshard",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._module_info",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._unsharded_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.unsharded_accumulated_grad",
]

add_each = torch._foreach_add_
copy_each = torch._foreach_copy_
divide_each = torch._foreach_div_
multiply_each = torch._foreach_mul_
NormLayer = nn.modules.batchnorm._NormBase
# Counts the in-place operations on a tensor, but for those through `.data`.
times_written: Callable[[torch.Tensor], int] = attrgetter("_version")


def own_parameters(module: nn.Module) -> Iterable[nn.Parameter | None]:
    """Like `parameters(recurse=False)`, at a tenth of the cost."""
    return module._parameters.values()


def persistent_buffers(module: nn.Module) -> list[str]:
    """Name a module's own buffers that its state dict has."""
    passing = module._non_persistent_buffers_set
    return [n for n, value in module._buffers.items() if value is not None and n not in passing]


def power_iteration_buffers(module: nn.Module) -> list[str]:
    """Name the buffers in which either of torch's spectral norms keeps its singular vectors."""
    if isinstance(module, nn.utils.parametrizations._SpectralNorm):
        return ["_u", "_v"]
    hooks = (h for h in module._forward_pre_hooks.values() if isinstance(h, SpectralNorm))
    return [hook.name + suffix for hook in hooks for suffix in ("_u", "_v")]


def compile_by_shape_alone(stack: ExitStack) -> None:
    """Have `torch.compile` choose kernels by their input's shapes, until `stack` is closed.

    By default they also depend on DDP's buckets, and on the shapes that a process has met: it
    turns to symbolic shapes at the second, and to eager mode at the ninth.
    """
    if (config := sys.modules.get("torch._dynamo.config")) is None:
        return
    settings = {
        "optimize_ddp": False,
        "automatic_dynamic_shapes": False,
        "recompile_limit": config.accumulated_recompile_limit,
        "fail_on_recompile_limit_hit": not config.suppress_errors,
    }
    for name, value in settings.items():
        stack.callback(setattr, config, name, getattr(config, name))
        setattr(config, name, value)


class FsdpGroup:
    """Parameters that FSDP2 gathers together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @classmethod
    def all_of(cls, module: Any) -> list["FsdpGroup"]:
        return [*map(cls, module._get_fsdp_state()._fsdp_param_groups)]

    def parameters(self) -> list[nn.Parameter]:
        """Return them as their modules hold them now."""
        places = (member._module_info for member in self._group.fsdp_params)
        return [getattr(place.module, place.param_name) for place in places]

    def take_gradients(self) -> Iterator[torch.Tensor | None]:
        """Remove and yield the gradient of each gathered parameter."""
        for member in self._group.fsdp_params:
            gradient = member.unsharded_accumulated_grad
            member.unsharded_accumulated_grad = None
            if (gathered := getattr(member, "_unsharded_param", None)) is not None:
                gradient = gathered.grad if gradient is None else gradient
                gathered.grad = None
            yield gradient

    def stop_reducing(self, stack: ExitStack) -> None:
        stack.callback(setattr, self._group, "reduce_grads", self._group.reduce_grads)
        self._group.reduce_grads = False

    def stop_resharding(self, stack: ExitStack) -> None:
        stack.callback(vars(self._group).pop, "reshard", None)
        self._group.reshard = lambda: None


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Return the timeout that a process group was made with."""
    backends = (group._get_backend(device) for device in group._device_types)
    options = (getattr(backend, "options", None) for backend in backends)
    return max((option._timeout for option in options if option is not None), default=None)


# The state of a run

NAMES += [
    "torch.nn:Module._modules",
    "torch.nn:Module._metadata",
    "torch:Tensor._indices",
    "torch:Tensor._values",
    "torch.optim:Optimizer._optimizer_load_state_dict_post_hooks",
    "torch._dynamo.eval_frame:OptimizedModule._orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:"
    "ActivationWrapper._checkpoint_wrapped_module",
    "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",
    "torch.distributed.fsdp._common_utils:FSDP_FLATTENED",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.all_reduce_grads",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup._partial_reduce_output",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam._unsharded_dtensor_spec",
    "torch.nn.parallel:DistributedDataParallel._has_rebuilt_buckets",
    "torch.nn.parallel:DistributedDataParallel._build_params_for_reducer",
    "torch.distributed:Reducer._rebuild_buckets",
    "torch.distributed:Reducer._push_all_rebuilt_params",
    "torch.nn.parallel:DistributedDataParallel._get_ddp_logging_data",
]

# Under these names `torch.compile` and `checkpoint_wrapper` hold the module that they wrap.
WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
VERSIONS = "_metadata"  # the attribute of a state dict that has its modules' versions
FSDP_GROUP_STATE = "reduce_grads", "all_reduce_grads", "_partial_reduce_output"


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def passing_buffers(module: nn.Module) -> set[str]:
    """Name a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a COO tensor's indices and values, also if it is not coalesced."""
    return tensor._indices(), tensor._values()


def takes_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether an optimizer has run its base class's `__init__`, which wrappers skip."""
    return hasattr(optimizer, "_optimizer_load_state_dict_post_hooks")


def is_flattened(parameter: torch.Tensor) -> bool:
    """Recognise a parameter of the older FullyShardedDataParallel."""
    return getattr(parameter, "_fsdp_flattened", False)


def local_box(shape: torch.Size, mesh: Any, placements: Any) -> tuple[Any, Any]:
    """Return the sizes and offsets of this rank's part of a DTensor."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(shape, mesh, placements)


def fsdp_groups(module: Any) -> list[Any]:
    """Return FSDP2's own records of a module's parameter groups."""
    return [group._group for group in FsdpGroup.all_of(module)]


def unreduced_gradients(group: Any) -> Iterator[tuple[nn.Parameter, torch.Tensor]]:
    """Yield each sharded parameter with the whole gradient that this rank has not sent yet."""
    for member in group.fsdp_params:
        gradient = member.unsharded_accumulated_grad
        if gradient is None and hasattr(member, "_unsharded_param"):
            gradient = member._unsharded_param.grad
        if gradient is not None:
            yield member.sharded_param, gradient


def gathered_mesh(member: Any) -> Any:
    """Return the mesh of tensor parallelism, over which a gathered parameter is still split."""
    return member._unsharded_dtensor_spec.mesh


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


# Checking a script

NAMES += [
    f"torch.utils.data.dataloader:_BaseDataLoaderIter.{name}"
    for name in ("_num_yielded", "_dataset", "_index_sampler", "_num_workers")
]

LoaderIterator = dataloader._BaseDataLoaderIter


def batches_given(iterator: LoaderIterator) -> int:
    """Count the batches of a pass over a DataLoader, or return 0 if it has given its last."""
    given: int = getattr(iterator, "_num_yielded", 0)
    order = getattr(iterator, "_index_sampler", None)
    with suppress(TypeError):  # a stream's has no length
        return given % max(1, len(order))  # type: ignore[arg-type]
    return given


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Say whether a scaler is enabled and has been given a loss."""
    return getattr(scaler, "_scale", None) is not None


def source_of(iterator: LoaderIterator) -> tuple[object, object, int]:
    """Return the dataset, the sampler of batches and the number of workers of a pass."""
    return iterator._dataset, iterator._index_sampler, iterator._num_workers


# Archives

NAMES += [
    "torch:_make_per_tensor_quantized_tensor",
    "torch:_make_per_channel_quantized_tensor",
    "torch:Tensor._neg_view",
]


def quantized(values: torch.Tensor, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    """Make a quantised tensor from its integers, with no rounding."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._neg_view()


# Loading data

NAMES += [
    "torch.utils.data._utils.pin_memory:pin_memory",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._index_queues",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._shutdown_workers",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._worker_result_queue",
]


def pinned(batch: object) -> object:
    """Return a batch with its tensors in pinned memory, as a DataLoader would."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def queues_of(batches: Any) -> list[object]:
    """Return the queues to and from the workers of a DataLoader's iterator."""
    return [batches._index_queues, batches._worker_result_queue]


def stop_workers(batches: Any) -> None:
    """Stop the workers of a DataLoader's iterator, and wait for them."""
    batches._shutdown_workers()


# Sharded embeddings

NAMES += [
    "torch.distributed.tensor:DTensor._local_tensor",
    "torch.distributed.tensor:DTensor._spec",
    "torch.distributed._composable.contract:REGISTRY_KEY",
    "torch.distributed.tensor.placement_types:_StridedShard._split_tensor",
]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def sharded_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a DTensor laid out as `like`, of which this rank has `local`, which may be sparse."""
    plain, sparse = _dtensor_classes()
    if not local.is_sparse:
        return cast(torch.Tensor, plain(local, like._spec, requires_grad=False))
    # Made around a sparse tensor, it would claim to be sparse, and autograd would look inside.
    tensor = sparse(like._local_tensor.detach(), like._spec, requires_grad=False)
    tensor._local_tensor = local
    return cast(torch.Tensor, tensor)


def forbid_norms(gradient: torch.Tensor | None) -> None:
    """Have PyTorch's norms refuse a dense DTensor, since they round by how it is split."""
    if type(gradient) is _dtensor_classes()[0] and dist.get_world_size() > 1:
        gradient.__class__ = _gradient_class()


@functools.cache
def _gradient_class() -> Any:
    from torch.distributed.tensor import DTensor

    norms = torch.ops.aten.linalg_vector_norm, torch.ops.aten._foreach_norm

    class AveragedGradient(DTensor):
        __slots__ = ()

        @classmethod
        def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
            if func.overloadpacket in norms:
                raise ArgumentError(
                    "PyTorch's norm of a sharded gradient depends on the number of ranks. After "
                    "nw.accumulate, clip with nw.clip_grad_norm_. To only read a norm, pass that "
                    "max_norm=math.inf, or take it of grad.full_tensor()."
                )
            return super().__torch_dispatch__(func, *args, **kwargs)  # type: ignore[no-untyped-call]

    return AveragedGradient


@functools.cache
def _dtensor_classes() -> tuple[Any, Any]:
    from torch.distributed.tensor import DTensor

    class SparseDTensor(DTensor):
        """PyTorch's own methods fail where the local tensor is sparse."""

        is_sparse = True

        def _values(self) -> torch.Tensor:  # a GradScaler then looks for infs on all ranks
            return sharded_like(self._local_tensor._values(), self)

        def coalesce(self) -> NoReturn:
            raise ArgumentError(
                "PyTorch's sparse optimizers cannot update a sharded table. Use SparseAdam or "
                "SparseAdagrad from nw.embedding."
            )

        def to_local(self, **_: Any) -> torch.Tensor:
            return self._local_tensor

        def full_tensor(self, **_: Any) -> torch.Tensor:
            return cast(DTensor, sharded_like(self._local_tensor.to_dense(), self)).full_tensor()

    return DTensor, SparseDTensor


def hide_from_fsdp(module: nn.Module) -> None:
    """Make `fully_shard` of a parent leave this module alone, as it does a replicated one."""
    from torch.distributed._composable.contract import REGISTRY_KEY

    setattr(module, REGISTRY_KEY, {"replicate": None})


def strided_rows(tensor: Any) -> range | None:
    """Return the rows that this rank holds of a DTensor that `round_robin` splits, else None."""
    from torch.distributed.tensor.placement_types import _StridedShard

    placement, *others = tensor.placements
    if others or not isinstance(placement, _StridedShard) or placement.dim:
        return None
    size = tensor.shape[0]
    period = -(-size // int(placement.split_factor))
    rank = tensor.device_mesh.get_local_rank()
    if period > tensor.device_mesh.size():
        return None
    return range(rank, size if rank < period else rank, period)


def round_robin(size: int, ranks: int) -> Any:
    """Return the placement that deals `size` rows to the ranks in turn."""
    return _round_robin_class()(0, split_factor=-(-size // ranks))


@functools.cache
def _round_robin_class() -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    class RoundRobin(_StridedShard):
        """Splits as PyTorch's does, which makes a tensor of each row on the way."""

        def _split_tensor(self, tensor: torch.Tensor, num_chunks: int, **options: bool) -> Any:
            period = -(-len(tensor) // int(self.split_factor))
            if self.dim or period > num_chunks or options.get("with_padding", True):
                return super()._split_tensor(tensor, num_chunks, **options)
            ends = [None] * period + [0] * (num_chunks - period)
            return [tensor[rank:end:period].contiguous() for rank, end in enumerate(ends)], []

        def __reduce__(self) -> tuple[Any, ...]:
            return functools.partial(_StridedShard, split_factor=self.split_factor), (self.dim,)

    return RoundRobin


# Embeddings

NAMES += [
    "torch:Tensor._values",
    "torch:Tensor._indices",
    "torch:Tensor._coalesced_",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:_C._will_engine_execute_node",
    "torch:_C._current_graph_task_id",
    "torch:_C._autograd._profiler_enabled",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._get_dispatch_mode",
    "torch:_C._TorchDispatchModeKey",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback",
    "torch._dynamo.eval_frame:skip_code",
    "torch.autograd:Variable._execution_engine",
    "torch.autograd.forward_ad:_current_level",
    "torch.nn:Module._forward_hooks",
    "torch.nn:Module._forward_pre_hooks",
    "torch.nn:Module._backward_hooks",
    "torch.nn:Module._backward_pre_hooks",
    "torch.nn.parallel:DistributedDataParallel._active_ddp_module",
    "torch.optim:Optimizer._optimizer_step_pre_hooks",
    "torch.optim:Optimizer._optimizer_step_post_hooks",
    "torch.optim.optimizer:_global_optimizer_pre_hooks",
    "torch.optim.optimizer:_global_optimizer_post_hooks",
]

# The public ones refuse a sparse tensor that is not marked as coalesced.
sparse_values = torch.Tensor._values
sparse_indices = torch.Tensor._indices
set_coalesced = torch.Tensor._coalesced_

after_backward = torch.autograd.Variable._execution_engine.queue_callback
current_backward = torch._C._current_graph_task_id
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
is_profiled = torch._C._autograd._profiler_enabled

_TRACING = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Like `torch.compiler.disable`, whose wrapper takes as long as a small kernel."""
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
    from torch._dynamo.eval_frame import skip_code

    disabled = torch.compiler.disable(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    skip_code(call.__code__)
    return cast(_Function, functools.wraps(function)(call))


def is_recorded() -> bool:
    """Say whether an exporter, a tracer or a function transform needs PyTorch's own operators."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING)):
        return True
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or torch.jit.is_tracing() or torch.autograd.forward_ad._current_level >= 0


def is_inside_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Say whether a hook needs the gradient. One that only counts passes sets `needs_grad`."""
    hooks = tensor._post_accumulate_grad_hooks
    is_needed = hooks and any(getattr(hook, "needs_grad", True) for hook in hooks.values())
    return bool(is_needed or tensor._backward_hooks)


def step_is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether a hook or the profiler waits for the optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or is_profiled())


def bare_weights(modules: Iterable[Any], kind: Any) -> list[torch.Tensor] | None:
    """Return the modules' weights, if calling each would run `kind.forward` and nothing else."""
    weights = []
    for module in modules:
        if type(module) is not kind or "weight" not in module._parameters:
            return None
        forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
        if forward or module._backward_hooks or module._backward_pre_hooks:
            return None
        weights.append(module._parameters["weight"])
    return weights


# Export

NAMES += [
    "torch:_check",
    "torch:_pack_padded_sequence",
    "torch:_pad_packed_sequence",
    "torch.nn.modules.transformer:_detect_is_causal_mask",
    "torch.onnx._constants:ONNX_MAX_OPSET",
    "torch.onnx._internal.exporter._registration:ONNXRegistry.from_torchlib",
    "torch.utils._pytree:tree_flatten_with_path",
    "torch._dynamo:OptimizedModule._orig_mod",
    "torch.fx.experimental.sym_node:SymNode.expr",
    "torch.fx.experimental.sym_node:SymNode.shape_env",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.get_axioms",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.var_to_range",
]

pytree = _pytree
assume: Callable[[bool], None] = torch._check
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
CAUSAL_MASK_TEST = "_detect_is_causal_mask"  # in torch.nn.modules.transformer


def newest_opset() -> int:
    from torch.onnx._constants import ONNX_MAX_OPSET

    return ONNX_MAX_OPSET


@functools.cache
def cached_translations() -> tuple[object, str, object]:
    """Return arguments for `setattr`, after which exports share a registry of translations.

    Building one is half the time of a small export. Translations that are passed in stay in it.
    """
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any of DDP, DataParallel and `torch.compile`."""
    from torch._dynamo import OptimizedModule

    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if isinstance(module, OptimizedModule) else module


def formula(number: Any) -> Any:
    """Return a traced size, or a comparison of sizes, as an expression of SymPy."""
    import sympy

    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def assumptions(sizes: Iterable[Any]) -> list[Any]:
    """Return the guards of the trace that these sizes come from, as conditions of SymPy."""
    import sympy

    shapes = next((size.node.shape_env for size in sizes if not isinstance(size, int)), None)
    if shapes is None:
        return []
    guards = list(shapes.get_axioms())
    for symbol, bounds in shapes.var_to_range.items():  # a guard on one size only narrows these
        guards += [sympy.Eq(symbol, bounds.lower)] if bounds.lower == bounds.upper else []
        guards += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        guards += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return guards
