"""The export command."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

import netwright
from netwright._io.kinds import kind_of
from netwright._io.outputs import check_outputs
from netwright.cli._paths import require_net
from netwright.cli._terminal import progress, show, show_json
from netwright.errors import ArgumentError

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True})
def export(
    context: typer.Context,
    model: Annotated[
        Path,
        typer.Argument(help="An ONNX model, a Caffe2 net, or a Transformers folder or Hub name."),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="The .onnx file, or a folder for Caffe2 and Transformers."
        ),
    ],
    max_error: Annotated[
        float | None,
        typer.Option(help="The error to stay within. Needs --samples, but for a decoder."),
    ] = None,
    bits: Annotated[int | None, typer.Option(help="One width for all: 2 to 8, or 16.")] = None,
    optimize: Annotated[
        Literal["size", "speed"], typer.Option(help="Find the smallest file, or the fastest.")
    ] = "size",
    target: Annotated[
        Literal["cpu", "web", "portable"],
        typer.Option(help="Where it will run: native ONNX Runtime, a browser, or any runtime."),
    ] = "cpu",
    samples: Annotated[
        list[Path] | None,
        typer.Option(
            help="One or more .npz files, each a batch of real inputs by name. For a Transformers "
            "model, also images, WAV files, and text files with one text a line."
        ),
    ] = None,
    metric: Annotated[
        Literal["accuracy"] | None,
        typer.Option(help="Measure the loss of top-1 accuracy. Needs --labels."),
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(
            help="The name of the class numbers in each --samples file, or .npy files of them: "
            "one for each batch, or one for all."
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Outputs to keep, with commas between."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,3,224,224", help="An input's shape, without samples. Repeatable."
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help="A weight to keep exact; * is a wildcard. Repeatable.")
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The ONNX opset to convert to.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw size, or time, against error here.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Make a model smaller or faster; losslessly, unless told otherwise.

    \b
    Example: netwright export model.onnx -o small.onnx --max-error 0.02 --samples batch*.npz
    Example: netwright export model.onnx -o fast.onnx --bits 8 --optimize speed
    """
    from netwright.cli._samples import read_batch, read_samples, read_shapes, take_labels

    if context.args and not samples:
        raise typer.BadParameter(f"{context.args[0]!r} is one argument too many.")
    is_pretrained = _is_pretrained(model)
    if max_error is not None and (bits is not None or not (samples or is_pretrained)):
        raise typer.BadParameter(
            "it needs --samples, and excludes --bits.", param_hint="--max-error"
        )
    if (metric or labels) and not samples:
        raise typer.BadParameter("they need --samples.", param_hint="--metric and --labels")
    if optimize == "speed" and max_error is None and bits is None:
        raise typer.BadParameter("speed needs --max-error or --bits.", param_hint="--optimize")
    files, label_options = _sorted_out(samples or [], labels or [], context.args)
    shapes = read_shapes(shape or ())
    if not is_pretrained and kind_of(model) != "pickle":  # the exporter has advice on those
        require_net(model)
    inputs = [*files, *filter(Path.exists, map(Path, label_options))]
    check_outputs([output, *filter(None, [plot])], [model, *inputs])
    if plot is not None:
        _check_plot(plot, files)
    if is_pretrained and shapes:
        raise typer.BadParameter("it is not for a Transformers model.", param_hint="--shape")
    items = [
        (file, item)
        for file in files
        for item in (read_samples(file) if is_pretrained else [read_batch(file)])
    ]
    batches = [item for _, item in items]
    classes = take_labels(label_options or ["labels"], batches) if metric or labels else None
    from netwright.exporter import _internal

    run = _internal.export if is_pretrained else partial(netwright.export, shapes=shapes)
    with progress() as update:
        try:
            report = run(
                model,
                output,
                samples=batches if files else None,
                max_error=max_error,
                bits=bits,
                optimize=optimize,
                target=target,
                metric=None if classes is None else "accuracy",
                labels=classes,
                outputs=",".join(outputs).split(",") if outputs else None,
                exclude=exclude or (),
                opset=opset,
                progress=update,
            )
        except ArgumentError as error:
            raise _naming_files(error, [file for file, _ in items]) from None
    if plot is not None:
        report.plot(plot)
    if as_json:
        show_json(report.to_dict())
    else:
        show(str(report))


def _sorted_out(
    samples: Sequence[Path], labels: Sequence[str], extras: Sequence[str]
) -> tuple[list[Path], list[str]]:
    """Give the further files of a shell's `*.npz` and `*.npy` to their options."""
    more_labels = [name for name in extras if labels and name.lower().endswith(".npy")]
    more_samples = [Path(name) for name in extras if name not in more_labels]
    return [*samples, *more_samples], [*labels, *more_labels]


def _check_plot(plot: Path, files: Sequence[Path]) -> None:
    from netwright.exporter._internal import check_target

    check_target(plot)
    if not files:
        raise ArgumentError("--plot draws a measured error. Give --samples too.")


def _is_pretrained(model: Path) -> bool:
    """Tell a folder of Transformers, or a name on the Hub: owner/name, where no such path is."""
    if model.exists():
        marks = "config.json", "adapter_config.json", "modules.json"
        return any((model / mark).is_file() for mark in marks)
    is_file_name = model.suffix.lower() in (".onnx", ".pb", ".pbtxt", ".pt", ".pth", ".ort")
    return len(model.parts) == 2 and not model.parent.exists() and not is_file_name


def _naming_files(error: ArgumentError, files: Sequence[Path]) -> ArgumentError:
    message = str(error)
    for number, file in enumerate(files):
        message = message.replace(f"samples[{number}]", str(file))
        message = message.replace(f"labels[{number}]", f"the array of labels for {file}")
    return ArgumentError(message)
