"""Export a model that is called once: an encoder, with or without a head."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import nn

from netwright.errors import ExportError
from netwright.exporter import Report
from netwright.exporter._internal import Metric, capture_module
from netwright.integrations._export import _copy, _folder, _samples
from netwright.integrations._export._check import compare_call
from netwright.integrations._export._job import Job
from netwright.integrations._export._samples import Batch
from netwright.integrations._export._step import OPSET

_TARGETS = ("label", "_positions")  # parts of the names of inputs that only a loss reads


def export_encoder(job: Job) -> Report:
    batches = [
        {name: tensor for name, tensor in batch.items() if not any(t in name for t in _TARGETS)}
        for batch in job.batches
    ]
    examples = batches or [_samples.made_up(job.model, job.processor)]
    graph = encoder_graph(job, _copy.traceable(job.model, job.notes), examples)
    compare_call(job.session(graph), job.model, examples[0])
    feeds = [{name: tensor.numpy() for name, tensor in batch.items()} for batch in batches]
    return job.write(graph, _folder.MODEL, feeds, Metric(), job.max_error)


def encoder_graph(job: Job, encoder: nn.Module, batches: Sequence[Batch]) -> ir.Model:
    """Capture with a dynamic batch size and length, under the names that the ecosystem uses."""
    job.progress("tracing the encoder", 0, 1)
    first, axes = batches[0], {}
    for name, tensor in first.items():
        if any(name not in batch for batch in batches):
            raise ExportError(
                f"only some of the samples have {name!r}. Give it in all, or in none."
            )
        axes[name] = {
            number: f"{name}_dim{number}"
            for number, size in enumerate(tensor.shape)
            if any(batch[name].shape[number] != size for batch in batches)
        }
        if tensor.ndim == 2:  # tokens or a waveform
            axes[name][1] = "sequence_length"
        if tensor.ndim:
            axes[name][0] = "batch_size"
    samples = [{**batch, "return_dict": True} for batch in batches]
    net, _, notes = capture_module(encoder, samples, dynamic_shapes=axes, opset=OPSET)
    job.notes += notes
    return net.ir
