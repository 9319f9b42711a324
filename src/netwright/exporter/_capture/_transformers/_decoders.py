"""Export a language model that has only a decoder, as one graph with a key-value cache."""

import warnings

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from netwright.errors import ArgumentError
from netwright.exporter._capture._transformers import _calls, _copy, _folder
from netwright.exporter._capture._transformers._check import Check
from netwright.exporter._capture._transformers._decoding import Decoding, Text, feeds_of
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._samples import Batch
from netwright.exporter._capture._transformers._sampling import own_texts
from netwright.exporter._capture._transformers._step import Feeds, decoder_paths, empty_cache
from netwright.exporter._export import check_samples
from netwright.exporter._search._metrics import NextTokenKL
from netwright.exporter._write._report import Report

_OWN_SAMPLES = 24
_TIMED_CONTEXT = 64  # tokens in the cache of the step whose time counts


def export_decoder(job: Job) -> Report:
    longest = max((batch["input_ids"].shape[1] for batch in job.batches), default=0)
    if (limit := _calls.longest(job.model, longest)) < longest:
        raise ArgumentError(
            f"a sample has {longest:,} tokens, but the model has {limit:,} positions. Truncate it."
        )
    if job.model.config.get_text_config() is not job.model.config:
        job.notes.append("only the language model was exported: the file takes no image or sound")
    check = Check(job.model, {})
    graph = traced_decoder(job, _copy.traceable(job.model), {}, check)
    job.model.to("meta")  # the search needs the room, and only the config is read from here on
    if not job.is_exact:  # refuse a wrong graph before the long search
        check.run(Decoding(graph, job.session(graph)), is_exact=True)

    def feeds(ids: object, past: int = 0) -> Feeds:
        return feeds_of(Text(torch.as_tensor(ids)).step(past)) | empty_cache(graph, 1, past)

    # Rows are taken apart, since padding would skew the statistics that the quantiser collects.
    rows = (
        ids[mask != 0].unsqueeze(0)
        for batch in job.batches
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        if mask.any()
    )
    batches = list(map(feeds, rows))
    others = []
    if not job.is_exact and job.options.goal.bits != 16:
        others = list(map(feeds, own_texts(job.model, graph, job.progress)))
    if others and not batches:
        job.notes.append("the samples are texts that the model wrote itself")
        batches = others[:_OWN_SAMPLES]
        del others[:_OWN_SAMPLES]
    context = _calls.longest(job.model, _TIMED_CONTEXT)
    check_samples(bool(batches), job.options.goal.max_error)
    timed = feeds([[0] * context], context - 1)
    metric = job.metric(NextTokenKL(), len(batches))
    report = job.write(graph, _folder.MODEL, batches, timed=timed, others=others, metric=metric)
    job.progress("checking cached steps", 0, 1)
    check.run(Decoding(graph, job.session(_folder.MODEL)), is_exact=job.is_exact)
    return report


def traced_decoder(job: Job, model: PreTrainedModel, source: Batch, check: Check) -> ir.Model:
    """Trace a step of `model`, and have each of its paths checked."""
    job.progress("tracing the decoder", 0, 1)
    paths = decoder_paths(model, source, job.opset)
    for path in paths.traced[1:]:
        sizes = paths.labelled(path.sizes)
        check.add_step(sizes["past_sequence_length"], sizes["sequence_length"])
    for gap in paths.gaps:
        warnings.warn(gap, stacklevel=2)
    job.notes += paths.gaps
    return paths.joined(["logits"], checks_ties=False)
