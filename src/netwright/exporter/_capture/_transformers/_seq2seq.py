"""Export an encoder-decoder as two graphs that share one budget.

The encoder is searched first, for its share by size, and measured by the KL divergence that it
causes in the float decoder. The decoder gets what is left. The reported error is measured through
both files.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from transformers import PreTrainedModel

from netwright._onnx.storage import weight_bytes
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._transformers import _calls, _copy, _folder, _samples
from netwright.exporter._capture._transformers._check import Check
from netwright.exporter._capture._transformers._decoders import traced_decoder
from netwright.exporter._capture._transformers._decoding import HIDDEN, Decoding, Text, feeds_of
from netwright.exporter._capture._transformers._encoders import encoder_graph
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._samples import Batch
from netwright.exporter._capture._transformers._step import (
    Feeds,
)
from netwright.exporter._schemes._weights import matching
from netwright.exporter._search._metrics import Custom, Metric, NextTokenKL, Outputs, kl
from netwright.exporter._write._report import Report

_GENERATED = 32  # tokens, for a sample without a target
# The errors of the two files add up only roughly. The decoder's share shrinks until they fit.
_RETREATS = (0.95, 0.6, 0.3, 0.0)
_COSTS = "size original_size gzipped_size latency original_latency memory original_memory"


def export_seq2seq(job: Job) -> Report:
    if job.options.metric == "accuracy":
        raise ArgumentError(
            'metric="accuracy" is not for an encoder-decoder. Give a function of its logits.'
        )
    given = [_source(job, batch) for batch in job.batches[:4]]
    examples = [_source(job, b) for b in _samples.examples(job.model, job.processor, given)]
    check = Check(job.model, examples[0])
    model = _copy.traceable(job.model)
    encoder = _encoder(job, model, examples)
    decoder = traced_decoder(job, model, examples[0], check)
    del model
    excluded = _excluded(job, {"encoder": encoder, "decoder": decoder})
    original = Decoding(decoder, job.session(decoder), job.session(encoder))
    check.run(original, is_exact=True)

    texts = list(_texts(job))
    budget = job.options.goal.max_error
    size = weight_bytes(encoder)
    share = budget and budget * size / (size + weight_bytes(decoder))
    feeds = [feeds_of(text.source) for text in texts]
    metric = _through_decoder(job, original, texts) if texts else Metric()
    aims: dict[str, Any] = {"max_error": share, "metric": metric, "exclude": excluded["encoder"]}
    first = job.write(encoder, _folder.ENCODER, feeds, **aims)

    written = replace(original, encoder=job.session(_folder.ENCODER))
    feeds = [written.feeds(text, written.encode(text)) for text in texts]
    timed = _second_step(written, texts[0]) if texts else None
    for retreat in _RETREATS:
        share = budget and (budget - (first.error or 0)) * retreat
        metric = job.metric(NextTokenKL(), 0)
        aims = {"max_error": share, "metric": metric, "exclude": excluded["decoder"]}
        second = job.write(decoder, _folder.DECODER, feeds, timed=timed, **aims)
        written.decoder = job.session(_folder.DECODER)
        *errors, held_out = _errors(job, original, written, texts)
        if budget is None or max(errors) <= budget:
            break
    else:
        raise ExportError(
            f"max_error {budget:g} cannot be met: the best error reached is {max(errors):.3g}. "
            "Nothing was written. Raise max_error."
        )
    job.progress("checking cached steps", 0, 1)
    check.run(written, is_exact=job.is_exact)
    # The error over all texts decides on a retreat, so after one no text is held out.
    is_held_out = second.held_out_error is not None and retreat == _RETREATS[0]
    return replace(
        _both(first, second),
        max_error=budget,
        error=errors[0] if texts else None,
        held_out_error=held_out if is_held_out else None,
    )


def _encoder(job: Job, model: PreTrainedModel, examples: Sequence[Batch]) -> ir.Model:
    """Capture the encoder, with its weights under their names in the whole model."""
    encoder = model.get_encoder()
    graph = encoder_graph(job, encoder, examples)
    prefix = next(name for name, layer in model.named_modules() if layer is encoder)
    for name in sorted(graph.graph.initializers.keys() & encoder.state_dict().keys()):
        graph.graph.initializers[name].name = f"{prefix}.{name}"
    return graph


def _excluded(job: Job, graphs: Mapping[str, ir.Model]) -> dict[str, list[str]]:
    """Return each graph's weights that `exclude` names, also as the report writes them."""
    weights = [(part, name) for part, graph in graphs.items() for name in graph.graph.initializers]
    spellings = {(part, name): {name, f"{part}: {name}"} for part, name in weights}
    found = matching(job.options.goal.exclude, sorted(set().union(*spellings.values())))
    return {p: [n for part, n in weights if part == p and found & spellings[p, n]] for p in graphs}


def _second_step(decoding: Decoding, text: Text) -> Feeds:
    [(_, cache)] = decoding.steps(text, [0, 1])
    return decoding.feeds(text, decoding.encode(text), 0, 1) | cache


def _outputs(
    decoding: Decoding, texts: Sequence[Text], index: int, hidden: np.ndarray | None = None
) -> Outputs:
    """Return a text's logits as a user's metric gets them."""
    text = texts[index]
    return Outputs({"logits": decoding.logits(text, hidden)}, index, feeds_of(text.source), None)


class _ThroughDecoder(NextTokenKL):
    """An encoder's error: the KL divergence that it causes in the float decoder."""

    can_divide_batches = False
    allowance = None

    def __init__(self, original: Decoding, texts: Sequence[Text]) -> None:
        super().__init__(logits=HIDDEN)
        self._original = original
        self._texts = texts

    def tally(self, expected: Outputs, actual: Mapping[str, np.ndarray]) -> np.ndarray:
        text = self._texts[expected.index]
        nats = kl(*(self._original.logits(text, side[HIDDEN]) for side in (expected, actual)))
        return np.array([nats.sum(), nats.size])


def _through_decoder(job: Job, original: Decoding, texts: Sequence[Text]) -> Metric:
    function = job.options.metric
    if not callable(function):
        return _ThroughDecoder(original, texts)

    def error(expected: list[Outputs], actual: list[Feeds]) -> float:
        indices = [outputs.index for outputs in expected]
        sides = (zip(indices, side, strict=True) for side in (expected, actual))
        logits = ([_outputs(original, texts, n, o[HIDDEN]) for n, o in side] for side in sides)
        return function(*logits)

    return Custom(error)


def _errors(job: Job, original: Decoding, written: Decoding, texts: Sequence[Text]) -> list[float]:
    """Return the error over all texts, over those that validate, and over those held out."""
    split = NextTokenKL().split(len(texts))
    parts = range(len(texts)), split.validation, split.held_out
    if callable(function := job.options.metric):
        sides = [[_outputs(pair, texts, n) for n in parts[0]] for pair in (original, written)]
        return [float(function(*([s[n] for n in p] for s in sides))) if p else 0.0 for p in parts]
    nats = [kl(original.logits(text), written.logits(text)).ravel() for text in texts]
    return [float(np.concatenate([nats[n] for n in p]).mean()) if p else 0.0 for p in parts]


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
            yield Text(_target(job, sample, source), source)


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
    parts = {"encoder": encoder, "decoder": decoder}
    base = encoder.error or 0
    total = base + (decoder.error or 0)
    tensors = [
        replace(
            tensor,
            name=f"{part}: {tensor.name}",
            # Without samples, the two errors are estimates in different units.
            error_share=tensor.error_share * (report.error or 0) / total
            if total and tensor.error_share is not None
            else None,
        )
        for part, report in parts.items()
        for tensor in report.tensors
    ]
    return replace(
        decoder,
        **{name: _sum(getattr(encoder, name), getattr(decoder, name)) for name in _COSTS.split()},
        estimated_error=None,
        output_errors={},
        tensors=tensors,
        kept_exact={f"{p}: {n}": why for p, r in parts.items() for n, why in r.kept_exact.items()},
        operators=dict(Counter(encoder.operators) + Counter(decoder.operators)),
        trials=[(encoder.size + size, base + nats) for size, nats in decoder.trials],
        timed_trials=[(seconds, base + nats) for seconds, nats in decoder.timed_trials],
        notes=[f"{part}: {note}" for part, report in parts.items() for note in report.notes],
    )


def _sum(first: float | None, second: float | None) -> Any:
    return None if first is None or second is None else first + second
