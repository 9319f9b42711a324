"""The steps that a sentence-transformers folder adds to its encoder, read from `modules.json`."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn

from netwright.errors import ExportError

OUTPUT = "sentence_embedding"


def _token(tokens: Tensor, place: Tensor) -> Tensor:
    return tokens.gather(1, place.unsqueeze(1).expand(-1, 1, tokens.shape[2]))[:, 0]


def _mean(tokens: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9) ** power


# Each takes tokens [batch, length, width] and a float mask [batch, length, 1].
_POOLING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda tokens, mask: _token(tokens, mask.argmax(1)),
    "max": lambda tokens, mask: tokens.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda tokens, mask: _mean(tokens, mask, 0.5),
    "weightedmean": lambda tokens, mask: _mean(tokens, mask * mask.cumsum(1)),
    "lasttoken": lambda tokens, mask: _token(tokens, mask.cumsum(1).argmax(1)),
}
# Older folders have a flag for each, which starts with "pooling_mode_".
_FLAGS = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"


class _Step(nn.Module):
    """A dense layer, a layer norm or a normalisation, with the names that its file uses."""

    def __init__(self, kind: str, folder: Path) -> None:
        super().__init__()
        config = settings(folder / "config.json")
        ends = {config.get(f"module_{end}_name") or OUTPUT for end in ("input", "output")}
        if kind not in ("Dense", "LayerNorm", "Normalize") or ends != {OUTPUT}:
            raise _unknown(kind, folder)
        self.kind = kind
        self.residual: nn.Module | None = None
        if kind == "Normalize":
            return
        if kind == "LayerNorm":
            self.norm = nn.LayerNorm(config["dimension"])
        else:
            sizes = config["in_features"], config["out_features"]
            self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
            path = config.get("activation_function", "torch.nn.Tanh")
            if not path.startswith("torch.nn."):
                raise _unknown(path, folder)
            self.activation_function = getattr(nn, path.rpartition(".")[2])()
            if config.get("use_residual"):
                is_square = sizes[0] == sizes[1]
                self.residual = nn.Identity() if is_square else nn.Linear(*sizes, bias=False)
        if (file := folder / "model.safetensors").exists():
            self.load_state_dict(load_file(file))
        else:
            self.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))

    def forward(self, vector: Tensor) -> Tensor:
        if self.kind != "Dense":
            return F.normalize(vector) if self.kind == "Normalize" else self.norm(vector)
        result: Tensor = self.activation_function(self.linear(vector))
        return result if self.residual is None else result + self.residual(vector)


class Steps(nn.Module):
    """Turns an encoder's tokens into the sentence vector. `files` describe it, by relative name."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        (first, self.encoder_folder), (second, pooling), *rest = listed(folder)
        if (first, second) != ("Transformer", "Pooling"):
            raise _unknown(second if first == "Transformer" else first, folder)
        config = settings(pooling / "config.json")
        flags = zip(_POOLING, _FLAGS.split(), strict=True)
        flagged = [mode for mode, flag in flags if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        self.poolers = [_POOLING[mode] for mode in ([modes] if isinstance(modes, str) else modes)]
        self.later = nn.Sequential(*(_Step(*step) for step in rest if step[0] != "Dropout"))
        whole = settings(folder / "config_sentence_transformers.json")
        if not config.get("include_prompt", True) and any(whole.get("prompts", {}).values()):
            raise _unknown("pooling that skips the prompt's tokens", folder)
        self.text_settings = settings(self.encoder_folder / "sentence_bert_config.json")
        self.width = whole.get("truncate_dim")
        self.prompt = whole.get("prompts", {}).get(whole.get("default_prompt_name"))
        places = [pooling, *(place for _, place in rest)]
        files = [*folder.glob("modules.json"), *folder.glob("*sentence_*.json")]
        files += [file for place in places if place != folder for file in place.glob("*.*")]
        self.files = {file.relative_to(folder): file for file in files}

    def attach(self, model: nn.Module, tokenizer: Any) -> None:
        """Make the model return the vector too, and the tokenizer follow the folder's settings."""
        model.sentence = self
        model.register_forward_hook(_with_vector, with_kwargs=True)
        config = self.text_settings
        if tokenizer is None:
            return
        tokenizer.model_max_length = config.get("max_seq_length") or tokenizer.model_max_length
        if config.get("do_lower_case"):
            backend = tokenizer.backend_tokenizer
            steps = filter(None, [normalizers.Lowercase(), backend.normalizer])
            backend.normalizer = normalizers.Sequence(list(steps))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        weights = mask.unsqueeze(2).to(tokens.dtype)
        vector: Tensor = self.later(torch.cat([pool(tokens, weights) for pool in self.poolers], 1))
        return vector[:, : self.width]


def _with_vector(model: Any, args: Any, kwargs: Any, output: Any) -> dict[str, Tensor]:
    mask = inspect.signature(model.forward).bind(*args, **kwargs).arguments["attention_mask"]
    tokens = output.last_hidden_state
    return {"last_hidden_state": tokens, OUTPUT: model.sentence(tokens, mask)}


def listed(folder: Path) -> list[tuple[str, Path]]:
    """Return the kind and the folder of each step, or nothing for another kind of folder."""
    steps = []
    for step in settings(folder / "modules.json"):
        path = Path(step["path"])
        is_inside = ".." not in path.parts and not path.is_absolute()
        if not (is_inside and step["type"].startswith("sentence_transformers.")):
            raise _unknown(f"{step['type']} in {step['path']!r}", folder)
        steps.append((step["type"].rpartition(".")[2], folder / path))
    return [] if [kind for kind, _ in steps] == ["Transformer"] else steps


def settings(file: Path) -> Mapping[Any, Any]:
    found: Mapping[Any, Any] = json.loads(file.read_bytes()) if file.exists() else {}
    return found


def _unknown(step: str, folder: Path) -> ExportError:
    return ExportError(
        f"{folder} has the sentence-transformers step {step}, which is not exported. Only a "
        "Transformer, its Pooling, and then Dense, LayerNorm and Normalize are. Wrap the loaded "
        "model in a module that takes tensors, and pass that to nw.export."
    )
