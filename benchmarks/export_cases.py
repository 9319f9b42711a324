"""Real models for the export benchmark, each with samples to tune on and inputs never shown."""

import functools
import json
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import texts

Batch = dict[str, np.ndarray]
Outputs = list[dict[str, np.ndarray]]


_TIMM_NAMES = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers"),
    (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
    (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


def relative_l2(expected: Outputs, actual: Outputs) -> float:
    name = next(iter(expected[0]))
    apart = sum(np.square(e[name] - a[name]).sum() for e, a in zip(expected, actual, strict=True))
    return float(np.sqrt(apart / sum(np.square(e[name]).sum() for e in expected)))


@dataclass
class Case:
    source: object  # what `nw.export` gets
    samples: list[Batch]
    unseen: list[Batch]
    metric: Callable[[Outputs, Outputs], float] | None = None
    unlike: list[Batch] | None = None  # from another source than the samples


@functools.cache
def sentences() -> list[str]:
    """Return the plain sentences of the Python reference, shuffled."""
    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z]+ [\w ,;’\"()\-]{25,200}\.", text)
    return np.random.default_rng(0).permutation(sorted(set(found))).tolist()


def minilm() -> Case:
    from tokenizers import Tokenizer

    repository = "Xenova/all-MiniLM-L6-v2"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def batches(passages: list[str]) -> list[Batch]:
        """Put sentences of one length together: outputs at padded positions mean nothing."""
        by_length: dict[int, list[list[int]]] = {}
        for row in tokenizer.encode_batch(passages):
            by_length.setdefault(len(row.ids), []).append(row.ids)
        return [
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
            for ids in map(np.array, by_length.values())
        ]

    model = Path(hf_hub_download(repository, "onnx/model.onnx"))
    other = batches([passage for kind in texts.OTHER.values() for passage in kind])
    return Case(model, batches(sentences()[:256]), batches(sentences()[256:512]), unlike=other)


def resnet18() -> Case:
    """timm's weights, which are harder to quantise than most, in Transformers' architecture."""
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    weights = {}
    for name, tensor in load_file(file).items():
        for old, new in _TIMM_NAMES:
            name = re.sub(old, new, name)
        weights[name] = tensor
    model.load_state_dict(weights)
    return _on_photos(model.eval())


def resnet() -> Case:
    from transformers import AutoModelForImageClassification

    return _on_photos(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))


def _on_photos(model: object) -> Case:
    import skimage

    rng = np.random.default_rng(0)
    folder = Path(skimage.__file__).parent / "data"

    def crops(names: str, count: int) -> list[Batch]:
        photos = [skimage.io.imread(next(folder.glob(f"{name}.*"))) for name in names.split()]
        found = []
        for number in range(count):
            photo = photos[number % len(photos)]
            photo = np.dstack([photo] * 3) if photo.ndim == 2 else photo[..., :3]
            side = int(min(photo.shape[:2]) * rng.uniform(0.5, 1))
            top, left = (rng.integers(size - side + 1) for size in photo.shape[:2])
            crop = skimage.transform.resize(photo[top : top + side, left : left + side], (224, 224))
            found.append(((crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).T.swapaxes(1, 2))
        pixels = np.array(found, np.float32)[rng.permutation(count)]
        return [{"pixel_values": part} for part in np.split(pixels, count // 4)]

    seen = "astronaut coffee rocket hubble_deep_field camera brick ihc coins"
    samples, others = crops(seen, 64), crops("chelsea motorcycle_left retina grass moon", 40)
    return Case(model, samples, crops(seen, 64), unlike=others)


def piper() -> Case:
    from piper.phonemize_espeak import EspeakPhonemizer

    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    settings = Path(hf_hub_download("rhasspy/piper-voices", f"{stem}.json"))
    id_of = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    phonemizer = EspeakPhonemizer()

    def batch(sentence: str) -> Batch:
        phonemes = [p for part in phonemizer.phonemize("en-us", sentence) for p in part]
        ids = [id_of[p][0] for p in f"^_{'_'.join(phonemes)}_$"]
        scales = np.array([0, 1, 0], np.float32)  # no noise, so that two files can be compared
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}

    batches = [batch(s) for s in [s for s in sentences() if len(s) < 70][:48]]
    model = Path(hf_hub_download("rhasspy/piper-voices", stem))
    return Case(model, batches[:32], batches[32:], spectrogram_distance)


def spectrogram_distance(expected: Outputs, actual: Outputs) -> float:
    """Relative L2 distance of magnitude spectrograms. Speech of another length is padded."""

    def spectrogram(audio: np.ndarray, length: int) -> dict[str, np.ndarray]:
        padded = np.pad(audio.ravel(), (0, length - audio.size))
        frames = np.lib.stride_tricks.sliding_window_view(padded, 1024)[::256]
        return {"magnitude": np.abs(np.fft.rfft(frames * np.hanning(1024)))}

    pairs = [(e["output"], a["output"]) for e, a in zip(expected, actual, strict=True)]
    sides = [[spectrogram(p[side], max(p[0].size, p[1].size)) for p in pairs] for side in (0, 1)]
    return relative_l2(*sides)


def recommender() -> Case:
    import torch

    torch.manual_seed(0)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/recommender.py"))
    rng = np.random.default_rng(0)
    batches = [
        {"user": rng.integers(3000, size=64), "candidates": rng.integers(2000, size=(64, count))}
        for count in [*range(20, 36)] * 2
    ]
    model = example["Factors"](3000, 2000).to_empty(device="cpu")
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    return Case(model, batches[:16], batches[16:])
