"""Copies of the user's model to trace and to compare with. The model itself is never changed.

A copy is float32, on the CPU and in eval mode. It shares each weight that is all that already.
"""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from netwright._private import transformers as private
from netwright._private.torch.modules import unwrapped
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._transformers import _attention


def reference(model: nn.Module) -> PreTrainedModel:
    """Return what the files have to match: the model's own code, with its adapters unmerged."""
    base = _base(model)
    if getattr(base, "is_quantized", False):
        raise ExportError(
            "the model's weights are quantised already, in a form that only its own kernels read. "
            "Load it without a quantization_config, add any adapter, and export that."
        )
    if any(weight.is_meta or isinstance(weight, DTensor) for weight in base.parameters()):
        raise ExportError(
            "some of the model's weights are offloaded, sharded or not loaded. Save it, and export "
            "the folder, or the model that from_pretrained loads from it without a device_map."
        )
    twin = _float_copy(base)
    for layer in twin.modules():
        private.unwrap_forward(layer)
    twin.disable_input_require_grads()
    _attention.use(twin, traced=False)
    twin.eval()
    return twin


def traceable(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the reference whose graph is short, with adapters merged."""
    twin = _float_copy(model)
    if "peft" in sys.modules:
        _merge_adapters(twin)
    _attention.use(twin, traced=True)
    if any(hasattr(layer, "num_experts") for layer in twin.modules()):
        twin.set_experts_implementation("batched_mm")  # the others loop over what the values say
    for layer in twin.modules():
        if type(layer) is Conv1D:
            layer.__class__ = _Projection
        if "dynamic" in str(vars(layer).get("rope_type")):
            _scale_without_branch(layer)
    return twin


def _base(model: nn.Module) -> PreTrainedModel:
    model = unwrapped(model)
    if isinstance(model, PreTrainedModel):
        return model
    if "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel):
        if (adapter := model.active_peft_config).is_prompt_learning:
            raise ExportError(
                f"a {type(adapter).__name__} adds virtual tokens, which cannot be merged into the "
                "weights. Fine-tune with an adapter that can, such as LoRA."
            )
        return _base(model.get_base_model())
    raise ArgumentError(
        f"model is a {type(model).__name__}, not a model of Transformers or peft. Load one with "
        "from_pretrained, or export any other module with nw.export."
    )


def _float_copy(model: PreTrainedModel) -> PreTrainedModel:
    def moved(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)

    memo: dict[int, object] = {id(b): moved(b).clone() for b in model.buffers()}
    memo |= {id(p): nn.Parameter(moved(p), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, memo)


def _merge_adapters(parent: nn.Module) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in list(parent.named_children()):
        if not isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            _merge_adapters(child)
            continue
        for layer in child.modules():  # merging writes in place, and a tied weight has two readers
            for key, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, key, nn.Parameter(weight.clone(), requires_grad=False))
        try:
            if hasattr(child, "unload_and_optionally_merge_module"):
                plain = child.unload_and_optionally_merge_module(
                    merge=not child.disable_adapters, safe_merge=False, adapter_names=None
                )
            else:
                if not (child.disable_adapters or child.merged):
                    child.merge()
                plain = child.get_base_layer()
        except NotImplementedError as error:
            raise ExportError(
                f"the adapter on {name!r} cannot be merged into its weights: {error} "
                "Fine-tune with one that can, such as plain LoRA."
            ) from error
        setattr(parent, name, plain)


def _scale_without_branch(rotary: Any) -> None:
    """Compute dynamic RoPE's frequencies in each call, where its own code branches and caches."""
    kinds = rotary.rope_type if isinstance(rotary.rope_type, dict) else {None: rotary.rope_type}
    plain = {key: "default" if "dynamic" in kind else kind for key, kind in kinds.items()}
    rotary.rope_type = plain.get(None, plain)
    forward = rotary.forward

    def scaled(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> object:
        if "dynamic" in kinds[layer_type]:
            prefix = f"{layer_type}_" if layer_type else ""
            length = position_ids.max() + 1
            compute = ROPE_INIT_FUNCTIONS[kinds[layer_type]]
            grown, _ = compute(rotary.config, x.device, seq_len=length, layer_type=layer_type)
            trained = getattr(rotary, f"{prefix}original_inv_freq")
            is_long = length > rotary.original_max_seq_len
            vars(rotary)[f"{prefix}inv_freq"] = torch.where(is_long, grown, trained)
        return forward(x, position_ids, *filter(None, [layer_type]))

    rotary.forward = scaled


class _Projection(Conv1D):
    """GPT-2's linear layer as one MatMul, where its own code flattens the batch for a Gemm."""

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias
