"""Choose the kind of model, and give the folder its name once it has been checked."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from transformers.utils import logging

from netwright._io.files import StrPath
from netwright.errors import ArgumentError
from netwright.exporter._capture._torch._trace import check_opset
from netwright.exporter._capture._transformers import _copy, _folder, _javascript, _samples
from netwright.exporter._capture._transformers._decoders import export_decoder
from netwright.exporter._capture._transformers._encoders import export_encoder
from netwright.exporter._capture._transformers._job import Job, Options
from netwright.exporter._capture._transformers._loading import _pretrained
from netwright.exporter._capture._transformers._samples import Processor
from netwright.exporter._capture._transformers._seq2seq import export_seq2seq
from netwright.exporter._export import check_samples
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._write._report import Report


def export(
    model: torch.nn.Module | StrPath,
    directory: Path,
    processor: Processor | None,
    samples: Iterable[object] | None,
    options: Options,
    progress: Progress | None,
) -> Report:
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise ArgumentError(
            f"processor is a {type(processor).__name__}. Give a tokenizer or processor of "
            "Transformers, such as AutoTokenizer.from_pretrained returns."
        )
    check_opset(options.opset)
    notes: list[str] = []
    sources: list[Path] = []
    autocast = torch.autocast("cpu", enabled=False)
    with torch.no_grad(), torch.random.fork_rng([]), autocast, ExitStack() as stack:
        progress = progress or stack.enter_context(_progress_bar())
        if any(kind.__name__ == "SentenceTransformer" for kind in type(model).__mro__):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="netwright-"))
            cast(Any, model).save(folder, create_model_card=False)
            model = folder
        if isinstance(model, str | os.PathLike):
            model, saved, sources = _pretrained.load(os.fspath(model))
            processor = saved if processor is None else processor
        reference = _copy.reference(model)
        stage = stack.enter_context(_folder.staging(directory, reference, sources, notes))
        batches = [] if samples is None else _samples.batches(reference, processor, samples, notes)
        job = Job(reference, processor, batches, options, stage / "onnx", progress, notes)
        if (exporter := _exporter(job)) is not export_decoder:
            check_samples(bool(batches), options.goal.max_error)
        report = exporter(job)
        _javascript.describe(stage, reference, processor)
        notes += [*report.notes, *_advice(job)]
        notes += _javascript.obstacles(stage, reference, has_cache=options.outputs is None)
        for name, file in job.sentence.files.items() if job.sentence else ():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, stage / name)
    return replace(report, path=str(directory), notes=notes)


def _exporter(job: Job) -> Callable[[Job], Report]:
    options = job.options
    has_two_parts = job.model.config.is_encoder_decoder
    if not job.model.can_generate() or (options.outputs is not None and not has_two_parts):
        return export_encoder
    if options.dynamic_shapes is not None or options.outputs is not None:
        raise ArgumentError(
            f"{type(job.model).__name__} decodes with a cache, which needs all outputs at every "
            'length. Leave out outputs and dynamic_shapes, or give a decoder outputs=["logits"].'
        )
    return export_seq2seq if has_two_parts else export_decoder


def _advice(job: Job) -> Iterator[str]:
    if job.sentence and "message" in job.sentence.text_settings.get("modality_config", ()):
        yield "sentence-transformers puts each text through the chat template; do so too"
    if job.sentence and job.sentence.prompt:
        yield f"sentence-transformers puts {job.sentence.prompt!r} before each text; do so too"
    if job.model.config.is_encoder_decoder and not job.is_exact and not job.batches:
        yield "give samples, such as 64 texts, to measure the error and to lower it"


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    """Show the stages in one of Transformers' bars, which its `disable_progress_bar` hides."""
    with logging.tqdm(leave=False, mininterval=1) as bar:
        current = ""

        def update(stage: str, done: int, total: int) -> None:
            nonlocal current
            if not logging.is_progress_bar_enabled():
                return
            if stage != current or done < bar.n:
                current = stage
                bar.set_description(stage, refresh=False)
                bar.reset(total)
            bar.update(done - bar.n)

        yield update
