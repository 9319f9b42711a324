"""Export a language model that has only a decoder, as one graph with a key-value cache."""

import warnings
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from netwright.errors import ArgumentError
from netwright.exporter._capture._transformers import _calls, _copy, _folder
from netwright.exporter._capture._transformers._check import Check, Text, step_feeds
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._samples import Batch
from netwright.exporter._capture._transformers._sampling import own_texts
from netwright.exporter._capture._transformers._step import Feeds, decoder_graph, empty_cache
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
    empty = partial(empty_cache, graph)
    if not job.is_exact:  # refuse a wrong graph before the long search
        check.run(job.session(graph), None, empty, is_exact=True)

    # Rows are taken apart, since padding would skew the statistics that the quantiser collects.
    rows = (
        ids[mask != 0].unsqueeze(0)
        for batch in job.batches
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        if mask.any()
    )
    batches = [_whole(ids) | empty(1) for ids in rows]
    others = []
    if not job.is_exact and job.options.bits != 16:
        own = own_texts(job.model, graph, job.progress)
        others = [_whole(torch.from_numpy(ids)) | empty(1) for ids in own]
    if others and not batches:
        job.notes.append("the samples are texts that the model wrote itself")
        batches = others[:_OWN_SAMPLES]
        del others[:_OWN_SAMPLES]
    timed = _later_step(graph, _calls.longest(job.model, _TIMED_CONTEXT) - 1)
    metric = job.metric(NextTokenKL(), len(batches))
    report = job.write(graph, _folder.MODEL, batches, metric, timed, others)
    job.progress("checking cached steps", 0, 1)
    check.run(job.session(_folder.MODEL), None, empty, is_exact=job.is_exact)
    return report


def traced_decoder(job: Job, model: PreTrainedModel, source: Batch, check: Check) -> ir.Model:
    """Trace a step of `model`, and have each of its paths checked."""
    job.progress("tracing the decoder", 0, 1)
    graph, steps, gaps = decoder_graph(model, source, job.opset)
    for past, new in steps:
        check.add_step(job.model, past, new)
    for gap in gaps:
        warnings.warn(gap, stacklevel=2)
    job.notes += gaps
    return graph


def _whole(ids: torch.Tensor) -> Feeds:
    return step_feeds(Text(ids, ids.new_ones(ids.shape), [], {}), 0, ids.shape[1], None)


def _later_step(graph: ir.Model, past: int) -> Feeds:
    return {
        "input_ids": np.zeros((1, 1), np.int64),
        "attention_mask": np.ones((1, past + 1), np.int64),
        "position_ids": np.full((1, 1), past, np.int64),
        **empty_cache(graph, 1, past),
    }
