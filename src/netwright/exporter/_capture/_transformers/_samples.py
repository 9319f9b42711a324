"""Turn the user's samples into batches of a model's own inputs, or make a batch up.

A text becomes a batch of its own, so that no padding is calibrated on or measured.
"""

from collections.abc import Iterable, Iterator, Mapping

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
_LONGEST_TEXT = 512  # tokens; the logits of one batch have to fit in memory several times


def batches(
    model: PreTrainedModel, processor: Processor | None, samples: Iterable[object], notes: list[str]
) -> list[Batch]:
    if isinstance(samples, str | Mapping | Tensor | np.ndarray):
        raise ArgumentError(
            f"samples is a {type(samples).__name__}, but it is a list of texts or of batches. "
            "Pass samples=[...]."
        )
    found, cut = [], 0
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
            elif not isinstance(item, Mapping):
                item = _features(item, model, processor, where)
            found.append(_checked(item, model, where))
    if not found:
        raise ArgumentError("samples is empty. Give at least one text or batch, or leave it out.")
    if cut:
        notes.append(f"only the first {limit} tokens of {cut} of the texts were used")
    return found


def made_up(model: PreTrainedModel, processor: Processor | None) -> Batch:
    """Return a batch to trace an encoder with. Its values say nothing about the error."""
    name, rng = model.main_input_name, torch.Generator().manual_seed(0)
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
    elif name == "pixel_values" and processor is not None:
        image = np.zeros((224, 224, 3), np.uint8)
        return _checked(_features(image, model, processor, "an image"), model, "an image")
    else:
        raise ArgumentError(
            f"the config of {type(model).__name__} does not give the shape of its {name!r}. "
            "Pass samples=[batch], with a batch from its processor."
        )
    return {name: torch.randn(2, *shape, generator=rng)}


def _items(sample: object) -> Iterator[object]:
    if isinstance(sample, list | tuple) and all(isinstance(item, str) for item in sample):
        yield from sample
    elif isinstance(sample, Mapping) and not sample.keys() & _RANKS:  # a row not yet tokenised
        content = sample.get("text", sample.get("messages"))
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
        return {name: sample}
    part = "image_processor" if name == "pixel_values" else "feature_extractor"
    extractor = getattr(processor, part, processor)
    rate = {"sampling_rate": extractor.sampling_rate} if hasattr(extractor, "sampling_rate") else {}
    try:
        return dict(extractor(sample, return_tensors="pt", **rate))  # type: ignore[operator]
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"the processor does not take {where}: {error}\nGive a dict of the model's inputs."
        ) from error


def _checked(sample: Mapping[str, object], model: PreTrainedModel, where: str) -> Batch:
    main, taken = model.main_input_name, _calls.parameters(model)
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
    ids, vocabulary = batch[main], _calls.vocabulary(model)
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
