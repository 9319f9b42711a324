"""Load a peft adapter's folder over its base model, with the head that it was trained with."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from netwright.errors import ExportError

_TASKS: dict[str, Any] = {
    "CAUSAL_LM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "SEQ_2_SEQ_LM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "SEQ_CLS": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "TOKEN_CLS": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "QUESTION_ANS": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
    "FEATURE_EXTRACTION": transformers.MODEL_MAPPING,
}
_ODD_COUNT = 7919  # of labels, by which the weights that depend on that number are told


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = peft.PeftConfig.from_pretrained(str(folder))
        self.base = self._config.base_model_name_or_path or ""
        self.revision = self._config.revision
        if not self.base:
            raise ExportError(
                f"{folder / 'adapter_config.json'} names no base model. Put its folder or its name "
                "in base_model_name_or_path."
            )
        self._saved = peft.load_peft_weights(str(folder), device="cpu")
        # By the names that they have in the base model.
        self.weights: Mapping[str, Tensor] = {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in self._saved.items()
        }

    def architecture(self, config: Any) -> str | None:
        """Return the name of the class that was adapted, if the folder tells."""
        if named := (self._config.auto_mapping or {}).get("base_model_class"):
            return str(named)
        classes = _TASKS.get(self._config.task_type or "", {})
        return classes[type(config)].__name__ if type(config) in classes else None

    def fit(self, kind: Any, config: Any) -> None:
        """Give the config as many labels as the saved head has."""
        odd = copy.deepcopy(config)
        odd.num_labels = _ODD_COUNT
        with torch.device("meta"):
            built = kind(odd).state_dict()
        for name in built.keys() & self.weights.keys():
            # A detector has one more output than labels.
            if built[name].ndim and (more := len(built[name]) - _ODD_COUNT) in (0, 1):
                config.num_labels = len(self.weights[name]) - more

    def grow_vocabulary(self, model: Any) -> set[str]:
        """Resize the token table as in training, and name the weights that got random rows."""
        table = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
        before = {name: weight.shape for name, weight in model.named_parameters()}
        for name, weight in list(model.named_parameters()):
            if weight is getattr(table, "weight", None) and name in self.weights:
                model.resize_token_embeddings(len(self.weights[name]), mean_resizing=False)
        return {name for name, weight in model.named_parameters() if weight.shape > before[name]}

    def applied(self, base: nn.Module) -> nn.Module:
        model = peft.PeftModel.from_pretrained(base, str(self._folder), torch_device="cpu")
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        if missing := sorted(wanted.keys() - self._saved.keys()):
            raise ExportError(
                f"{self._folder} lacks {len(missing)} of the adapter's weights, such as "
                f"{missing[0]!r}, which would be random. Save the adapter again."
            )
        return model
