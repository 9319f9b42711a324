"""Write a model's folder as transformers.js reads it. It takes its name only when it is whole.

A new folder appears with one rename. In one that exists, an earlier export's files are replaced
and all others stay.
"""

import copy
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx
from transformers import PreTrainedModel

from netwright._io.files import is_temporary, making_folder, sync_file, sync_folder, temporary_name
from netwright._io.locks import BusyError, locked
from netwright._io.storage import local
from netwright.exporter._capture._transformers._samples import Processor, tokenizer_of

MODEL, ENCODER, DECODER = "model.onnx", "encoder_model.onnx", "decoder_model_merged.onnx"
_JS_CONFIG = "transformers.js_config"
_LOCK = "export.lock"


@contextmanager
def staging(directory: Path) -> Iterator[Path]:
    """Yield an empty folder with `onnx/` in it, whose files move to `directory` on success."""
    home = directory if directory.exists() else directory.parent
    with making_folder(home), local(str(directory), "written"), _scratch(home) as scratch:
        (stage := scratch / "folder").joinpath("onnx").mkdir(parents=True)
        yield stage
        files = sorted((path for path in stage.rglob("*") if path.is_file()), key=_is_graph)
        for file in files:
            sync_file(file)
        if directory.exists():
            _move_into(directory, stage, files)
        else:
            stage.rename(directory)
        for folder in directory / "onnx", directory, home:
            sync_folder(folder)


@contextmanager
def _scratch(home: Path) -> Iterator[Path]:
    """Yield a hidden folder. Those of killed exports are removed: nothing holds their lock."""
    for lock in home.glob(f".*/{_LOCK}"):
        if is_temporary(lock.parent.name):
            with suppress(BusyError, OSError), locked(str(lock)):
                shutil.rmtree(lock.parent)
    (scratch := home / temporary_name("export")).mkdir()
    try:
        with locked(str(scratch / _LOCK)):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_graph(file: Path) -> bool:
    return file.suffix == ".onnx"


def _move_into(directory: Path, stage: Path, files: list[Path]) -> None:
    # Old graphs go first and new ones come last, so that a kill leaves no mix that loads.
    for suffix in "", "_data":
        for name in MODEL, ENCODER, DECODER:
            (directory / "onnx" / f"{name}{suffix}").unlink(missing_ok=True)
    for file in files:
        target = directory / file.relative_to(stage)
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)


def describe(stage: Path, model: PreTrainedModel, processor: Processor | None) -> None:
    """Write the configs and the processor's files, once the graphs are there."""
    if processor is not None:
        _save_processor(stage, processor)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    # Without a dtype, a browser asks for model_quantized.onnx. Inputs and outputs are float32.
    settings: dict[str, object] = {"dtype": "fp32"}
    if outside := [file.name.removesuffix("_data") for file in stage.glob("onnx/*.onnx_data")]:
        settings["use_external_data_format"] = dict.fromkeys(sorted(outside), 1)
    setattr(config, _JS_CONFIG, settings)
    config.to_json_file(stage / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(stage / "generation_config.json")


def _save_processor(stage: Path, processor: Processor) -> None:
    """Also write what transformers.js looks for where older Transformers kept it."""
    processor.save_pretrained(stage)
    if template := getattr(tokenizer_of(processor), "chat_template", None):
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        _add_to(stage / "tokenizer_config.json", chat_template=template)
    for name in "feature_extractor", "image_processor":
        if (part := getattr(processor, name, None)) is not None:
            part.save_pretrained(stage)
            _add_to(stage / "preprocessor_config.json", processor_class=type(processor).__name__)


def _add_to(file: Path, **entries: object) -> None:
    merged = json.loads(file.read_text(encoding="utf-8")) | entries
    file.write_text(json.dumps(merged, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def name_data_file(graph: Path) -> None:
    """Give a graph's data file, if it has one, the name that transformers.js fetches."""
    for data in graph.parent.glob(f"{graph.name}.*.data"):
        proto = onnx.load(graph, load_external_data=False)
        for tensor in onnx.external_data_helper._get_all_tensors(proto):
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = f"{graph.name}_data"
        graph.write_bytes(proto.SerializeToString(deterministic=True))
        data.rename(graph.with_name(f"{graph.name}_data"))
