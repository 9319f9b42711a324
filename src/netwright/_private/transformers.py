"""The private names of Transformers and Accelerate."""

from typing import Any

NAMES: list[str] = []

# Export

NAMES += [
    "transformers:PreTrainedModel._can_set_attn_implementation",
    "transformers:PreTrainedModel._supports_sdpa",
    "accelerate:Accelerator._original_forward",
    "accelerate.hooks:ModelHook._old_forward",
]


def can_set_attention(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def unwrap_forward(layer: Any) -> None:
    """Drop the wrapper that Accelerate puts around `forward`, for autocast or for devices."""
    if vars(layer).keys() & {"_original_forward", "_old_forward"}:
        vars(layer).pop("forward", None)
