"""Fine-tune SmolLM2 with LoRA, export it within a budget, and chat through ONNX Runtime alone.

Kill it while it trains and run it again: it resumes where it was. It needs peft, and about
ten minutes of processor time, most of it for the export.
"""

import argparse
import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

# The chat template of SmolLM2, written out so that `answer` needs no Transformers.
QUESTION = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def chats():
    """Return questions on the Python reference, each answered by its section's first sentence."""
    found = {}
    for text in topics.values():
        for title, body in re.findall(r"^(\w.*)\n[-=*]{4,}\n\n((?:\w.*\n)+)", text, re.MULTILINE):
            sentence = " ".join(body.split()).split(". ")[0].rstrip(".:")
            found[title] = f"{QUESTION.format(f'Explain: {title}')}{sentence}.<|im_end|>"
    return list(found.values())


def train_and_export(args):
    import peft
    import torch
    import transformers

    from netwright.integrations.transformers import Trainer, export

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
    texts = chats()

    def collate(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    settings = transformers.TrainingArguments(
        output_dir=args.out / "checkpoints",
        max_steps=args.steps,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        logging_steps=5,
        save_steps=5,
        save_total_limit=2,
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, settings, data_collator=collate, train_dataset=texts)
    trainer.train(resume_from_checkpoint=True)
    report = export(
        model,
        args.out / "model",
        processor=tokenizer,
        samples=texts[: args.samples],
        max_error=args.max_error,
        optimize="speed",
    )
    print(str(report).partition("\n\n")[0])


def answer(folder, question, limit=48):
    """Decode greedily, with the key-value cache going round from the outputs to the inputs."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    past = [i for i in session.get_inputs() if i.name.startswith("past_key_values")]
    cache = [np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in past]
    new, reply = tokenizer.encode(QUESTION.format(question)).ids, []
    while len(reply) < limit:
        old = cache[0].shape[2]
        feeds = {
            "input_ids": np.array([new]),
            "attention_mask": np.ones((1, old + len(new)), np.int64),
            "position_ids": np.arange(old, old + len(new))[None],
        }
        logits, *cache = session.run(
            None, feeds | {i.name: c for i, c in zip(past, cache, strict=True)}
        )
        new = [int(logits[0, -1].argmax())]
        if np.isin(new, ends):
            break
        reply += new
    return tokenizer.decode(reply)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/tiny_chat", help="the run's folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--samples", type=int, default=64, help="texts to measure the error on")
    parser.add_argument("--max-error", type=float, default=0.045, help="KL divergence, in nats")
    parser.add_argument("--ask", help="only ask the model that an earlier run exported")
    args = parser.parse_args()

    if args.ask is None:
        train_and_export(args)
    elif not (args.out / "model").exists():
        parser.error(f"{args.out / 'model'} does not exist. Run once without --ask.")
    question = args.ask or 'Explain: The "while" statement'
    print(f"\n> {question}\n{answer(args.out / 'model', question)}")


if __name__ == "__main__":
    main()
