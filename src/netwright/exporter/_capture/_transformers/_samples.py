"""Turn the user's samples into batches of a model's own inputs, or make a batch up.

A text becomes a batch of its own, so that no padding is calibrated on or measured.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.feature_extraction_utils import FeatureExtractionMixin
from transformers.image_processing_base import ImageProcessingMixin

from netwright.errors import ArgumentError
from netwright.exporter._capture._transformers import _calls

Processor = PreTrainedTokenizerBase | ProcessorMixin | FeatureExtractionMixin | ImageProcessingMixin
Batch = dict[str, Tensor]

_RANKS = {"input_ids": 2, "input_values": 2, "input_features": 3, "pixel_values": 4}
_COLUMNS = ("image", "audio", "text", "messages")
_IMAGE_SIZES = ((200, 300), (350, 250))
_SOUND_LENGTHS = (16_000, 23_000)
_LONGEST_TEXT = 512  # tokens; the logits of one batch have to fit in memory several times


def batches(
    model: PreTrainedModel, processor: Processor | None, samples: Iterable[object], notes: list[str]
) -> list[Batch]:
    if isinstance(samples, str | Mapping | Tensor | np.ndarray):
        raise ArgumentError(
            f"samples is a {type(samples).__name__}, but it is a list of texts or of batches. "
            "Pass samples=[...]."
        )
    found = []
    cut = 0
    limit = _calls.longest(
        model, getattr(tokenizer_of(processor), "model_max_length", _LONGEST_TEXT)
    )
    limit = min(limit, _LONGEST_TEXT)
    for number, sample in enumerate(samples):
        where = f"samples[{number}]"
        for item in _items(sample):
            if isinstance(item, str) or _is_chat(item):
                item = _tokenized(item, processor, limit, where)
                if not len(item["input_ids"]):
                    continue
                cut += len(item["input_ids"]) == limit
            elif not isinstance(item, Mapping) or "sampling_rate" in item:
                item = _features(item, model, processor, where)
            found.append(_checked(item, model, where))
    if not found:
        raise ArgumentError("samples is empty. Give at least one text or batch, or leave it out.")
    if cut:
        notes.append(f"only the first {limit} tokens of {cut} of the texts were used")
    return found


def examples(
    model: PreTrainedModel, processor: Processor | None, given: list[Batch]
) -> list[Batch]:
    """Return batches to trace an encoder with. Those that are made up say nothing of the error.

    A processor may give each image or sound another size, so its results are always among them.
    """
    name = model.main_input_name
    is_extractor = processor is not None and not isinstance(processor, PreTrainedTokenizerBase)
    if name == "input_ids" or not is_extractor:
        return given or [_made_up(model, processor)]
    rng = np.random.default_rng(0)
    if name == "pixel_values":
        raw = [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in _IMAGE_SIZES]
    else:
        raw = [rng.uniform(-1, 1, length).astype(np.float32) for length in _SOUND_LENGTHS]
    where = "a made-up sample"
    made = [_checked(_features(item, model, processor, where), model, where) for item in raw]
    if not given:
        return made
    fitting = [batch for batch in made if batch.keys() >= given[0].keys()]
    return given + [{key: batch[key] for key in given[0]} for batch in fitting]


def _made_up(model: PreTrainedModel, processor: Processor | None) -> Batch:
    name = model.main_input_name
    rng = torch.Generator().manual_seed(0)
    config = getattr(model.config, "encoder", None) or model.config
    if name == "input_ids":
        ids = torch.randint(_calls.vocabulary(model), (2, _calls.longest(model, 8)), generator=rng)
        batch = {name: ids, "attention_mask": torch.ones_like(ids)}
        batch["attention_mask"][1, -2:] = 0
        tokenizer = tokenizer_of(processor)
        has_types = "token_type_ids" in getattr(tokenizer, "model_input_names", ["token_type_ids"])
        if has_types and getattr(config, "type_vocab_size", 0) > 1:
            batch["token_type_ids"] = torch.zeros_like(ids)
        return batch
    if name == "input_features" and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]
    elif name == "input_values" and hasattr(config, "conv_stride"):
        shape = [16_000]
    elif name == "pixel_values" and getattr(config, "image_size", None):
        shape = [config.num_channels, *np.broadcast_to(config.image_size, 2).tolist()]
    else:
        raise ArgumentError(
            f"the config of {type(model).__name__} does not give the shape of its {name!r}. "
            "Pass its processor, or samples=[batch]."
        )
    return {name: torch.randn(2, *shape, generator=rng)}


def _items(sample: object) -> Iterator[object]:
    if isinstance(sample, list | tuple) and all(isinstance(item, str) for item in sample):
        yield from sample
    elif isinstance(sample, Mapping) and not sample.keys() & _RANKS:  # a row not yet processed
        content = next((sample[key] for key in _COLUMNS if key in sample), None)
        yield from [sample] if content is None else _items(content)
    else:
        yield sample


def _is_chat(sample: object) -> bool:
    return isinstance(sample, list) and all(isinstance(m, Mapping) and "role" in m for m in sample)


def tokenizer_of(processor: Processor | None) -> PreTrainedTokenizerBase | None:
    found = getattr(processor, "tokenizer", processor)
    return found if isinstance(found, PreTrainedTokenizerBase) else None


def _tokenized(
    text: object, processor: Processor | None, limit: int, where: str
) -> Mapping[str, list[int]]:
    if (tokenizer := tokenizer_of(processor)) is None:
        raise ArgumentError(
            f"{where} is text, but there is no tokenizer. Pass it as processor=, or give batches "
            "of input_ids."
        )
    if isinstance(text, str):
        return dict(tokenizer(text, truncation=True, max_length=limit))
    if not tokenizer.chat_template:
        raise ArgumentError(
            f"{where} is a chat, but the tokenizer has no chat template. Give text."
        )
    assert isinstance(text, list)
    chat = str(tokenizer.apply_chat_template(text, tokenize=False))
    return dict(tokenizer(chat, truncation=True, max_length=limit, add_special_tokens=False))


def _features(
    sample: object, model: PreTrainedModel, processor: Processor | None, where: str
) -> Mapping[str, object]:
    """Return a sample that is neither text nor a batch as a batch: ids, a sound or an image."""
    name = model.main_input_name
    if name == "input_ids" or processor is None:
        if not isinstance(sample, Tensor | np.ndarray | list | tuple):
            raise ArgumentError(
                f"{where} is a {type(sample).__name__}, and no processor makes {name!r} of that. "
                "Give what the model reads, with its processor."
            )
        return {name: sample}
    part = "image_processor" if name == "pixel_values" else "feature_extractor"
    extractor: Any = getattr(processor, part, processor)
    rate = {"sampling_rate": extractor.sampling_rate} if hasattr(extractor, "sampling_rate") else {}
    if isinstance(sample, Mapping) and rate:
        sample = _resampled(sample["array"], extractor.sampling_rate / sample["sampling_rate"])
    try:
        return dict(extractor(sample, return_tensors="pt", **rate))
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"the processor does not take {where}: {error}\nGive a dict of the model's inputs."
        ) from error


def _resampled(sound: np.ndarray, ratio: float) -> np.ndarray:
    length = max(round(len(sound) * ratio), 1)
    return sound if ratio == 1 else np.fft.irfft(np.fft.rfft(sound), length) * ratio


def _checked(sample: Mapping[str, object], model: PreTrainedModel, where: str) -> Batch:
    main = model.main_input_name
    taken = _calls.parameters(model)
    if main not in sample:
        raise ArgumentError(
            f"{where} has {list(sample)}, but no {main!r}. Give what the model's processor returns."
        )
    batch = {}
    for name, value in sample.items():
        if name not in taken or value is None or isinstance(value, bool):
            continue
        try:
            tensor = torch.as_tensor(value).detach().cpu()
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                f"{name!r} of {where} is a {type(value).__name__} that is no tensor. Give a text, "
                "or a dict of tensors whose rows are padded to one length."
            ) from None
        batch[name] = tensor.float() if tensor.is_floating_point() else tensor.long()
    if batch[main].ndim + 1 == _RANKS.get(main):  # a row of a dataset
        batch = {name: tensor.unsqueeze(0) for name, tensor in batch.items()}
    if main != "input_ids":
        return batch
    ids = batch[main]
    vocabulary = _calls.vocabulary(model)
    if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ArgumentError(
            f"input_ids of {where} is {ids.dtype} {list(ids.shape)}. Give integers [batch, length]."
        )
    if not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
        raise ArgumentError(
            f"{where} has token ids from {int(ids.min())} to {int(ids.max())}, but the model knows "
            f"{vocabulary:,} tokens. Use the tokenizer that belongs to it."
        )
    if batch.setdefault("attention_mask", torch.ones_like(ids)).shape != ids.shape:
        raise ArgumentError(
            f"{where} has input_ids {list(ids.shape)} and an attention_mask "
            f"{list(batch['attention_mask'].shape)}. Give them one shape."
        )
    return batch
