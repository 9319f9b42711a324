"""What transformers.js needs of a folder, and whether it can load one."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path

from transformers import PreTrainedModel

from netwright.exporter._capture._transformers._folder import as_q8
from netwright.exporter._capture._transformers._samples import Processor, tokenizer_of

_VERSION = "4.3"
_CAPTION_DECODERS = ("trocr", "bart", "mbart")  # for others, it feeds the cache by other names


def describe(stage: Path, model: PreTrainedModel, processor: Processor | None) -> None:
    """Write the configs and the processor's files, once the graphs are there."""
    if processor is not None:
        _save_processor(stage, processor)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    if getattr(config, "multi_query", False):  # with it, keys and values are fed as one tensor
        config.multi_query = False
    # The dtype only chooses among the graphs' names. Inputs and outputs are float32.
    is_q8 = any(stage.glob(as_q8("onnx/*.onnx")))
    settings: dict[str, object] = {"dtype": "q8" if is_q8 else "fp32"}
    if outside := [file.name.removesuffix("_data") for file in stage.glob("onnx/*.onnx_data")]:
        settings["use_external_data_format"] = dict.fromkeys(sorted(outside), 1)
    setattr(config, "transformers.js_config", settings)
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


def obstacles(stage: Path, model: PreTrainedModel, *, has_cache: bool) -> Iterator[str]:
    """Yield why transformers.js will not load the folder."""
    name = type(model).__name__
    known = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8").split()
    decoder = getattr(model.config, "decoder", model.config)
    is_captioner = name == "VisionEncoderDecoderModel" and decoder.model_type in _CAPTION_DECODERS
    causes = {
        f"it does not run {name} from such files": name not in known and not is_captioner,
        "it generates only with a cache": model.can_generate() and not has_cache,
        "the tokenizer has no tokenizer.json": (stage / "tokenizer_config.json").exists()
        and not (stage / "tokenizer.json").exists(),
    }
    for cause in filter(causes.get, causes):
        yield f"transformers.js {_VERSION} will not load this folder: {cause}. ONNX Runtime does"
