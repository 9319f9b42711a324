"""Decode with the exported graphs, step by step, and compare each step with the model.

The model decodes with its own cache and attention. Batch sizes and lengths differ from those that
were traced, and take in left padding, one token, an empty cache, the end of a sliding window and
any length at which the model's code branches.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from netwright._onnx.distance import distance
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._transformers import _calls
from netwright.exporter._capture._transformers._decoding import Decoding, Text

TOLERANCE = 1e-3
_LONGEST = 1200  # a longer window would cost more than the export
_PIECE = 128
_COMPARED = 8  # positions at the end of each step


class _Case(NamedTuple):
    text: Text
    cuts: list[int]  # the places where it is cut into steps

    def compared(self, steps: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return the logits of the last real tokens of each step."""
        masks = np.split(self.text.ids.numpy() >= 0, self.cuts[1:-1], axis=1)
        pairs = zip(steps, masks, strict=True)
        return [logits[:, -_COMPARED:][mask[:, -_COMPARED:]] for logits, mask in pairs]


class Check:
    """Holds the model's logits, so that the model is not needed when the files are ready."""

    def __init__(self, model: PreTrainedModel, source: Mapping[str, Tensor]) -> None:
        self._model = model
        self._source = source
        self._cases: list[tuple[_Case, list[np.ndarray]]] = []
        try:
            for batch, cuts in _plans(model):
                self._add(batch, cuts)
        except ExportError:
            raise
        except Exception as error:
            raise ExportError(
                f"{type(model).__name__} itself fails to decode with its cache, in float32 on the "
                f"CPU: {type(error).__name__}: {error}"
            ) from error

    def add_step(self, past: int, new: int) -> None:
        """Also compare at lengths where the model's code takes another path."""
        if past + new <= _calls.longest(self._model, _LONGEST):
            with suppress(IndexError, RuntimeError, ValueError):  # that path may refuse the text
                self._add(1, sorted({0, past, past + new}))

    def _add(self, batch: int, cuts: list[int]) -> None:
        cuts = [cut for cut in cuts if cut == _calls.longest(self._model, cut)]
        rng = torch.Generator().manual_seed(0)
        ids = torch.randint(_calls.vocabulary(self._model), (batch, cuts[-1]), generator=rng)
        if not self._source:
            ids[1:2, :2] = ids[2:, :5] = -1
        rows = {name: t[torch.arange(batch) % len(t)] for name, t in self._source.items()}
        case = _Case(Text(ids, rows), cuts)
        self._cases.append((case, case.compared(_model_steps(self._model, *case))))

    def run(self, decoding: Decoding, *, is_exact: bool) -> None:
        """Refuse graphs that differ from the model.

        Quantised ones differ anyway. They must do so in steps hardly more than in one call.
        """
        for case, expected in self._cases:
            batch, length = case.text.ids.shape
            if not is_exact and length > _PIECE:
                continue
            where = f"with a batch of {batch} and {length} tokens"
            allowed = TOLERANCE
            try:
                steps = case.compared(logits for logits, _ in decoding.steps(*case))
                if not is_exact:
                    whole = case.compared(np.split(decoding.logits(case.text), case.cuts[1:-1], 1))
                    allowed += 4 * min(distance(expected, whole), 10)
            except GraphError as error:
                raise self._refusal(f"fails {where}: {error}") from None
            errors = map(distance, expected, steps) if is_exact else [distance(expected, steps)]
            for number, apart in enumerate(errors, 1):
                if not apart <= allowed:
                    raise self._refusal(
                        f"differs from the model by {apart:.2%} at step {number}, {where}"
                    )

    def _refusal(self, problem: str) -> ExportError:
        return ExportError(
            f"the graph of {type(self._model).__name__} {problem}. Nothing was written. Its code "
            "may keep state outside its cache; nw.export writes a graph without a cache."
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


def _model_steps(model: PreTrainedModel, text: Text, cuts: list[int]) -> Iterator[np.ndarray]:
    carried: dict[str, object] = dict(text.source)
    for start, stop in pairwise(cuts):
        arguments = _calls.taken(model, text.step(start, stop))
        if text.source:
            arguments = {"decoder_input_ids": text.ids[:, start:stop]}
        output = model(**arguments, **carried, use_cache=True, return_dict=True)
        _calls.caches(model, output)  # refuses a model without keys and values
        carried[_calls.cache_argument(model)] = _calls.cache_of(output)
        if text.source:
            carried.pop(model.main_input_name, None)
            carried["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        yield output.logits.numpy()
