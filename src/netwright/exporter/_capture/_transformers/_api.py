"""`export`, which imports Transformers only when it is called."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from netwright._extras import needs_extra
from netwright._io.files import StrPath
from netwright._io.storage import local_path
from netwright.exporter._export import check_metric, check_options, names_in
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import MetricFunction
from netwright.exporter._search._propose import Goal
from netwright.exporter._targets import TARGETS
from netwright.exporter._write._report import Report

if TYPE_CHECKING:
    from torch import nn

    from netwright.exporter._capture._transformers._samples import Processor


def export(
    model: "nn.Module | StrPath",
    directory: StrPath,
    *,
    processor: "Processor | None" = None,
    samples: Iterable[object] | None = None,
    max_error: float | None = None,
    bits: int | None = None,
    optimize: Literal["size", "speed"] = "size",
    target: Literal["cpu", "web", "portable"] = "cpu",
    metric: MetricFunction | Literal["accuracy"] | None = None,
    labels: Iterable[Any] | None = None,
    outputs: Iterable[str] | None = None,
    exclude: Iterable[str] = (),
    dynamic_shapes: Any = None,
    opset: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a Transformers model as a folder that ONNX Runtime and transformers.js run.

    - `model` is a model, its folder or its name on the Hub. It may be a peft adapter or a
      sentence-transformers model. It is not changed: adapters are merged into a float32 copy.
    - A decoder becomes `onnx/model.onnx`, with a key-value cache. An encoder-decoder becomes
      `onnx/encoder_model.onnx` and `onnx/decoder_model_merged.onnx`, and any other model
      `onnx/model.onnx`. The configs and the files of `processor` are written beside them.
    - `samples` are batches of the model's inputs or, with a processor, texts, chats, sounds or
      images. The other options are as for `nw.export`. A decoder also calibrates on text that
      it samples itself, so it needs no `samples`.
    - With `target="web"`, quantised graphs end in `_quantized.onnx`: transformers.js' `"q8"`.
    - For a model that generates, the error is the mean KL divergence of the next token's
      distribution, in nats, over real tokens. `outputs=["logits"]` leaves out a decoder's cache.
      For sentence-transformers, the error is that of the output `sentence_embedding`.
    - The export decodes several steps beside `model`. If they differ, it raises `ExportError`
      and leaves `directory` as it was.
    - Without `progress`, a bar shows, which `transformers.logging.disable_progress_bar()` hides.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
    >>> nw.integrations.transformers.export(model, "tiny").path
    'tiny'
    >>> nw.Net.load("tiny/onnx/model.onnx").outputs
    ['logits', 'present.0.key', 'present.0.value']
    """
    check_options(max_error, bits, optimize, target)
    check_metric(metric, samples, labels)
    with needs_extra("exporting a Transformers model"):
        from netwright.exporter._capture._transformers import _job, _pipeline

    goal = Goal(TARGETS[target], max_error, bits, optimize, exclude=names_in(exclude))
    kept = None if outputs is None else names_in(outputs)
    options = _job.Options(goal, metric, labels, kept, dynamic_shapes, opset)
    return _pipeline.export(model, local_path(directory), processor, samples, options, progress)
