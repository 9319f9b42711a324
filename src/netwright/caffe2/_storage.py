"""`load` and `save`: which files hold a net."""

from contextlib import ExitStack
from pathlib import Path

from netwright._io.files import StrPath, making_folder, replacing
from netwright._onnx.index import Index
from netwright.caffe2 import _complete, _netdef
from netwright.caffe2._dialect import CAFFE2
from netwright.caffe2._emit import emit
from netwright.caffe2._lift import check_pair
from netwright.caffe2._origins import header_of
from netwright.caffe2._schema import Proto
from netwright.errors import ArgumentError, ConversionError, MissingFileError
from netwright.graph import Net
from netwright.graph._internal import dialect_of

SUFFIXES = (".pb", *_netdef.TEXT_SUFFIXES)
_TEXTS = "netwright.caffe2.texts"


def load(predict_net: StrPath, init_net: StrPath | None = None) -> Net:
    """Open a predict net and its init net, or a folder that holds both.

    A `.pbtxt` file is text, and any other binary. One file may also come alone: a predict net,
    whose weights are then inputs; an init net; or a complete net, whose init operators are marked.

    >>> from pathlib import Path
    >>> _ = Path("predict_net.pbtxt").write_text('op { type: "Relu" input: "x" output: "y" }')
    >>> nw.caffe2.load("predict_net.pbtxt")
    <Caffe2 Net of 1 nodes: ['x'] -> ['y']>
    """
    path, init_path = files_of(Path(predict_net), None if init_net is None else Path(init_net))
    texts: _netdef.Texts = {}
    predict = _netdef.read(path, texts)
    init = None if init_path is None else _netdef.read(init_path, texts)
    if not predict.op and not predict.external_output:
        raise ConversionError(
            f"{path} holds no Caffe2 operator. It is cut short, or a protobuf file of another "
            "kind. Check the path."
        )
    try:
        was_complete = False
        if init is not None:
            check_pair(init, predict)
        elif _complete.is_complete(predict):
            init, predict, was_complete = _complete.separate(predict)
            check_pair(init, predict)
        elif _complete.is_init(predict) and not path.name.startswith("predict_net"):
            init, predict = predict, None
        model = CAFFE2.model(init, predict, was_complete=was_complete)
        model.meta[_TEXTS] = texts
        return Net(model)
    except ConversionError as error:
        place = f"{path}" if init_path is None else f"predict net {path}, init net {init_path}"
        raise ConversionError(f"{place}: {error}") from None


def files_of(path: Path, init: Path | None = None) -> tuple[Path, Path | None]:
    """Return the files of the predict net and the init net. In a folder, binary goes first."""
    if not path.is_dir():
        return path, init
    predict, own = (
        next((file for s in SUFFIXES if (file := path / f"{half}_net{s}").exists()), None)
        for half in ("predict", "init")
    )
    if predict is None:
        raise MissingFileError(
            f"{path} holds no predict_net.pb. Give the paths of the predict net and the init net."
        )
    return predict, init or own


def save(net: Net, directory: StrPath) -> None:
    """Write `init_net.pb` and `predict_net.pb` into a folder, or the one half that the net is.

    A path that ends in `.pb` or `.pbtxt` gets one file instead: a complete net, or that half.
    An unedited net is written as it came.

    >>> from pathlib import Path
    >>> _ = Path("predict_net.pbtxt").write_text('op { type: "Relu" input: "x" output: "y" }')
    >>> nw.caffe2.save(nw.caffe2.load("predict_net.pbtxt"), "binary")
    >>> [file.name for file in Path("binary").iterdir()]
    ['predict_net.pb']
    """
    require_caffe2(net, "Net.save")
    model, path = net.ir, Path(directory)
    if path.suffix == ".onnx":
        raise ArgumentError(
            f"{path} would hold Caffe2 under an ONNX name. Give a folder, or convert the net with "
            "`netwright convert` or nw.caffe2.to_onnx."
        )
    Index(model)  # refuses a cycle made through `ir`
    init, predict = emit(model)
    if path.suffix in SUFFIXES and not path.is_dir():
        if init is not None and predict is not None:
            predict = _complete.merge(init, predict, header_of(model), net.inputs)
        _write({path: predict or init}, model.meta.get(_TEXTS, {}))
        return
    halves = {path / "init_net.pb": init, path / "predict_net.pb": predict}
    files = {file: half for file, half in halves.items() if half is not None}
    with making_folder(path, *files):
        _write(files, {})


def _write(files: dict[Path, Proto], texts: _netdef.Texts) -> None:
    with ExitStack() as stack:  # no file takes its name before all are written
        for file, net in files.items():
            if not net.op and not net.ByteSize():
                net.name = ""  # two bytes: an empty file looks like a failed copy
            stack.enter_context(replacing(file)).write_bytes(_netdef.encode(file, net, texts))


def require_caffe2(net: object, instead: str) -> None:
    if not isinstance(net, Net):
        raise ArgumentError(
            f"a {type(net).__name__} is not a Net. Open the files with nw.caffe2.load first."
        )
    if dialect_of(net.ir).is_onnx:
        raise ArgumentError(f"this net is ONNX, not Caffe2. Use {instead}.")
