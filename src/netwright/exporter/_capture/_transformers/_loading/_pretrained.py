"""Load what `save_pretrained` wrote, from a folder or the Hub. No code from there is run.

Every weight that the outputs depend on comes from a file: none is ever left at random.
"""

import importlib.util
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import huggingface_hub
import transformers
from torch import nn

from netwright.errors import ExportError
from netwright.exporter._capture._transformers._loading import _sentences
from netwright.exporter._capture._transformers._samples import Processor, tokenizer_of

if TYPE_CHECKING:
    from netwright.exporter._capture._transformers._loading._adapters import Adapter

_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
# All but the weights of the model itself, of which a repository may have several copies.
_SMALL_FILES = ["*.json", "adapter_model.*", "[0-9]_*/*"]


class Loaded(NamedTuple):
    model: nn.Module
    processor: Processor | None
    folders: list[Path]  # that were read


def load(source: str) -> Loaded:
    try:
        return _load(source)
    except ExportError:
        raise
    except Exception as error:  # its errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"Transformers cannot load {source}: {reason}\nGive a folder that save_pretrained "
            "wrote or a name on the Hub, or load the model in Python and export that."
        ) from error


def _load(source: str) -> Loaded:
    folders = {source: _folder(source)}  # by the name that each is loaded under
    steps = _sentences.Steps(folders[source]) if _sentences.listed(folders[source]) else None
    if steps and steps.encoder_folder != folders[source]:
        folders[str(steps.encoder_folder)] = steps.encoder_folder
    own = list(folders.values())[-1]
    adapter = _adapter(own) if (own / "adapter_config.json").exists() else None
    if adapter:
        folders[adapter.base] = _folder(adapter.base, adapter.revision)
    # Few people save a config or a processor beside an adapter, and then the base model's count.
    described = [f for f in folders.values() if (f / "config.json").exists()] or [own]
    config = transformers.AutoConfig.from_pretrained(described[0], trust_remote_code=False)
    processors = (
        transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        for name, folder in folders.items()
        if any((folder / file).exists() for file in _PROCESSOR_FILES)
    )
    processor = next(processors, None)
    tokenizer = tokenizer_of(processor)
    if adapter and tokenizer and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = tokenizer.pad_token_id  # a decoder's classifier needs it
    model = _model(list(folders)[-1], _architecture(config, adapter, steps), config, adapter)
    if steps:
        steps.attach(model, tokenizer)
    return Loaded(adapter.applied(model) if adapter else model, processor, list(folders.values()))


def _folder(source: str, revision: str | None = None) -> Path:
    if Path(source).is_dir():
        return Path(source)
    return Path(
        huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=_SMALL_FILES)
    )


def _adapter(folder: Path) -> "Adapter":
    if importlib.util.find_spec("peft") is None:
        raise ExportError(f"{folder} holds an adapter, which needs peft. Run pip install peft.")
    from netwright.exporter._capture._transformers._loading._adapters import Adapter

    return Adapter(folder)


def _architecture(config: Any, adapter: "Adapter | None", steps: nn.Module | None) -> Any:
    if steps:
        encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return (encoders if type(config) in encoders else transformers.MODEL_MAPPING)[type(config)]
    name = (adapter and adapter.architecture(config)) or (config.architectures or [""])[0]
    if not (name and hasattr(getattr(transformers, name, None), "can_generate")):
        raise ExportError(
            f"{config.name_or_path} names the architecture {name!r}, which Transformers does not "
            "have. Load the model in Python, and call nw.integrations.transformers.export."
        )
    return getattr(transformers, name)


def _model(source: str, kind: Any, config: Any, adapter: "Adapter | None") -> nn.Module:
    if adapter:
        adapter.fit(kind, config)
    model, found = kind.from_pretrained(
        source,
        config=config,
        dtype="float32",
        revision=adapter and adapter.revision,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    missing = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
    if adapter:
        missing = (missing | adapter.grow_vocabulary(model)) - adapter.weights.keys()
    pooler = {name for name in missing if name.startswith("pooler.")}
    if pooler and "add_pooling_layer" in inspect.signature(kind).parameters:  # no head reads it
        model.pooler = None
        missing -= pooler
    if missing:
        raise ExportError(
            f"{source} lacks {len(missing)} of the weights of {kind.__name__} in their shape, such "
            f"as {min(missing)!r}, which would be random. Save the whole model again, or train an "
            "adapter with that layer in its modules_to_save."
        )
    assert isinstance(model, nn.Module)
    return model
