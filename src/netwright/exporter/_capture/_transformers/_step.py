"""The graph of one decoding step, traced through Transformers' own cache interface.

One graph serves the prompt and every later token: the cache is an input, and empty at first. It
holds every token so far, also for a sliding window, which the attention mask then applies.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from netwright._onnx.walk import name_of
from netwright._private.torch.export import assume
from netwright.exporter._capture._torch._sizes._axes import Axis, dynamic_axes
from netwright.exporter._capture._torch._sizes._paths import Paths
from netwright.exporter._capture._torch._trace import Tracer
from netwright.exporter._capture._transformers import _calls

PAST = "past_key_values"
PRESENT = "present"
# Sizes to trace with. They differ, so that tracing takes no two for the same.
_BATCH = 2
_NEW = 3
_OLD = 5
_OLD_SOURCE = 4

Feeds = dict[str, np.ndarray]


def decoder_paths(model: PreTrainedModel, source: Mapping[str, Tensor], opset: int) -> Paths:
    """Trace a step. `source` is a batch for the encoder, and empty if there is none."""
    ids = torch.ones(_BATCH, _NEW, dtype=torch.int64)
    example = {"input_ids": ids}
    lengths = {"input_ids": "sequence_length"}
    if source:
        source = {name: tensor[[0] * _BATCH] for name, tensor in source.items()}
        output = model(**source, decoder_input_ids=ids, use_cache=True, return_dict=True)
        hidden = output.encoder_last_hidden_state
        hidden = hidden.new_zeros(_BATCH, _OLD_SOURCE + 7, hidden.shape[2])
        example["encoder_hidden_states"] = hidden
        if "attention_mask" in source:
            example["encoder_attention_mask"] = ids.new_ones(hidden.shape[:2])
        lengths |= {name: "encoder_sequence_length" for name in example if "encoder" in name}
    else:
        output = model(input_ids=ids, use_cache=True, return_dict=True)
        example["attention_mask"] = ids.new_ones(_BATCH, _OLD + _NEW)
        example["position_ids"] = ids.cumsum(1) + _OLD - 1
        lengths |= {"attention_mask": "total_sequence_length", "position_ids": "sequence_length"}
    axes = {name: {0: "batch_size", 1: length} for name, length in lengths.items()}

    caches = _calls.caches(model, output)
    outputs = ["logits"]
    for number in range(max(len(cache.layers) for cache in caches.values())):
        for side, cache in caches.items():
            is_source = side == ".encoder"
            length = "past_encoder_sequence_length" if is_source else "past_sequence_length"
            for kind, tensor in _stored(cache, number).items():
                name = f"{number}{side}.{kind}"
                _, heads, _, width = tensor.shape
                old = _OLD_SOURCE if is_source else _OLD
                example[f"{PAST}.{name}"] = tensor.new_zeros(_BATCH, heads, old, width)
                axes[f"{PAST}.{name}"] = {0: "batch_size", 2: length}
                outputs.append(f"{PRESENT}.{name}")
    depths = {side: len(cache.layers) for side, cache in caches.items()}
    samples = [list(example.values())]
    listed = dynamic_axes(list(example), samples, axes)
    step = _Step(model, list(example), depths, listed)
    tracer = Tracer(step, list(example), outputs, listed, opset)
    return Paths(tracer, samples, partial(_calls.has_positions, model))


def empty_cache(graph: ir.Model, batch_size: int, length: int = 0) -> Feeds:
    feeds = {}
    for value in graph.graph.inputs:
        if name_of(value).startswith(PAST) and value.shape is not None:
            heads, width = (size for size in value.shape if isinstance(size, int))
            feeds[name_of(value)] = np.zeros((batch_size, heads, length, width), np.float32)
    return feeds


def _stored(cache: Cache, number: int) -> dict[str, Tensor]:
    """Return a layer's keys and values. It has none if it reads those of another layer."""
    layer = cache.layers[number] if number < len(cache.layers) else None
    if not isinstance(layer, DynamicLayer) or layer.keys is None or layer.values is None:
        return {}
    return {"key": layer.keys, "value": layer.values}


class _Layer(DynamicLayer):
    """Starts from given keys and values, and appends at most `room` more."""

    def __init__(self, keys: Tensor, values: Tensor, room: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self.device = keys.device
        self.dtype = keys.dtype
        self._room = room

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if self._room is not None:
            key_states = key_states.narrow(2, 0, self._room)
            value_states = value_states.narrow(2, 0, self._room)
        return super().update(key_states, value_states)


class _Step(nn.Module):
    def __init__(
        self,
        module: PreTrainedModel,
        names: Sequence[str],
        depths: Mapping[str, int],
        axes: Sequence[Axis],
    ) -> None:
        super().__init__()
        self.module = module
        self._names = names
        self._depths = depths
        self._axes = axes

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, tensors, strict=True))
        sizes: dict[str, int] = {}
        for axis in self._axes:  # one symbol for each size keeps shape code short
            size = axis.size(tensors)
            assume(size == sizes.setdefault(axis.label, size))
        arguments: dict[str, object]
        if "encoder_hidden_states" in given:
            # Only what is not cached is projected: all at first, and later one row that is dropped,
            # since not every kernel takes an empty matrix.
            length = sizes["encoder_sequence_length"]
            old = sizes["past_encoder_sequence_length"]
            start = torch.sym_min(old, length - 1)
            hidden = given["encoder_hidden_states"].narrow(1, start, length - start)
            caches = {
                ".decoder": self._cache(given, ".decoder"),
                ".encoder": self._cache(given, ".encoder", length - old),
            }
            whole: Any = EncoderDecoderCache(*caches.values())
            whole.is_updated = dict.fromkeys(whole.is_updated, False)
            arguments = {
                "decoder_input_ids": given["input_ids"],
                "encoder_outputs": BaseModelOutput(last_hidden_state=hidden),
            }
            if "encoder_attention_mask" in given:
                arguments["attention_mask"] = given["encoder_attention_mask"]
        else:
            total = sizes["past_sequence_length"] + sizes["sequence_length"]
            assume(sizes["total_sequence_length"] == total)
            caches = {"": self._cache(given, "")}
            arguments = _calls.taken(self.module, given)
            whole = caches[""]
        arguments[_calls.cache_argument(self.module)] = whole
        logits = self.module(**arguments, use_cache=True, return_dict=True).logits
        present = [
            tensor
            for number in range(max(self._depths.values()))
            for cache in caches.values()
            for tensor in _stored(cache, number).values()
        ]
        return logits, *present

    def _cache(self, given: Mapping[str, Tensor], side: str, room: int | None = None) -> Cache:
        cache = DynamicCache()
        for number in range(self._depths[side]):
            stem = f"{PAST}.{number}{side}"
            cache.layers.append(
                _Layer(given[f"{stem}.key"], given[f"{stem}.value"], room)
                if f"{stem}.key" in given
                else DynamicLayer()
            )
        return cache
