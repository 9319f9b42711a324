"""The graph of one decoding step, traced through Transformers' own cache interface.

One graph serves the prompt and every later token: the cache is an input, and empty at first. It
holds every token so far, also for a sliding window, which the attention mask then applies.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from netwright._onnx.walk import name_of
from netwright.exporter._capture._torch import trace
from netwright.exporter._capture._transformers import _calls
from netwright.exporter._capture._transformers._guards import Guards

OPSET = 21  # the first with 4-bit tensors
PAST, PRESENT = "past_key_values", "present"
# Sizes to trace with. They differ, so that tracing takes no two for the same.
_BATCH, _NEW, _OLD, _OLD_SOURCE = 2, 3, 5, 4
_LONGEST = 1 << 17  # tokens, for a model whose config sets no limit

Feeds = dict[str, np.ndarray]


class Decoder(NamedTuple):
    graph: ir.Model
    branches_at: int | None  # the least length at which the model's code takes another path


def decoder_graph(model: PreTrainedModel, source: Mapping[str, Tensor]) -> Decoder:
    """Trace a step. `source` is a batch for the encoder, and empty if there is none."""
    ids = torch.ones(_BATCH, _NEW, dtype=torch.int64)
    example, lengths = {"input_ids": ids}, {"input_ids": "sequence_length"}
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
                name, (_, heads, _, width) = f"{number}{side}.{kind}", tensor.shape
                old = _OLD_SOURCE if is_source else _OLD
                example[f"{PAST}.{name}"] = tensor.new_zeros(_BATCH, heads, old, width)
                axes[f"{PAST}.{name}"] = {0: "batch_size", 2: length}
                outputs.append(f"{PRESENT}.{name}")
    depths = {side: len(cache.layers) for side, cache in caches.items()}
    guards = Guards(axes)
    step = _Step(model, list(example), depths, guards.sizes)
    graph = trace(step, example, axes, outputs, OPSET)

    def is_untraced(length: int) -> bool:
        """Try a long prompt, and a short step after a long text."""
        return not all(
            guards.hold(
                sequence_length=new, past_sequence_length=length - new, total_sequence_length=length
            )
            for new in (length - _OLD, _NEW)
        )

    totals = range(_OLD + _NEW, _calls.longest(model, _LONGEST) + 1)
    first = bisect_left(totals, True, key=is_untraced)
    return Decoder(graph, totals[first] if first < len(totals) else None)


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
        self.keys, self.values, self.is_initialized = keys, values, True
        self.device, self.dtype, self._room = keys.device, keys.dtype, room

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
        sizes: Callable[[Mapping[str, Tensor]], dict[str, int]],
    ) -> None:
        super().__init__()
        self.module = module
        self._names, self._depths, self._sizes = names, depths, sizes

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self._names, tensors, strict=True))
        sizes = self._sizes(given)
        arguments: dict[str, object]
        if "encoder_hidden_states" in given:
            # Only what is not cached is projected: all at first, and later one row that is dropped,
            # since not every kernel takes an empty matrix.
            length, old = sizes["encoder_sequence_length"], sizes["past_encoder_sequence_length"]
            start = torch.sym_min(old, length - 1)
            hidden = given["encoder_hidden_states"].narrow(1, start, length - start)
            caches = {
                ".decoder": self._cache(given, ".decoder"),
                ".encoder": self._cache(given, ".encoder", length - old),
            }
            both = EncoderDecoderCache(*caches.values())
            both.is_updated = dict.fromkeys(both.is_updated, False)
            arguments = {
                "decoder_input_ids": given["input_ids"],
                "encoder_outputs": BaseModelOutput(last_hidden_state=hidden),
                _calls.cache_argument(self.module): both,
            }
            if "encoder_attention_mask" in given:
                arguments["attention_mask"] = given["encoder_attention_mask"]
        else:
            total = sizes["past_sequence_length"] + sizes["sequence_length"]
            torch._check(sizes["total_sequence_length"] == total)
            caches = {"": self._cache(given, "")}
            arguments = {name: given[name] for name in ("input_ids", "attention_mask")}
            if "position_ids" in _calls.parameters(self.module):
                arguments["position_ids"] = given["position_ids"]
            arguments[_calls.cache_argument(self.module)] = caches[""]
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
