"""Tiny random models, and decoding with nothing but ONNX Runtime."""

import numpy as np
import onnxruntime
import tokenizers
import torch
import transformers

VOCABULARY = 259
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}


def randomised(model):
    """Make every weight matter: with the usual small ones, a model only repeats its last token."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.3)
    return model.eval()


def decoder(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def branching(condition, **options):
    """Return a GPT-2 whose logits are 1% larger where `condition(new, total)` holds of lengths."""

    class Branching(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask=None, cache=None, **options):
            output = super().forward(
                input_ids, attention_mask=attention_mask, cache=cache, **options
            )
            if attention_mask is not None and condition(input_ids.size(1), attention_mask.size(1)):
                output.logits = output.logits * 1.01
            return output

    return randomised(Branching(decoder("gpt2", **options).config))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 6, "d_ff": 64, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, **sizes, decoder_start_token_id=0, eos_token_id=2
    )
    model = randomised(transformers.T5ForConditionalGeneration(config))
    model.shared.weight.data *= 0.2  # or the last token drowns all else
    return model


def whisper():
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{name: SIZES[name] for name in ("vocab_size", "pad_token_id", "eos_token_id")},
        d_model=16,
        max_source_positions=50,
        max_target_positions=40,
        bos_token_id=1,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    return randomised(transformers.WhisperForConditionalGeneration(config))


def tokenizer():
    """Return a tokenizer of bytes, which pads on the left and has a chat template."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        chat_template="{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{% endfor %}",
    )


def decode(folder, inputs, count, follow=None):
    """Return `count` greedy tokens and their logits. With `follow`, those tokens are fed back."""
    inputs = {name: np.asarray(tensor) for name, tensor in inputs.items()}
    rows = len(next(iter(inputs.values())))
    if (folder / "onnx/model.onnx").exists():
        session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
        feeds = inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clip(0)}
    else:
        encoder = onnxruntime.InferenceSession(folder / "onnx/encoder_model.onnx")
        session = onnxruntime.InferenceSession(folder / "onnx/decoder_model_merged.onnx")
        start = transformers.GenerationConfig.from_pretrained(folder).decoder_start_token_id
        feeds = {"input_ids": np.full((rows, 1), start)}
        feeds["encoder_hidden_states"] = encoder.run(["last_hidden_state"], inputs)[0]
        if "attention_mask" in inputs:
            feeds["encoder_attention_mask"] = inputs["attention_mask"]
    past = [i for i in session.get_inputs() if i.name.startswith("past_key_values.")]
    feeds |= {i.name: np.zeros((rows, i.shape[1], 0, i.shape[3]), np.float32) for i in past}
    names = [i.name.replace("past_key_values", "present") for i in past]
    scores = []
    for step in range(count):
        logits, *present = session.run(["logits", *names], feeds)
        scores.append(logits[:, -1])
        feeds |= {i.name: array for i, array in zip(past, present, strict=True)}
        chosen = scores[-1].argmax(-1) if follow is None else np.asarray(follow)[:, step]
        feeds["input_ids"] = chosen[:, None]
        if "position_ids" in feeds:
            feeds["position_ids"] = feeds["position_ids"][:, -1:] + 1
            feeds["attention_mask"] = np.pad(feeds["attention_mask"], [(0, 0), (0, 1)], "edge")
    logits = torch.from_numpy(np.stack(scores, 1))
    return logits.argmax(-1), logits


def generate(model, inputs, count):
    """Return PyTorch's greedy tokens and their logits, never stopping early."""
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    plain = transformers.GenerationMixin.generate  # Whisper's own adds a prompt
    generator = model.generate if not model.config.is_encoder_decoder else plain.__get__(model)
    result = generator(**inputs, **settings, max_new_tokens=count, eos_token_id=VOCABULARY + 1)
    return result.sequences[:, -count:], torch.stack(result.logits, 1)


def assert_same_decoding(folder, model, inputs, count=12):
    tokens, logits = decode(folder, inputs, count)
    expected_tokens, expected_logits = generate(model, inputs, count)
    torch.testing.assert_close(logits, expected_logits, atol=2e-3, rtol=1e-3)
    assert tokens.tolist() == expected_tokens.tolist()
