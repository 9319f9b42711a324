"""Export a model that is called once: an encoder, with or without a head."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir
from torch import nn

from netwright._onnx.distance import distance
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._torch._module import capture_module
from netwright.exporter._capture._transformers import _calls, _copy, _folder, _samples
from netwright.exporter._capture._transformers._check import TOLERANCE
from netwright.exporter._capture._transformers._decoding import feeds_of
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._loading import _sentences
from netwright.exporter._capture._transformers._samples import Batch
from netwright.exporter._search._metrics import Metric, NextTokenKL
from netwright.exporter._write._report import Report

_TARGETS = ("label", "_positions")  # parts of the names of inputs that only a loss reads


def export_encoder(job: Job) -> Report:
    batches = [
        {name: tensor for name, tensor in batch.items() if not any(t in name for t in _TARGETS)}
        for batch in job.batches
    ]
    examples = _samples.examples(job.model, job.processor, batches)
    if job.options.dynamic_shapes is not None:
        examples = batches or examples[:1]
    try:
        expected = job.model(**examples[0], return_dict=True)
    except Exception as error:
        raise ArgumentError(
            f"{type(job.model).__name__} fails on {list(examples[0])}: {error}\n"
            "Pass samples=[batch], with every input that it needs."
        ) from error
    graph = encoder_graph(job, _copy.traceable(job.model), examples)
    # The capture compared it with the traced copy, which has another attention and no adapters.
    for name, actual in job.session(graph).run(feeds_of(examples[0])).items():
        apart = distance(expected[name].numpy(), actual) if name in expected else 0
        if not apart <= TOLERANCE:
            raise ExportError(
                f"the graph of {type(job.model).__name__} differs from the model by {apart:.2%} in "
                f"{name!r}. Nothing was written. nw.export traces the model's code unchanged."
            )
    metric = NextTokenKL() if job.model.can_generate() else Metric()
    if job.sentence and job.options.outputs is None:
        metric.outputs = [_sentences.OUTPUT]
    feeds = list(map(feeds_of, batches))
    return job.write(graph, _folder.MODEL, feeds, metric=job.metric(metric, len(feeds)))


def encoder_graph(job: Job, encoder: nn.Module, batches: Sequence[Batch]) -> ir.Model:
    """Capture with a dynamic batch size and length, under the names that the ecosystem uses."""
    job.progress("tracing the encoder", 0, 1)
    first = batches[0]
    main = job.model.main_input_name
    axes = {}
    for name, tensor in first.items():
        if any(name not in batch for batch in batches):
            raise ArgumentError(
                f"only some of the samples have {name!r}. Give it in all, or in none."
            )
        axes[name] = {
            number: f"{name}_dim{number}"
            for number, size in enumerate(tensor.shape)
            if any(batch[name].shape[number] != size for batch in batches)
        }
        # ONNX Runtime takes axes of one name for equal, so a second text or image gets its own.
        is_main = tensor.shape == first[main].shape and not name.startswith("decoder")
        labels = ["batch_size", "sequence_length"][: 2 if tensor.ndim == 2 else min(tensor.ndim, 1)]
        axes[name] |= {n: label if is_main else f"{name}_{label}" for n, label in enumerate(labels)}
    samples = [{**batch, "return_dict": True} for batch in batches]
    shapes = axes if job.options.dynamic_shapes is None else job.options.dynamic_shapes
    graph, _, notes = capture_module(
        encoder,
        samples,
        dynamic_shapes=shapes,
        opset=job.opset,
        outputs=job.options.outputs,
        matters=partial(_calls.has_positions, job.model) if main == "input_ids" else None,
    )
    job.notes += notes
    return graph
