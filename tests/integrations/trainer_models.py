"""Tiny models of many architectures and peft methods, and a Trainer that takes four steps."""

import peft
import torch
import transformers

from netwright.integrations.transformers import Trainer

LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
LAYERS |= {"num_hidden_layers": 1}
TEXT = LAYERS | {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT |= {"max_position_embeddings": 16}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 4}
EXPERTS = DECODER | {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
PICTURE = {"image_size": 8, "patch_size": 4}
STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
T5 = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
T5 |= {"decoder_start_token_id": 0}
BART = {"vocab_size": 16, "d_model": 8, "max_position_embeddings": 16}
for side in "encoder", "decoder":
    BART |= {f"{side}_layers": 1, f"{side}_ffn_dim": 8, f"{side}_attention_heads": 2}

ARCHITECTURES = {
    "CausalLM": {
        "llama": DECODER,
        "gemma2": DECODER,
        "qwen3": DECODER | {"tie_word_embeddings": True},
        "phi3": DECODER,
        "gpt2": TEXT,
        "gpt_neox": TEXT,
        "opt": TEXT | {"ffn_dim": 8, "word_embed_proj_dim": 8},
        "bloom": TEXT,
        "mamba": TEXT | {"state_size": 2},
        "mixtral": EXPERTS | {"num_local_experts": 2},
        "qwen2_moe": EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8},
        "qwen3_moe": EXPERTS | {"num_experts": 2},
        "olmoe": EXPERTS | {"num_experts": 2},
        "phimoe": EXPERTS | {"num_local_experts": 2, "num_experts_per_tok": 2},
        "granitemoe": EXPERTS | {"num_local_experts": 2},
    },
    "MaskedLM": {"bert": TEXT, "roberta": TEXT, "deberta-v2": TEXT, "nomic_bert": TEXT},
    "Seq2SeqLM": {
        "t5": T5,
        "bart": BART,
        "marian": BART | {"pad_token_id": 0, "decoder_start_token_id": 0},
    },
    "ImageClassification": {
        "vit": LAYERS | PICTURE,
        "beit": LAYERS | PICTURE,
        "dinov2": LAYERS | PICTURE,
        "swin": PICTURE | {"embed_dim": 4, "depths": [1], "num_heads": [2], "window_size": 2},
        "convnext": STAGES | {"num_stages": 2},
        "resnet": STAGES | {"embedding_size": 4, "layer_type": "basic"},
    },
}
TASKS = {name: task for task, names in ARCHITECTURES.items() for name in names}


def auto_class(name):
    return getattr(transformers, f"AutoModelFor{TASKS[name]}")


def tiny(name, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[TASKS[name]][name])
    return auto_class(name).from_config(config)


def with_lora(model, targets=("q_proj", "v_proj"), **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=[*targets], **options))


def samples(model):
    if model.main_input_name == "pixel_values":
        pictures = torch.arange(12 * 3 * 64.0).reshape(12, 3, 8, 8) * 7 % 11 / 5 - 1
        return [{"pixel_values": row, "labels": n % 2} for n, row in enumerate(pictures)]
    rows = (torch.arange(6) * torch.arange(1, 13)[:, None]) % 13 + 3
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(model, folder, *, kind=Trainer, callbacks=(), own=None, **arguments):
    """`own` has the arguments of our Trainer."""
    settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 4}
    settings |= {"learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    settings |= {"remove_unused_columns": False, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(str(folder), **settings | arguments)
    data = {"train_dataset": samples(model), "eval_dataset": samples(model)}
    return kind(model, args, callbacks=[*callbacks], **data, **own or {})


def trained(model, folder, resume=True, **options):
    trainer(model, folder, **options).train(resume)
    return model.state_dict()


# The runs in tests/golden/*/trainer, each with its checkpoint of step 2.
GOLDEN = {
    "experts": (lambda: tiny("mixtral"), {}),
    "lora": (lambda: with_lora(tiny("llama")), {}),
    "incremental": (lambda: tiny("gpt_neox"), {"own": {"incremental": True}}),
}
