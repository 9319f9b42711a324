"""The commands that edit a net: each loads it, makes one call and saves the result."""

import ast
import re
from pathlib import Path
from typing import Annotated

import typer

import netwright
from netwright._io.outputs import check_outputs, writing_folder
from netwright._wording import count_text, plain, suggestion
from netwright.cli._paths import kind_of, load_net, save_net
from netwright.cli._terminal import show, show_json, show_table
from netwright.errors import ArgumentError

app = typer.Typer()

_Model = Annotated[Path, typer.Argument(help="An ONNX model or a Caffe2 net.")]
_Output = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write, or a folder for Caffe2.")
]
_Onnx = Annotated[Path, typer.Argument(help="An ONNX model.")]
_OnnxOutput = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]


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

    def chain(builder: object, value: object) -> object:
        for name, arguments, keywords in calls:
            value = getattr(builder, name)(value, *arguments, **keywords)
        return value

    net = load_net(model, output)
    count = net.reroute(tensor, chain, consumer)
    save_net(net, output)
    show(f"rerouted {count_text(count, 'consumer')} and wrote {plain(output)}")


def _parse_call(text: str) -> tuple[str, list[object], dict[str, object]]:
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
    part = load_net(model, output).cut(inputs, outputs)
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
    check_outputs([output], [model])
    net = load_net(model, *paths)
    with writing_folder(output, is_entry=lambda file: file.stem == "predict_net") as stage:
        for half, path in zip(net.split_init(), paths, strict=True):
            save_net(half, stage / path.name)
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
    save_net(netwright.Net.complete(load_net(init, output), load_net(predict, output)), output)
    show(f"wrote {plain(output)}")


@app.command()
def join(
    first: Annotated[Path, typer.Argument(help="The ONNX model that runs first.")],
    second: Annotated[Path, typer.Argument(help="The ONNX model that reads from it.")],
    output: _OnnxOutput,
    connect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=TENSOR",
            help="An input of the second model, and the tensor of the first that feeds it. "
            "Repeatable. Not needed for one output and one input.",
        ),
    ] = None,
) -> None:
    """Put one model in front of another.

    \b
    Example: netwright join preprocess.onnx model.onnx --connect x=pixels -o whole.onnx
    """
    front = load_net(first, output)
    back = load_net(second, output)
    pairs = _pairs(connect or [], "--connect", "INPUT=TENSOR")
    if not pairs and (len(front.outputs), len(back.inputs)) != (1, 1):
        raise ArgumentError(
            f"{first} gives {front.outputs}, and {second} takes {back.inputs}. Say what feeds "
            "what, with --connect INPUT=TENSOR."
        )
    whole = netwright.Net.join(front, back, connect=pairs or {back.inputs[0]: front.outputs[0]})
    whole.save(output)
    show(f"wrote {plain(output)}, which computes {whole.outputs} from {whole.inputs}")


def _pairs(options: list[str], flag: str, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in options:
        key, equals, text = option.partition("=")
        if not key or not equals:
            raise typer.BadParameter(f"{option!r} is not {form}.", param_hint=flag)
        if pairs.setdefault(key, text) != text:
            raise typer.BadParameter(f"{key!r} is given twice.", param_hint=flag)
    return pairs


@app.command()
def set_shape(
    model: _Onnx,
    output: _OnnxOutput,
    shape: Annotated[
        list[str],
        typer.Option(
            "--shape",
            "--axis",
            metavar="NAME=N,3,224,224",
            help="An input and its axes, or one axis by its name, as in batch=8. A number fixes an "
            "axis, and a name or ? frees it. Repeatable.",
        ),
    ],
    constant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=FORMULA",
            help="What a constant that may hold the old size is: 'fixed', or a formula such as "
            "T-1. Repeatable.",
        ),
    ] = None,
) -> None:
    """Free or fix inputs' axes through the whole model.

    \b
    Example: netwright set-shape model.onnx --shape x=N,3,224,224 -o dynamic.onnx
    Example: netwright set-shape dynamic.onnx --axis N=8 -o fixed.onnx
    """
    from netwright._onnx.feeds import real_inputs, type_text

    shapes = {name: _dims(text) for name, text in _pairs(shape, "--shape", "NAME=AXES").items()}
    constants = _pairs(constant or [], "--constant", "NAME=FORMULA")
    net = load_net(model, output)
    for name, dims in shapes.items():
        is_axis = len(dims) == 1 and name not in net.inputs
        net.set_shape(name, dims[0] if is_axis else dims, constants=constants)
        # A formula has been written into the net, and may have replaced its constant.
        constants = {key: text for key, text in constants.items() if text == "fixed"}
    net.save(output)
    show(f"wrote {plain(output)}")
    ends = {"input": real_inputs(net.ir), "output": list(net.ir.graph.outputs)}
    rows = [(role, value.name, type_text(value)) for role in ends for value in ends[role]]
    show_table(rows, align="<<<", indent=2)


def _dims(text: str) -> list[int | str | None]:
    is_sizes = re.fullmatch(r"[A-Z]?\d*(x\d+)+", text)  # as in 1x3x224x224
    words = [word.strip() for word in text.split("x" if is_sizes else ",")] if text else []
    if not all(re.fullmatch(r"[0-9]{1,18}|[^\W\d]\w*|\?|-1", word) for word in words):
        raise typer.BadParameter(
            f"{text!r} is not a list of sizes and names, as in N,3,224,224.", param_hint="--shape"
        )
    return [None if w in ("?", "-1") else int(w) if w.isdecimal() else w for w in words]


@app.command()
def to_opset(
    model: _Onnx,
    output: _OnnxOutput,
    opset: Annotated[int, typer.Option(help="The version of ONNX's standard operators.")],
) -> None:
    """Move a model to another opset, keeping what each operator means.

    \b
    Example: netwright to-opset model.onnx --opset 21 -o newer.onnx
    """
    net = load_net(model, output)
    old = net.opset
    net.to_opset(opset)
    net.save(output)
    show(f"moved from opset {old} to {opset} and wrote {plain(output)}")


@app.command()
def rename(
    model: _Model,
    output: _Output,
    names: Annotated[
        list[str],
        typer.Argument(metavar="OLD=NEW...", help="Tensors or nodes, each with its new name."),
    ],
) -> None:
    """Rename inputs, outputs, other tensors or nodes, one after the other.

    \b
    Example: netwright rename model.onnx input.1=image 495=logits -o renamed.onnx
    """
    pairs = _pairs(names, "OLD=NEW", "OLD=NEW")
    net = load_net(model, output)
    for old, new in pairs.items():
        net.rename(old, new)
    save_net(net, output)
    show(f"wrote {plain(output)}, which computes {net.outputs} from {net.inputs}")


@app.command()
def metadata(
    model: _Onnx,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write, after a change.")
    ] = None,
    updates: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A property to set. Repeatable."),
    ] = None,
    delete: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A property to delete. Repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show or change a model's string properties.

    \b
    Example: netwright metadata model.onnx
    Example: netwright metadata model.onnx --set labels=cat,dog -o labelled.onnx
    """
    pairs = _pairs(updates or [], "--set", "KEY=VALUE")
    if bool(pairs or delete) != (output is not None):
        raise typer.BadParameter("--set and --delete need it, and it needs one.", param_hint="-o")
    net = load_net(model, *filter(None, [output]))
    if output is not None:
        for key in dict.fromkeys(delete or ()):
            if net.metadata.pop(key, None) is None:
                hint = suggestion(key, net.metadata)
                raise ArgumentError(f"{model} has no property {key!r} to delete. {hint}")
        net.metadata.update(pairs)
        net.save(output)
    if as_json:
        show_json(dict(net.metadata))
        return
    if output is not None:
        show(f"wrote {plain(output)}")
    if net.metadata:
        show_table(net.metadata.items(), align="<<")
    else:
        show("no metadata")
