"""The commands that take a file of any kind: inspect, verify, diff, convert and average."""

import io
import json
import os
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from netwright._io import kinds
from netwright._io.kinds import DESCRIPTIONS, Kind, models_in
from netwright._io.outputs import check_outputs
from netwright._io.storage import is_url, locate
from netwright.cli._paths import kind_of
from netwright.cli._terminal import show, show_json, shown
from netwright.errors import ArgumentError, FileError

app = typer.Typer()

_File = Annotated[
    str,
    typer.Argument(help="An archive, a run's directory, an ONNX model or folder, or a Caffe2 net."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Key = Annotated[str | None, typer.Option(help="Archives: only this entry, such as model.")]
_Output = Annotated[str, typer.Option("--output", "-o", help="The file to write.")]


@app.command()
def inspect(
    file: _File,
    find: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="List the tensors with this in their name; * is any text."
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Runs: draw the metrics in this .png, .svg or .pdf file.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Show what a file holds, or list a run's checkpoints and their metrics.

    \b
    Example: netwright inspect model.onnx
    Example: netwright inspect runs/demo --plot metrics.png
    """
    if _readable_kind(file) == "archive":
        from netwright.cli import _archives

        _archives.inspect(locate(file), as_json=as_json, find=find, plot=plot)
    elif plot is not None:
        raise ArgumentError(f"{file} is a net, which has no metrics. Leave out --plot.")
    else:
        from netwright.cli import _nets

        _for_each_net(partial(_nets.inspect, as_json=as_json, find=find), file, as_json=as_json)


@app.command()
def verify(file: _File) -> None:
    """Check that a file, or every checkpoint of a run, is whole and loads.

    \b
    Example: netwright verify runs/demo/step-000000500.safetensors
    """
    if _readable_kind(file) == "archive":
        from netwright.cli import _archives

        _archives.verify(locate(file))
    else:
        from netwright.cli import _nets

        _for_each_net(_nets.verify, file)


@app.command()
def diff(
    a: _File,
    b: _File,
    samples: Annotated[
        list[Path] | None,
        typer.Option(
            help="An .npz batch to compare two nets on; by default one is made up. Repeatable."
        ),
    ] = None,
    key: _Key = None,
    as_json: _Json = False,
) -> None:
    """Compare two files; exit with 1 if they differ.

    \b
    Example: netwright diff model.onnx small.onnx --samples batch.npz
    """
    kind = _readable_kind(a)
    other = _readable_kind(b)
    if kind != other:
        raise ArgumentError(
            f"{a} is {DESCRIPTIONS[kind]}, but {b} is {DESCRIPTIONS[other]}. "
            "Give two files of one kind."
        )
    if kind == "archive":
        from netwright.cli import _archives

        if samples:
            raise ArgumentError(f"{a} is an archive, which cannot be run. Leave out --samples.")
        differ = _archives.diff(locate(a), locate(b), as_json=as_json, key=key)
    else:
        from netwright.cli import _diff

        _refuse_key(a, key)
        compare = partial(_diff.diff, samples=samples or [], as_json=as_json)
        differ = _for_each_net(compare, a, b, as_json=as_json)
    raise typer.Exit(int(differ))


@app.command()
def convert(
    source: Annotated[
        str, typer.Argument(help="A .pt file, an archive, a run's directory or a Caffe2 folder.")
    ],
    output: _Output,
    key: _Key = None,
    samples: Annotated[
        Path | None,
        typer.Option(help="Caffe2: an .npz batch that gives the inputs' shapes and types."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,224,224", help="Caffe2: an input's shape. Repeatable."),
    ] = None,
    opset: Annotated[int | None, typer.Option(help="Caffe2: the ONNX opset to write.")] = None,
) -> None:
    """Convert .pt to an archive and back, or Caffe2 to ONNX.

    An incremental or sharded checkpoint becomes one file that stands alone. With --key, a
    model's weights become a flat safetensors file that load_state_dict takes.

    \b
    Example: netwright convert model.pt -o model.safetensors
    Example: netwright convert runs/demo --key model -o model.safetensors
    Example: netwright convert squeezenet/ -o squeezenet.onnx --shape data=1,3,227,227
    """
    kind = _kind(source)
    # A run's directory may take the output, and its files are checked once they are known.
    inputs = [] if kind == "archive" and os.path.isdir(source) else [source]
    check_outputs([output], [*inputs, *([samples] if samples else [])])
    if kind == "onnx":
        raise FileError(f"{source} is already ONNX. To shrink it, use `netwright export`.")
    if kind == "caffe2":
        from netwright.cli import _caffe2

        _refuse_key(source, key)
        _caffe2.convert(
            Path(source), Path(output), samples=samples, shapes=shape or [], opset=opset
        )
    elif samples or shape or opset:
        raise ArgumentError(
            f"{source} is {DESCRIPTIONS[kind]}. Leave out --samples, --shape and --opset, "
            "which are for Caffe2 nets."
        )
    else:
        from netwright.cli import _archives

        _archives.convert(locate(source), locate(output), from_pickle=kind == "pickle", key=key)


@app.command()
def average(
    run: Annotated[str, typer.Argument(help="A run's directory.")],
    output: _Output,
    last: Annotated[int, typer.Option(min=1, help="How many of the newest checkpoints.")] = 3,
    key: Annotated[str, typer.Option(help="The entry that holds the weights.")] = "model",
) -> None:
    """Average the weights of a run's last checkpoints.

    Floating-point tensors are summed in float64, and integers come from the newest.

    \b
    Example: netwright average runs/demo --last 3 --key model -o averaged.safetensors
    """
    if (kind := _kind(run)) != "archive":
        raise FileError(f"{run} is {DESCRIPTIONS[kind]}. Give the directory of a run.")
    from netwright.cli import _archives

    _archives.average(locate(run), locate(output), last=last, key=key)


def _refuse_key(net: str, key: str | None) -> None:
    if key is not None:
        raise ArgumentError(f"{net} is a net, which has no entries. Leave out --key.")


def _for_each_net(command: Callable[..., object], *paths: str, as_json: bool = False) -> bool:
    """Run a command on nets, or on each model of folders. Say whether it ever returned True."""
    nets = [{str(name): Path(path, name) for name in models_in(path)} for path in paths]
    if all(len(own) < 2 for own in nets):
        only = (next(iter(own.values()), Path(path)) for own, path in zip(nets, paths, strict=True))
        return bool(command(*only))
    if any(own.keys() != nets[0].keys() for own in nets):
        raise ArgumentError(
            f"{paths[0]} has the models {[*nets[0]]}, but {paths[1]} has {[*nets[1]]}. "
            "Give the paths of two of them."
        )
    results = []
    documents = {}
    for name in nets[0]:
        if not as_json:
            show(f"{shown(name)}:")
        with redirect_stdout(io.StringIO()) if as_json else nullcontext() as printed:
            results.append(command(*(own[name] for own in nets)))
        if printed is not None:
            documents[name] = json.loads(printed.getvalue())
    if as_json:
        show_json({"kind": "folder", "models": documents})
    return any(results)


def _kind(path: str) -> Kind:
    """A run's directory is read as an archive, and so is whatever a URL names."""
    place = locate(path)
    if is_url(place):
        return "archive"
    if os.path.isdir(place) and kinds.kind_of(place) == "folder" and models_in(place):
        return "onnx"
    kind = kind_of(Path(place))
    return "archive" if kind == "run" else kind


def _readable_kind(path: str) -> Kind:
    if (kind := _kind(path)) == "pickle":
        raise FileError(
            f"{path} is a PyTorch pickle. Turn it into an archive first: "
            f"netwright convert {path} -o {Path(path).with_suffix('.safetensors')}"
        )
    return kind
