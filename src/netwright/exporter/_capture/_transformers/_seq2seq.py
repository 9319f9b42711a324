"""Export an encoder-decoder as two graphs that share one budget.

The encoder is searched first, for its share by size, and measured by the KL divergence that it
causes in the float decoder. The decoder gets what is left. The reported error is measured through
both files.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from netwright._onnx.runtime import Session
from netwright._onnx.storage import weight_bytes
from netwright.errors import ExportError
from netwright.exporter._capture._transformers import _calls, _copy, _folder, _samples
from netwright.exporter._capture._transformers._check import (
    Check,
    Text,
    encode,
    feeds_of,
    step_feeds,
)
from netwright.exporter._capture._transformers._encoders import encoder_graph
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._samples import Batch
from netwright.exporter._capture._transformers._step import (
    PAST,
    PRESENT,
    Feeds,
    decoder_graph,
    empty_cache,
)
from netwright.exporter._search._metrics import Metric, NextTokenKL, Outputs, kl
from netwright.exporter._write._report import Report

_GENERATED = 32  # tokens, for a sample without a target
_HIDDEN = "last_hidden_state"
# The errors of the two files add up only roughly. The decoder's share shrinks until they fit.
_RETREATS = (0.95, 0.6, 0.3, 0.0)

_Number = TypeVar("_Number", int, float)


def export_seq2seq(job: Job) -> Report:
    sources = [_source(job, batch) for batch in job.batches]
    examples = sources or [_samples.made_up(job.model, job.processor)]
    check = Check(job.model, examples[0])
    model = _copy.traceable(job.model, job.notes)
    encoder = encoder_graph(job, model.get_encoder(), examples[:4])
    job.progress("tracing the decoder", 0, 1)
    decoder, branches_at = decoder_graph(model, examples[0])
    check.add_branch(job.model, branches_at, job.notes)
    del model
    empty = partial(empty_cache, decoder)
    original = _Pair(job.session(encoder), job.session(decoder), empty(1))
    check.run(original.decoder, original.encoder, empty, is_exact=True)

    texts = list(_texts(job))
    budget, sizes = job.max_error, (weight_bytes(encoder), weight_bytes(decoder))
    share = None if budget is None else budget * sizes[0] / sum(sizes)
    feeds = [feeds_of(text.source) for text in texts]
    metric = _ThroughDecoder(original, texts) if texts else Metric()
    first = job.write(encoder, _folder.ENCODER, feeds, metric, share)
    encoder_file = job.session(_folder.ENCODER)
    feeds = [original.feeds(text, encode(encoder_file, text.source)) for text in texts]
    timed = original.second_step(feeds[0]) if feeds else None
    for retreat in _RETREATS:
        share = None if budget is None else (budget - (first.error or 0)) * retreat
        second = job.write(decoder, _folder.DECODER, feeds, NextTokenKL(), share, timed)
        written = _Pair(encoder_file, job.session(_folder.DECODER), empty(1))
        errors = _errors(original, written, texts)
        if budget is None or max(errors) <= budget:
            break
    else:
        raise ExportError(
            f"max_error {budget:g} cannot be met: the best error reached is {max(errors):.3g}. "
            "Nothing was written. Raise max_error."
        )
    job.progress("checking cached steps", 0, 1)
    check.run(written.decoder, written.encoder, empty, is_exact=job.is_exact)
    return replace(
        _both(first, second),
        max_error=budget,
        error=errors[0] if texts else None,
        held_out_error=errors[1] if len(texts) > 1 and not job.is_exact else None,
    )


class _Pair:
    def __init__(self, encoder: Session, decoder: Session, empty: Feeds) -> None:
        self.encoder, self.decoder, self._empty = encoder, decoder, empty

    def feeds(self, text: Text, hidden: np.ndarray) -> Feeds:
        return step_feeds(text, 0, text.ids.shape[1], hidden) | self._empty

    def logits(self, text: Text, hidden: np.ndarray | None = None) -> np.ndarray:
        hidden = encode(self.encoder, text.source) if hidden is None else hidden
        return np.asarray(self.decoder.run(self.feeds(text, hidden))["logits"])

    def second_step(self, feeds: Feeds) -> Feeds:
        outputs = self.decoder.run(feeds := feeds | {"input_ids": feeds["input_ids"][:, :1]})
        return feeds | {name: outputs[name.replace(PAST, PRESENT)] for name in self._empty}


class _ThroughDecoder(NextTokenKL):
    """An encoder's error: the KL divergence that it causes in the float decoder."""

    can_divide_batches = False

    def __init__(self, original: _Pair, texts: Sequence[Text]) -> None:
        super().__init__(logits=_HIDDEN)
        self._original, self._texts = original, texts

    def tally(self, expected: Outputs, actual: Mapping[str, np.ndarray]) -> np.ndarray:
        text = self._texts[expected.index]
        nats = kl(*(self._original.logits(text, side[_HIDDEN]) for side in (expected, actual)))
        return np.array([nats.sum(), nats.size])


def _errors(original: _Pair, written: _Pair, texts: Sequence[Text]) -> list[float]:
    """Return the mean KL divergence over all texts, and over those that tuning never saw."""
    nats = [kl(original.logits(text), written.logits(text)).ravel() for text in texts]
    held_out = [nats[index] for index in NextTokenKL().split(len(texts))[1]]
    return [float(np.concatenate(part).mean()) if part else 0.0 for part in (nats, held_out)]


def _source(job: Job, batch: Batch) -> Batch:
    """Keep what transformers.js gives an encoder: for a sound or an image, no mask."""
    main = job.model.main_input_name
    return {
        name: batch[name] for name in ([main, "attention_mask"] if main == "input_ids" else [main])
    }


def _texts(job: Job) -> Iterator[Text]:
    """Yield each row of the samples without padding, with the tokens that the decoder reads."""
    for number, batch in enumerate(job.batches):
        job.progress("decoding the samples", number, len(job.batches))
        for row in range(len(batch[job.model.main_input_name])):
            sample = {name: tensor[row : row + 1] for name, tensor in batch.items()}
            source = _source(job, sample)
            if "attention_mask" in source:
                source = {n: t[:, sample["attention_mask"][0] != 0] for n, t in source.items()}
            ids = _target(job, sample, source)
            yield Text(ids, torch.ones_like(ids), [], source)


def _target(job: Job, sample: Batch, source: Batch) -> Tensor:
    if (ids := sample.get("decoder_input_ids")) is not None:
        real = sample.get("decoder_attention_mask", sample.get("labels", ids) >= 0)
        return ids[:, real[0].bool()]
    if (labels := sample.get("labels")) is not None:
        start = labels.new_full((1, 1), job.model.generation_config.decoder_start_token_id)
        return torch.cat([start, labels[:, labels[0] >= 0][:, :-1]], 1)
    generated = job.model.generate(  # type: ignore[operator]
        **source,
        max_new_tokens=_calls.longest(job.model, 2 * _GENERATED) // 2,
        do_sample=False,
        num_beams=1,
        return_dict_in_generate=True,
    )
    return torch.as_tensor(generated["sequences"][:, :-1])


def _both(encoder: Report, decoder: Report) -> Report:
    """Add up what two files cost. The latency is that of encoding and one step of decoding."""
    parts, base = {"encoder": encoder, "decoder": decoder}, encoder.error or 0
    return replace(
        decoder,
        size=encoder.size + decoder.size,
        original_size=encoder.original_size + decoder.original_size,
        estimated_error=None,
        output_errors={},
        latency=_sum(encoder.latency, decoder.latency),
        original_latency=_sum(encoder.original_latency, decoder.original_latency),
        memory=_sum(encoder.memory, decoder.memory),
        original_memory=_sum(encoder.original_memory, decoder.original_memory),
        tensors=[replace(t, name=f"{p}: {t.name}") for p, r in parts.items() for t in r.tensors],
        kept_exact={f"{p}: {n}": why for p, r in parts.items() for n, why in r.kept_exact.items()},
        operators=dict(Counter(encoder.operators) + Counter(decoder.operators)),
        trials=[(encoder.size + size, base + nats) for size, nats in decoder.trials],
        timed_trials=[(seconds, base + nats) for seconds, nats in decoder.timed_trials],
        notes=[f"{part}: {note}" for part, report in parts.items() for note in report.notes],
    )


def _sum(first: _Number | None, second: _Number | None) -> _Number | None:
    return None if first is None or second is None else first + second
