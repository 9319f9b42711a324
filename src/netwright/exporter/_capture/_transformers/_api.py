"""The two ways in: a model, or a folder. Transformers is imported only when one is called."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from netwright._extras import needs_extra
from netwright._io.files import StrPath
from netwright.exporter._export import check_options
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._write._report import Report

if TYPE_CHECKING:
    from torch import nn

    from netwright.exporter._capture._transformers._samples import Processor


def export(
    model: "nn.Module",
    directory: StrPath,
    *,
    processor: "Processor | None" = None,
    samples: Iterable[object] | None = None,
    max_error: float | None = None,
    bits: int | None = None,
    optimize: Literal["size", "speed"] = "size",
) -> Report:
    """Write a Transformers model as a folder that ONNX Runtime and transformers.js run.

    - A decoder becomes `onnx/model.onnx`, with a key-value cache. An encoder-decoder becomes
      `onnx/encoder_model.onnx` and `onnx/decoder_model_merged.onnx`, and any other model
      `onnx/model.onnx`. The configs and the files of `processor` are written beside them.
    - `model` is not changed: peft adapters are merged into a float32 copy.
    - `samples` are batches of the model's inputs or, with a `processor`, texts, chats, sounds or
      images. `max_error`, `bits` and `optimize` are as for `nw.export`. Choose `"speed"` for
      native ONNX Runtime, and keep `"size"` for a browser.
    - For a model that generates, the error is the mean KL divergence of the next token's
      distribution, in nats, over real tokens.
    - The export decodes several steps beside `model`. If they differ, it raises `ExportError`
      and leaves `directory` as it was.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
    >>> nw.integrations.transformers.export(model, "tiny").path
    'tiny'
    >>> nw.Net.load("tiny/onnx/model.onnx").outputs
    ['logits', 'present.0.key', 'present.0.value']
    """
    from netwright.exporter._capture._transformers import _pipeline

    with _pipeline.progress_bar() as progress:
        return _pipeline.export(
            model, directory, processor, samples, max_error, bits, optimize, progress
        )


def export_folder(
    source: StrPath,
    directory: StrPath,
    *,
    samples: Iterable[object] | None,
    max_error: float | None,
    bits: int | None,
    optimize: str,
    progress: Progress,
) -> Report:
    """Export what `save_pretrained` wrote: a model or an adapter, and any processor."""
    with needs_extra("exporting a Transformers folder"):
        from netwright.exporter._capture._transformers import _pipeline, _pretrained

    check_options(samples is not None, max_error, bits, optimize)  # before the slow load
    model, processor = _pretrained.load(Path(source))
    return _pipeline.export(
        model, directory, processor, samples, max_error, bits, optimize, progress
    )
