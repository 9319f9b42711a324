"""The commands that edit a net: reroute, cut, split-init and complete."""

import ast
from pathlib import Path
from typing import Annotated, Any

import typer

import netwright
from netwright._io.files import making_folder
from netwright._wording import count_text, plain
from netwright.cli._paths import check_distinct, kind_of, load_net, save_net
from netwright.cli._terminal import show

app = typer.Typer()

_Model = Annotated[Path, typer.Argument(help="An ONNX model or a Caffe2 net.")]
_Output = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write, or a folder for Caffe2.")
]


@app.command()
def reroute(
    model: _Model,
    output: _Output,
    tensor: Annotated[str, typer.Option(help="The tensor whose consumers are rerouted.")],
    op: Annotated[
        list[str],
        typer.Option(
            help="An operator with the arguments that follow the tensor: numbers, lists, or "
            "quoted names of tensors. Repeat it for a chain."
        ),
    ],
    consumer: Annotated[
        list[str] | None, typer.Option(help="A node to reroute, if not all. Repeatable.")
    ] = None,
) -> None:
    """Pass a tensor through new operators.

    \b
    Example: netwright reroute model.onnx --tensor hidden --op "Clip(0.0, 6.0)" -o clipped.onnx
    """
    calls = [_parse_call(text) for text in op]
    check_distinct(output, model)

    def chain(builder: Any, value: Any) -> Any:
        for name, arguments, keywords in calls:
            value = getattr(builder, name)(value, *arguments, **keywords)
        return value

    net = load_net(model)
    count = net.reroute(tensor, chain, consumer)
    save_net(net, output)
    show(f"rerouted {count_text(count, 'consumer')} and wrote {plain(output)}")


def _parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(name) if name[0].isalpha():
                return name, [], {}
            case ast.Call(ast.Name(name), arguments, keywords) if name[0].isalpha():
                named = {str(item.arg): ast.literal_eval(item.value) for item in keywords}
                return name, list(map(ast.literal_eval, arguments)), named
    except (SyntaxError, ValueError):
        pass
    raise typer.BadParameter(
        f"{text!r} is not an operator with literal arguments, such as Relu, \"Mul('mask')\" or "
        '"LeakyRelu(alpha=0.1)".',
        param_hint="--op",
    )


@app.command()
def cut(
    model: _Model,
    output: _Output,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--from", help="A tensor to start at, if not the inputs. Repeatable."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--to", help="A tensor to end at, if not the outputs. Repeatable."),
    ] = None,
) -> None:
    """Keep the part of a net between tensors.

    \b
    Example: netwright cut model.onnx --to features -o backbone.onnx
    """
    check_distinct(output, model)
    part = load_net(model).cut(inputs, outputs)
    save_net(part, output)
    show(f"wrote {plain(output)}, which computes {part.outputs} from {part.inputs}")


@app.command()
def split_init(
    model: _Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write both to.")],
) -> None:
    """Split a net into what runs once and the rest.

    \b
    Writes init_net.onnx and predict_net.onnx, or .pb files for Caffe2.
    Example: netwright split-init model.onnx -o halves
    """
    suffix = ".pb" if kind_of(model) == "caffe2" else ".onnx"
    paths = [output / f"{half}_net{suffix}" for half in ("init", "predict")]
    for path in (output, *paths):
        check_distinct(path, model)
    halves = load_net(model).split_init()
    with making_folder(output, *paths):
        for half, path in zip(halves, paths, strict=True):
            save_net(half, path)
    show(f"wrote {plain(paths[0])} and {plain(paths[1])}")


@app.command()
def complete(
    init: Annotated[Path, typer.Argument(help="The init net.")],
    predict: Annotated[Path, typer.Argument(help="The predict net.")],
    output: _Output,
) -> None:
    """Join an init net and a predict net into one.

    \b
    Example: netwright complete halves/init_net.onnx halves/predict_net.onnx -o model.onnx
    """
    check_distinct(output, init, predict)
    save_net(netwright.Net.complete(load_net(init), load_net(predict)), output)
    show(f"wrote {plain(output)}")
