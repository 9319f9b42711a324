"""How a model of Transformers is called, read from its signature and its config."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from netwright.errors import ExportError


def parameters(model: nn.Module) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def taken(model: nn.Module, step: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return a decoder's arguments for one step. Not every one takes positions."""
    names = {"input_ids", "attention_mask"} | (parameters(model) & {"position_ids"})
    return {name: step[name] for name in sorted(names)}


def cache_argument(model: PreTrainedModel) -> str:
    """Return the name under which the model takes its cache: Transformers has renamed it."""
    return "cache" if "cache" in parameters(model) else "past_key_values"


def cache_of(output: object) -> Cache | None:
    fields = output.values() if isinstance(output, dict) else ()
    return next((field for field in fields if isinstance(field, Cache)), None)


def caches(model: PreTrainedModel, output: object) -> dict[str, Cache]:
    """Return the model's caches by their part of an input's name, if they hold keys and values."""
    name = type(model).__name__
    cache = cache_of(output)
    if cache is None:
        raise ExportError(
            f"{name} returns no key-value cache: its state is recurrent or absent, so a decoding "
            "step cannot be exported. nw.export writes a graph that reads the whole text each time."
        )
    found = {"": cache}
    if isinstance(cache, EncoderDecoderCache):
        found = {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
        if not cache.cross_attention_cache.get_seq_length():  # a decoder alone
            found = {"": cache.self_attention_cache}
    for part in found.values():
        for number, layer in enumerate(part.layers):
            is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            if not is_plain and type(layer).__name__ != "DummyLayer":
                raise ExportError(
                    f"layer {number} of {name} keeps a {type(layer).__name__} in its cache: a "
                    "recurrent, convolutional or compressed state, and not the keys and values of "
                    "each token. Only attention layers with a key-value cache can be exported."
                )
    return found


def vocabulary(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config(decoder=model.can_generate() or None).vocab_size)


def longest(model: PreTrainedModel, at_most: int) -> int:
    """Return how many tokens the model has positions for, up to `at_most`."""
    config = model.config.get_text_config(decoder=model.can_generate() or None)
    if has_dynamic_rope(model):
        return at_most
    limits = (getattr(config, n, None) for n in ("max_position_embeddings", "max_target_positions"))
    return min([at_most, *(limit for limit in limits if limit and limit > 0)])


def has_dynamic_rope(model: PreTrainedModel) -> bool:
    return "'dynamic'" in str(getattr(model.config.get_text_config(), "rope_parameters", None))


def has_positions(model: PreTrainedModel, sizes: Mapping[str, int]) -> bool:
    """Say whether a text is within the config's length, past which no path is looked for."""
    length = sizes.get("sequence_length", 0) + sizes.get("past_sequence_length", 0)
    return length == longest(model, length)
