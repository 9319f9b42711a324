"""Load a folder that `save_pretrained` wrote. No code from the folder is run."""

import importlib.util
from pathlib import Path

import transformers
from torch import nn
from transformers.utils.hub import cached_file

from netwright.errors import ExportError
from netwright.exporter._capture._transformers._samples import Processor

_PROCESSOR_FILES = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def load(folder: Path) -> tuple[nn.Module, Processor | None]:
    try:
        is_adapter = (folder / "adapter_config.json").exists()
        model = _adapted(folder) if is_adapter else _model(folder)
        processor = _processor(folder)
        if is_adapter and processor is None:  # few people save one beside an adapter
            processor = _processor(str(model.name_or_path))
    except ExportError:
        raise
    except Exception as error:  # its errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"Transformers cannot load {folder}: {reason}\nGive a folder that save_pretrained "
            "wrote, or load the model in Python and call nw.integrations.transformers.export."
        ) from error
    return model, processor


def _processor(source: Path | str) -> Processor | None:
    """Load the processor of a folder or of a model on the Hub, if it has one."""
    if not any(
        cached_file(source, name, _raise_exceptions_for_missing_entries=False)
        for name in _PROCESSOR_FILES
    ):
        return None
    found: Processor = transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)
    return found


def _model(folder: Path) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    name = (config.architectures or [""])[0]
    if not (name and hasattr(getattr(transformers, name, None), "can_generate")):
        raise ExportError(
            f"{folder / 'config.json'} names the architecture {name!r}, which Transformers does "
            "not have. Load the model in Python, and call nw.integrations.transformers.export."
        )
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise ExportError(
            f"{folder} lacks {len(missing)} of the weights of {name}, such as {missing[0]!r}, "
            "which would be random. Save the whole model again."
        )
    assert isinstance(model, nn.Module)
    return model


def _adapted(folder: Path) -> nn.Module:
    """Load an adapter over its base model, with the head that its task names."""
    if importlib.util.find_spec("peft") is None:
        raise ExportError(f"{folder} holds an adapter, which needs peft. Run pip install peft.")
    import peft

    task = peft.PeftConfig.from_pretrained(str(folder)).task_type
    loader = {
        "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
        "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
        "SEQ_CLS": peft.AutoPeftModelForSequenceClassification,
        "TOKEN_CLS": peft.AutoPeftModelForTokenClassification,
        "QUESTION_ANS": peft.AutoPeftModelForQuestionAnswering,
        "FEATURE_EXTRACTION": peft.AutoPeftModelForFeatureExtraction,
    }.get(task or "", peft.AutoPeftModel)
    model: nn.Module = loader.from_pretrained(str(folder), trust_remote_code=False)
    return model
