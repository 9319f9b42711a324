"""Write a model's folder, which takes its name only when it is whole.

In a folder that exists, an earlier export's files are replaced and all others stay. Where a saved
model lies, only files that it lacks are added.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import onnx
import onnx_ir as ir
import xxhash
from transformers import PreTrainedModel

from netwright._io.files import read_head
from netwright._io.outputs import check_outputs, writing_folder
from netwright._onnx.walk import tensor_slots
from netwright.errors import ArgumentError

MODEL = "model.onnx"
ENCODER = "encoder_model.onnx"
DECODER = "decoder_model_merged.onnx"
PRODUCER = "netwright"  # marks the graphs that a later export may delete
_RECORD = ".netwright.json"  # the hashes of the files beside it that an export wrote
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")


def as_q8(name: str) -> str:
    """Return the name under which transformers.js looks for a graph with `dtype: "q8"`."""
    return name.replace(".onnx", "_quantized.onnx")


@contextmanager
def staging(
    directory: Path, model: PreTrainedModel, sources: Sequence[Path], notes: list[str]
) -> Iterator[Path]:
    """Yield an empty folder with `onnx/` in it. `sources` are the folders that were loaded."""
    check_outputs([directory], sources)
    names = MODEL, ENCODER, DECODER
    graphs = [directory / "onnx" / name for name in (*names, *map(as_q8, names))]
    ours = [graph for graph in graphs if _is_ours(graph)]
    inputs = [file for folder in sources for file in folder.iterdir() if file.is_file()]
    if holds_model := bool(_weights_in(directory)):
        _require_same_architecture(directory, model)
        inputs += [f for f in directory.glob("onnx/*") if f.with_suffix(".onnx") not in ours]
        has_two = model.can_generate() and model.config.is_encoder_decoder
        check_outputs(graphs[1:] if has_two else graphs[:1], inputs)
        notes.append(
            f"{directory} holds a saved model, whose files were kept as they are. For "
            "transformers.js, export to a folder of its own"
        )
    obsolete = [f"onnx/{graph.name}{suffix}" for graph in ours for suffix in ("", "_data")]
    homes = [*sources, Path(model.name_or_path)] if model.name_or_path else sources
    with writing_folder(
        directory,
        inputs=inputs,
        like=[file for folder in homes for file in _weights_in(folder)],
        obsolete=obsolete if holds_model else [*obsolete, *_written_earlier(directory)],
        is_entry=lambda file: file.suffix == ".onnx",
    ) as stage:
        (stage / "onnx").mkdir()
        yield stage
        if not holds_model:
            written = {file.name: _hash(file) for file in sorted(stage.iterdir()) if file.is_file()}
            (stage / _RECORD).write_text(json.dumps(written))
            return
        for file in list(stage.rglob("*")):
            is_there = (directory / file.relative_to(stage)).is_file()
            if is_there and file.parent.name != "onnx":
                file.unlink()


def _written_earlier(directory: Path) -> list[str]:
    """Name the files, such as a tokenizer, that an earlier export wrote and nobody has edited."""
    with suppress(OSError, ValueError):
        written = msgspec.json.decode((directory / _RECORD).read_bytes(), type=dict[str, str])
        files = (file for file in directory.iterdir() if file.name in written)
        return [file.name for file in files if _hash(file) == written[file.name]]
    return []


def _hash(file: Path) -> str:
    return xxhash.xxh3_64_hexdigest(file.read_bytes())


def _weights_in(folder: Path) -> list[Path]:
    return [file for pattern in _WEIGHTS for file in folder.glob(pattern)]


def _is_ours(graph: Path) -> bool:
    mark = onnx.ModelProto(producer_name=PRODUCER).SerializeToString()
    return graph.is_file() and read_head(graph)[2:].startswith(mark)  # after the IR version


def _require_same_architecture(directory: Path, model: PreTrainedModel) -> None:
    name = type(model).__name__
    config = directory / "config.json"
    if config.exists() and json.loads(config.read_bytes()).get("architectures") != [name]:
        raise ArgumentError(
            f"{directory} holds a saved model that is no {name}, and its config.json would be "
            "lost. Choose another folder."
        )


def name_data_file(graph: Path) -> None:
    """Give a graph's data file, if it has one, the name that transformers.js fetches."""
    for data in graph.parent.glob(f"{graph.name}.*.data"):
        model = ir.load(graph)
        name = f"{graph.name}_data"
        for old, replace in tensor_slots(model):
            if isinstance(old, ir.ExternalTensor):
                place = old.offset, old.length
                replace(ir.ExternalTensor(name, *place, old.dtype, shape=old.shape, name=old.name))
        graph.write_bytes(ir.to_proto(model).SerializeToString(deterministic=True))
        data.rename(graph.with_name(name))
