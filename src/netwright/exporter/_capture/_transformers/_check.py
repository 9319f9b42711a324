"""Decode with the exported graphs, step by step, and compare each step with the model.

The model decodes with its own cache and attention. Batch sizes and lengths differ from those that
were traced, and take in left padding, one token, an empty cache, the end of a sliding window and
any length at which the model's code branches.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from netwright._onnx.distance import distance
from netwright._onnx.runtime import Session
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._transformers import _calls
from netwright.exporter._capture._transformers._step import PAST, PRESENT, Feeds

TOLERANCE = 1e-3
_LONGEST = 1200  # a longer window would cost more than the export
_PIECE = 128
_COMPARED = 8  # positions at the end of each step


class Text(NamedTuple):
    """Token ids, the places where they are cut into steps, and any input of an encoder."""

    ids: Tensor
    mask: Tensor
    cuts: list[int]
    source: Mapping[str, Tensor]


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def step_feeds(text: Text, start: int, stop: int, hidden: np.ndarray | None) -> Feeds:
    """Return a decoder's inputs for one step, but for the cache."""
    feeds = {"input_ids": text.ids[:, start:stop].numpy()}
    if hidden is None:
        feeds["attention_mask"] = text.mask[:, :stop].numpy()
        feeds["position_ids"] = positions(text.mask)[:, start:stop].numpy()
    else:
        feeds["encoder_hidden_states"] = hidden
        if "attention_mask" in text.source:
            feeds["encoder_attention_mask"] = text.source["attention_mask"].numpy()
    return feeds


def feeds_of(batch: Mapping[str, Tensor]) -> Feeds:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def encode(encoder: Session, source: Mapping[str, Tensor]) -> np.ndarray:
    return np.asarray(encoder.run(feeds_of(source))["last_hidden_state"])


class Check:
    """Holds the model's logits, so that the model is not needed when the files are ready."""

    def __init__(self, model: PreTrainedModel, source: Mapping[str, Tensor]) -> None:
        self._name = type(model).__name__
        self._source = source
        self._texts = [_text(model, source, batch, cuts) for batch, cuts in _plans(model)]
        try:
            self._expected = [list(_model_steps(model, text)) for text in self._texts]
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"{self._name} itself fails to decode with its cache, in float32 on the CPU: "
                f"{type(error).__name__}: {error}"
            ) from error

    def add_step(self, model: PreTrainedModel, past: int, new: int) -> None:
        """Also compare at lengths where the model's code takes another path."""
        if past + new > _calls.longest(model, _LONGEST):
            return
        text = _text(model, self._source, 1, sorted({0, past, past + new}))
        with suppress(IndexError, RuntimeError, ValueError):  # that path may be to refuse the text
            self._expected.append(list(_model_steps(model, text)))
            self._texts.append(text)

    def run(
        self,
        decoder: Session,
        encoder: Session | None,
        empty_cache: Callable[[int], Feeds],
        *,
        is_exact: bool,
    ) -> None:
        """Refuse graphs that differ from the model.

        Quantised ones differ anyway. They must do so in steps hardly more than in one call.
        """
        for text, expected in zip(self._texts, self._expected, strict=True):
            batch, length = text.ids.shape
            if not is_exact and length > _PIECE:
                continue
            where = f"with a batch of {batch} and {length} tokens"
            try:
                hidden = None if encoder is None else encode(encoder, text.source)
                steps = list(_graph_steps(decoder, text, hidden, empty_cache(batch)))
                allowed = TOLERANCE
                if not is_exact:
                    feeds = step_feeds(text, 0, length, hidden) | empty_cache(batch)
                    logits = decoder.run(feeds)["logits"]
                    whole = [_real(logits[:, a:b], text, b) for a, b in pairwise(text.cuts)]
                    steps = [np.concatenate(steps)]
                    expected = [np.concatenate(expected)]
                    allowed += 4 * min(distance(expected[0], np.concatenate(whole)), 10)
            except GraphError as error:
                raise self._refusal(f"fails {where}: {error}") from None
            for number, (wanted, actual) in enumerate(zip(expected, steps, strict=True)):
                if not (error_size := distance(wanted, actual)) <= allowed:
                    raise self._refusal(
                        f"differs from the model by {error_size:.2%} at step {number + 1}, {where}"
                    )

    def _refusal(self, problem: str) -> ExportError:
        return ExportError(
            f"the graph of {self._name} {problem}. Nothing was written. Its code may keep state "
            "outside its cache; nw.export writes a graph without a cache."
        )


def _plans(model: PreTrainedModel) -> Iterator[tuple[int, list[int]]]:
    """Yield batch sizes, each with the places where its text is cut into steps."""
    yield 3, [0, 7, 8, 9, 11, 12]
    yield 1, [0, 1, 2, 3]
    config = model.config.get_text_config(decoder=True)
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    windows += [config.max_position_embeddings] if _calls.has_dynamic_rope(model) else []
    for window in windows:
        if isinstance(window, int) and 8 < window < _calls.longest(model, _LONGEST):
            yield 1, [*range(0, window - 1, _PIECE), *range(window - 1, window + 4)]


def _text(
    model: PreTrainedModel, source: Mapping[str, Tensor], batch: int, cuts: list[int]
) -> Text:
    cuts = [cut for cut in cuts if cut == _calls.longest(model, cut)]
    rng = torch.Generator().manual_seed(0)
    ids = torch.randint(_calls.vocabulary(model), (batch, cuts[-1]), generator=rng)
    mask = torch.ones_like(ids)
    if not source:
        mask[1:2, :2] = mask[2:, :5] = 0
    rows = {name: tensor[torch.arange(batch) % len(tensor)] for name, tensor in source.items()}
    return Text(ids, mask, cuts, rows)


def _real(logits: np.ndarray, text: Text, stop: int) -> np.ndarray:
    """Return the logits of the last real tokens of a step that ends at `stop`."""
    logits = logits[:, -_COMPARED:]
    return np.asarray(logits[text.mask[:, stop - logits.shape[1] : stop].bool().numpy()])


def _model_steps(model: PreTrainedModel, text: Text) -> Iterator[np.ndarray]:
    carried: dict[str, object] = dict(text.source)
    for start, stop in pairwise(text.cuts):
        if text.source:
            arguments = {"decoder_input_ids": text.ids[:, start:stop]}
        else:
            arguments = {
                "input_ids": text.ids[:, start:stop],
                "attention_mask": text.mask[:, :stop],
            }
            if "position_ids" in _calls.parameters(model):
                arguments["position_ids"] = positions(text.mask)[:, start:stop]
        output = model(**arguments, **carried, use_cache=True, return_dict=True)
        _calls.caches(model, output)  # refuses a model without keys and values
        carried[_calls.cache_argument(model)] = _calls.cache_of(output)
        if text.source:
            carried.pop(model.main_input_name, None)
            carried["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        yield _real(output.logits.numpy(), text, stop)


def _graph_steps(
    decoder: Session, text: Text, hidden: np.ndarray | None, cache: Feeds
) -> Iterator[np.ndarray]:
    for start, stop in pairwise(text.cuts):
        outputs = decoder.run(step_feeds(text, start, stop, hidden) | cache)
        cache = {name: outputs[name.replace(PAST, PRESENT)] for name in cache}
        yield _real(outputs["logits"], text, stop)
