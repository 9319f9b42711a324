"""`load` and `save`: which files hold a net."""

from pathlib import Path

import onnx_ir as ir
from xxhash import xxh3_128_digest

from netwright._collector import collector_paused
from netwright._io.files import StrPath, replacing
from netwright._io.outputs import writing_folder
from netwright._io.storage import local_path
from netwright._onnx import storage
from netwright._onnx.index import Index
from netwright.caffe2 import _complete, _netdef
from netwright.caffe2._dialect import CAFFE2
from netwright.caffe2._emit import emit
from netwright.caffe2._lift import check_pair
from netwright.caffe2._origins import header_of
from netwright.errors import ArgumentError, ConversionError, MissingFileError
from netwright.graph import Net
from netwright.graph._internal import dialect_of

SUFFIXES = (".pb", *_netdef.TEXT_SUFFIXES)
_OTHER_HALF = {"init_net": "predict_net", "predict_net": "init_net"}
_TEXTS = "netwright.caffe2.texts"


@collector_paused()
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
        elif _complete.is_init(predict) and not path.name.lower().startswith("predict_net"):
            init = predict
            predict = None
        model = CAFFE2.model(init, predict, was_complete=was_complete)
        model.meta[_TEXTS] = texts
        storage.add_files(model, filter(None, (path, init_path)))
        if (init is None or predict is None) and (partner := _partner_of(path)):
            header_of(model).partners.add(xxh3_128_digest(partner.read_bytes()))
        return Net(model)
    except ConversionError as error:
        place = f"{path}" if init_path is None else f"predict net {path}, init net {init_path}"
        raise ConversionError(f"{place}: {error}") from None


def files_of(path: Path, init: Path | None = None) -> tuple[Path, Path | None]:
    """Return the files of the predict net and the init net. In a folder, binary goes first."""
    if not path.is_dir():
        return path, init
    predict = _half_in(path, "predict_net")
    if predict is None:
        raise MissingFileError(
            f"{path} holds no predict_net.pb. Give the paths of the predict net and the init net."
        )
    return predict, init or _half_in(path, "init_net")


def _half_in(folder: Path, half: str) -> Path | None:
    files = {file.suffix.lower(): file for file in folder.glob("*.*") if file.stem.lower() == half}
    return next((files[suffix] for suffix in SUFFIXES if suffix in files), None)


def _partner_of(file: Path) -> Path | None:
    """Return the file that `load` would pair with this one, given their folder."""
    return _half_in(file.parent, _OTHER_HALF.get(file.stem.lower(), ""))


def save(net: Net, directory: StrPath) -> None:
    """Write `init_net.pb` and `predict_net.pb` into a folder, or the one half that the net is.

    A path that ends in `.pb` or `.pbtxt` gets one file instead: a complete net, or that half.
    An unedited net is written as it came. A half is refused beside the half of another net.
    In a complete net, the init net's own fields go into the argument `netwright_halves`, which
    Caffe2 ignores.

    >>> from pathlib import Path
    >>> _ = Path("predict_net.pbtxt").write_text('op { type: "Relu" input: "x" output: "y" }')
    >>> nw.caffe2.save(nw.caffe2.load("predict_net.pbtxt"), "binary")
    >>> [file.name for file in Path("binary").iterdir()]
    ['predict_net.pb']
    """
    require_caffe2(net, "Net.save")
    model = net.ir
    path = local_path(directory)
    if path.suffix.lower() == ".onnx":
        raise ArgumentError(
            f"{path} would hold Caffe2 under an ONNX name. Give a folder, or convert the net with "
            "`netwright convert` or nw.caffe2.to_onnx."
        )
    Index(model)  # refuses a cycle made through `ir`
    init, predict = emit(model)
    like = storage.files_of(model)
    if init is not None and predict is not None and not _is_file(path):
        with writing_folder(path, like=like, is_entry=lambda f: f.stem == "predict_net") as stage:
            for name, half in ("init_net.pb", init), ("predict_net.pb", predict):
                (stage / name).write_bytes(_netdef.encode(path / name, half, {}))
        return
    if init is not None and predict is not None:
        predict = _complete.merge(init, predict, header_of(model), net.inputs)
    file = path if _is_file(path) else path / ("predict_net.pb" if predict else "init_net.pb")
    data = _netdef.encode(file, predict or init, model.meta.get(_TEXTS, {}))
    _check_partner(model, file, data)
    if file == path:
        with replacing(file, like) as temporary:
            temporary.write_bytes(data)
    else:
        with writing_folder(path, like=like) as stage:
            (stage / file.name).write_bytes(data)
    header_of(model).partners.add(xxh3_128_digest(data))


def files_for(path: Path) -> list[Path]:
    """Return what `save` may write, given this path."""
    return [path] if _is_file(path) else [path, path / "init_net.pb", path / "predict_net.pb"]


def _is_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _check_partner(model: ir.Model, file: Path, data: bytes) -> None:
    """Refuse to write one file that would then be loaded with the half of another net."""
    partner = _partner_of(file)
    if partner is None or (file.is_file() and file.read_bytes() == data):
        return
    if xxh3_128_digest(partner.read_bytes()) not in header_of(model).partners:
        raise ArgumentError(
            f"{file} would be loaded together with {partner}, which is not known to be this net's "
            "other half. Choose another folder, or join the halves with Net.complete and save that."
        )


def require_caffe2(net: object, instead: str) -> None:
    if not isinstance(net, Net):
        raise ArgumentError(
            f"a {type(net).__name__} is not a Net. Open the files with nw.caffe2.load first."
        )
    if dialect_of(net.ir).is_onnx:
        raise ArgumentError(f"this net is ONNX, not Caffe2. Use {instead}.")
