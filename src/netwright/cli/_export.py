"""The export command."""

from pathlib import Path
from typing import Annotated

import typer

import netwright
from netwright._extras import needs_extra
from netwright.cli._paths import check_distinct, require_net
from netwright.cli._terminal import progress, show, show_json
from netwright.errors import ArgumentError

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True})
def export(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="An ONNX model or a Caffe2 net.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .onnx file, or a folder to stay Caffe2.")
    ],
    max_error: Annotated[
        float | None, typer.Option(help="The error to stay within. Needs --samples.")
    ] = None,
    bits: Annotated[int | None, typer.Option(help="One width for all: 2 to 8, or 16.")] = None,
    samples: Annotated[
        list[Path] | None,
        typer.Option(help="One or more .npz files, each a batch of real inputs by name."),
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
    plot: Annotated[Path | None, typer.Option(help="Draw size against error here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Shrink a model, losslessly unless told otherwise.

    \b
    Example: netwright export model.onnx -o small.onnx --max-error 0.02 --samples batch*.npz
    Example: netwright export model.onnx -o small.onnx --bits 8
    """
    from netwright.cli._samples import read_batch, read_shapes

    if context.args and not samples:
        raise typer.BadParameter(f"{context.args[0]!r} is one argument too many.")
    if max_error is not None and (bits is not None or not samples):
        raise typer.BadParameter(
            "it needs --samples, and excludes --bits.", param_hint="--max-error"
        )
    files, shapes = [*(samples or ()), *map(Path, context.args)], read_shapes(shape or ())
    require_net(model)
    check_distinct(output, model, *files)
    if plot is not None:
        with needs_extra("--plot"):
            from netwright.exporter._internal import check_target
        check_target(plot)
        if not files:
            raise ArgumentError("--plot draws a measured error. Give --samples too.")
    try:
        with progress() as update:
            report = netwright.export(
                model,
                output,
                samples=[read_batch(file) for file in files] or None,
                max_error=max_error,
                bits=bits,
                exclude=exclude or (),
                opset=opset,
                shapes=shapes,
                progress=update,
            )
    except ArgumentError as error:
        message = str(error)
        for number, file in enumerate(files):
            message = message.replace(f"samples[{number}]", str(file))
        raise ArgumentError(message) from None
    if plot is not None:
        report.plot(plot)
    if as_json:
        show_json(report.to_dict())
    else:
        show(str(report))
