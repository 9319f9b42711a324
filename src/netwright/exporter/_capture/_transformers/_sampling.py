"""Text that a language model writes itself, to calibrate on beside the user's or without any.

Each text starts from a few random tokens, so together they range over all that the model knows:
prose, code and other languages. Some are sampled hot, which reaches its rarer tokens.
"""

import numpy as np
import onnx_ir as ir
from transformers import PreTrainedModel

from netwright._onnx.runtime import Session
from netwright.exporter._capture._transformers import _calls
from netwright.exporter._capture._transformers._step import PAST, PRESENT, empty_cache
from netwright.exporter._search._evaluator import Progress

_TEXTS = 128
_AT_ONCE = 64
_LENGTH = 128
_PROMPT = 3
_TEMPERATURES = np.array([1.0, 1.0, 1.3], np.float32)


def own_texts(model: PreTrainedModel, graph: ir.Model, progress: Progress) -> list[np.ndarray]:
    """Return rows of token ids, each [1, length]. The same graph gives the same rows."""
    session = Session(graph)
    rng = np.random.default_rng(0)
    length = _calls.longest(model, _LENGTH)
    words = model.config.get_text_config().vocab_size
    ends = [end for end in np.ravel(model.generation_config.eos_token_id or []) if 0 <= end < words]
    texts = np.zeros((_TEXTS, length), np.int64)
    texts[:, :_PROMPT] = rng.integers(words, size=texts[:, :_PROMPT].shape)
    temperatures = np.resize(_TEMPERATURES, (_AT_ONCE, 1))
    for first in range(0, _TEXTS, _AT_ONCE):
        ids = texts[first : first + _AT_ONCE]
        cache = empty_cache(graph, _AT_ONCE)
        start = 0
        for stop in range(_PROMPT, length):
            progress("sampling text", first * length + stop * _AT_ONCE, _TEXTS * length)
            feeds = {
                "input_ids": ids[:, start:stop],
                "attention_mask": np.ones_like(ids[:, :stop]),
                "position_ids": np.tile(np.arange(start, stop), (_AT_ONCE, 1)),
            }
            outputs = session.run(feeds | cache)
            cache = {name: outputs[name.replace(PAST, PRESENT)] for name in cache}
            logits = outputs["logits"][:, -1, :words] / temperatures
            logits[:, ends] = -np.inf
            shares = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
            ids[:, stop] = (shares < rng.random((_AT_ONCE, 1)) * shares[:, -1:]).sum(1)
            start = stop
    return np.split(texts, _TEXTS)
