"""Choose the kind of model, and give the folder its name once it has been checked."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from transformers.utils import logging

from netwright._io.files import StrPath
from netwright.errors import ArgumentError
from netwright.exporter._capture._transformers import _copy, _folder, _samples
from netwright.exporter._capture._transformers._decoders import export_decoder
from netwright.exporter._capture._transformers._encoders import export_encoder
from netwright.exporter._capture._transformers._job import Job
from netwright.exporter._capture._transformers._samples import Processor
from netwright.exporter._capture._transformers._seq2seq import export_seq2seq
from netwright.exporter._export import check_options
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._write._report import Report


def export(
    model: torch.nn.Module,
    directory: StrPath,
    processor: Processor | None,
    samples: Iterable[object] | None,
    max_error: float | None,
    bits: int | None,
    optimize: str,
    progress: Progress,
) -> Report:
    check_options(samples is not None, max_error, bits, optimize)
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise ArgumentError(
            f"processor is a {type(processor).__name__}. Give a tokenizer or processor of "
            "Transformers, such as AutoTokenizer.from_pretrained returns."
        )
    with (
        torch.no_grad(),
        torch.random.fork_rng([]),
        torch.autocast("cpu", enabled=False),
        _folder.staging(Path(directory)) as stage,
    ):
        reference = _copy.reference(model)
        notes: list[str] = []
        batches = [] if samples is None else _samples.batches(reference, processor, samples, notes)
        folder = stage / "onnx"
        job = Job(reference, processor, batches, max_error, bits, optimize, folder, progress, notes)
        if not reference.can_generate():
            report = export_encoder(job)
        elif reference.config.is_encoder_decoder:
            report = export_seq2seq(job)
        else:
            report = export_decoder(job)
        _folder.describe(stage, reference, processor)
    return replace(report, path=str(directory), notes=[*notes, *report.notes, *_advice(job)])


def _advice(job: Job) -> Iterator[str]:
    if not job.model.can_generate():
        return
    if job.bits is not None and not job.batches:
        yield "give samples, such as 64 texts, to measure the error and to lower it"
    if job.optimize == "speed":
        yield (
            'for a browser, export with optimize="size": in WebAssembly, weights that stay '
            "quantised can decode far slower than float32"
        )


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show the stages in one of Transformers' bars, which its `disable_progress_bar` hides."""
    with logging.tqdm(leave=False, mininterval=1) as bar:
        current = ""

        def update(stage: str, done: int, total: int) -> None:
            nonlocal current
            if not logging.is_progress_bar_enabled():
                return
            if stage != current or done < bar.n:
                bar.set_description(current := stage, refresh=False)
                bar.reset(total)
            bar.update(done - bar.n)

        yield update
