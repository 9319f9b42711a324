"""Run a decoder's graph on a text, in one call or step by step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import onnx_ir as ir
from torch import Tensor

from netwright._onnx.runtime import Session
from netwright.exporter._capture._transformers._step import PAST, PRESENT, Feeds, empty_cache

HIDDEN = "last_hidden_state"


def feeds_of(batch: Mapping[str, Tensor]) -> Feeds:
    return {name: tensor.numpy() for name, tensor in batch.items()}


@dataclass
class Text:
    """Token ids [batch, length], with -1 for padding, and any input of an encoder."""

    ids: Tensor
    source: Mapping[str, Tensor] = field(default_factory=dict)

    def step(self, start: int = 0, stop: int | None = None) -> dict[str, Tensor]:
        """Return what a decoder alone takes for these tokens, but for its cache."""
        mask = (self.ids[:, :stop] >= 0).long()
        return {
            "input_ids": self.ids[:, start:stop].clamp(min=0),
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, start:],
        }


@dataclass
class Decoding:
    graph: ir.Model  # the decoder as it was traced
    decoder: Session
    encoder: Session | None = None

    def encode(self, text: Text) -> np.ndarray | None:
        return None if self.encoder is None else self.encoder.run(feeds_of(text.source))[HIDDEN]

    def feeds(
        self, text: Text, hidden: np.ndarray | None, start: int = 0, stop: int | None = None
    ) -> Feeds:
        """Return the decoder's inputs for some tokens, with an empty cache."""
        feeds = feeds_of(text.step(start, stop))
        if hidden is not None:
            feeds = {"input_ids": feeds["input_ids"], "encoder_hidden_states": hidden}
            if "attention_mask" in text.source:
                feeds["encoder_attention_mask"] = text.source["attention_mask"].numpy()
        return feeds | empty_cache(self.graph, len(text.ids))

    def logits(self, text: Text, hidden: np.ndarray | None = None) -> np.ndarray:
        """Read the text in one call. `hidden` stands in for the encoder's output."""
        hidden = self.encode(text) if hidden is None else hidden
        return np.asarray(self.decoder.run(self.feeds(text, hidden))["logits"])

    def steps(self, text: Text, cuts: list[int]) -> Iterator[tuple[np.ndarray, Feeds]]:
        """Yield the logits of the tokens between each two cuts, and the cache after them."""
        hidden = self.encode(text)
        cache: Feeds = {}
        for start, stop in pairwise(cuts):
            outputs = self.decoder.run(self.feeds(text, hidden, start, stop) | cache)
            logits = outputs.pop("logits")
            cache = {name.replace(PRESENT, PAST): array for name, array in outputs.items()}
            yield logits, cache
