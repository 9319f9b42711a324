"""The commands that take a file of any kind: inspect, verify, diff and convert."""

from pathlib import Path
from typing import Annotated

import typer

from netwright._io.kinds import DESCRIPTIONS, Kind
from netwright._io.storage import is_url, locate
from netwright.cli._paths import check_distinct, kind_of
from netwright.errors import ArgumentError, FileError

app = typer.Typer()

_File = Annotated[
    str, typer.Argument(help="An archive, a run's directory, an ONNX model or a Caffe2 folder.")
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def inspect(file: _File, as_json: _Json = False) -> None:
    """Show what a file holds, or list a run's checkpoints.

    \b
    Example: netwright inspect model.onnx
    """
    if _readable_kind(file) == "archive":
        from netwright.cli import _archives

        _archives.inspect(locate(file), as_json=as_json)
    else:
        from netwright.cli import _nets

        _nets.inspect(Path(file), as_json=as_json)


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

        _nets.verify(Path(file))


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
    as_json: _Json = False,
) -> None:
    """Compare two files; exit with 1 if they differ.

    \b
    Example: netwright diff model.onnx small.onnx --samples batch.npz
    """
    kind, other = _readable_kind(a), _readable_kind(b)
    if kind != other:
        raise ArgumentError(
            f"{a} is {DESCRIPTIONS[kind]}, but {b} is {DESCRIPTIONS[other]}. "
            "Give two files of one kind."
        )
    if kind == "archive":
        from netwright.cli import _archives

        if samples:
            raise ArgumentError(f"{a} is an archive, which cannot be run. Leave out --samples.")
        differ = _archives.diff(locate(a), locate(b), as_json=as_json)
    else:
        from netwright.cli import _diff

        differ = _diff.diff(Path(a), Path(b), samples=samples or [], as_json=as_json)
    raise typer.Exit(int(differ))


@app.command()
def convert(
    source: Annotated[
        str, typer.Argument(help="A .pt file, an archive, a run's directory or a Caffe2 folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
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

    An incremental or sharded checkpoint becomes one file that stands alone.

    \b
    Example: netwright convert model.pt -o model.safetensors
    Example: netwright convert squeezenet/ -o squeezenet.onnx --shape data=1,3,227,227
    """
    kind = _kind(source)
    check_distinct(output, Path(source), *([samples] if samples else []))
    if kind == "onnx":
        raise FileError(f"{source} is already ONNX. To shrink it, use `netwright export`.")
    if kind == "caffe2":
        from netwright.cli import _caffe2

        _caffe2.convert(Path(source), output, samples=samples, shapes=shape or [], opset=opset)
    elif samples or shape or opset:
        raise ArgumentError(
            f"{source} is {DESCRIPTIONS[kind]}. Leave out --samples, --shape and --opset, "
            "which are for Caffe2 nets."
        )
    else:
        from netwright.cli import _archives

        _archives.convert(locate(source), output, from_pickle=kind == "pickle")


def _kind(path: str) -> Kind:
    """A run's directory is read as an archive, and so is whatever a URL names."""
    kind = "archive" if is_url(place := locate(path)) else kind_of(Path(place))
    return "archive" if kind == "run" else kind


def _readable_kind(path: str) -> Kind:
    if (kind := _kind(path)) == "pickle":
        raise FileError(
            f"{path} is a PyTorch pickle. Turn it into an archive first: "
            f"netwright convert {path} -o {Path(path).with_suffix('.safetensors')}"
        )
    return kind
