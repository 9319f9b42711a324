"""Packed rows fit Transformers' models, our Trainer and Lightning as they are."""

import lightning.pytorch as pl
import pytest
import torch
import transformers

import netwright as nw
from netwright.data import Packed
from netwright.integrations.lightning import ArchiveIO, ExactResume
from netwright.integrations.transformers import Trainer

DOCUMENTS = [[1 + (7 * n + k) % 31 for k in range(1 + n % 6)] for n in range(40)]


def language_model(kind="llama", attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **heads, bos_token_id=1, eos_token_id=2
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def rows(**options):
    return Packed({"a": DOCUMENTS}, list, length=8, **options)


@pytest.mark.parametrize(("kind", "attention"), [("llama", "sdpa"), ("gpt2", "eager")])
@pytest.mark.parametrize("split", [True, False])
def test_each_document_has_the_logits_and_the_loss_that_it_has_alone(kind, attention, split):
    model = language_model(kind, attention).eval()
    (batch,) = nw.DataLoader(rows(split=split), 99, seed=0)
    packed = model(**batch, use_cache=False)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:]
    pieces = batch["input_ids"].flatten().tensor_split(starts)
    losses = []
    for ids, logits in zip(pieces, packed.logits.flatten(0, 1).tensor_split(starts), strict=True):
        if ids.any():
            alone = model(ids[None]).logits[0]
            torch.testing.assert_close(logits, alone, atol=1e-4, rtol=1e-4)
            losses.append(torch.nn.functional.cross_entropy(alone[:-1], ids[1:], reduction="none"))
    torch.testing.assert_close(packed.loss, torch.cat(losses).mean())


def in_trainer(dataset, folder, step):
    class Tokenizer(transformers.PreTrainedTokenizerBase):
        def save_pretrained(self, *_, **__):
            pass

    def note(model, _, inputs):
        assert not model.config.use_cache
        assert "attention_mask" not in inputs
        seen.append(inputs["input_ids"].tolist())

    args = transformers.TrainingArguments(
        folder / f"from-{step}" if step else folder,
        per_device_train_batch_size=4,
        max_steps=8,
        save_steps=3,
        disable_tqdm=True,
        use_cpu=True,
    )
    seen, model = [], language_model()
    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer = Trainer(model, args, train_dataset=dataset, processing_class=Tokenizer())
    trainer.train(step and str(folder / f"checkpoint-{step}"))
    return seen


def in_lightning(dataset, folder, step):
    class Module(pl.LightningModule):
        def training_step(self, batch):
            seen.append(batch["input_ids"].tolist())
            return self.model(**batch, use_cache=False).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    seen, module = [], Module()
    module.model = language_model()
    saver = pl.callbacks.ModelCheckpoint(
        folder / f"from-{step}" if step else folder, "{step}", save_top_k=-1, every_n_train_steps=3
    )
    trainer = pl.Trainer(
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        max_steps=8,
        plugins=[ArchiveIO()],
        callbacks=[ExactResume(), saver],
    )
    loader = nw.DataLoader(dataset, 4, seed=42)
    trainer.fit(module, loader, ckpt_path=step and folder / f"step={step}.ckpt")
    return seen


@pytest.mark.parametrize("train", [in_trainer, in_lightning])
@pytest.mark.parametrize("weights", [None, {"a": 1}], ids=["epochs", "endless"])
def test_a_trainer_gets_the_loaders_batches_and_resumes(train, weights, tmp_path):
    loader = nw.DataLoader(rows(weights=weights), 4, seed=42)
    expected = [batch["input_ids"].tolist() for batch in loader.batches(8)]
    assert train(rows(weights=weights), tmp_path, None) == expected
    for step in 3, 6:
        assert train(rows(weights=weights), tmp_path, step) == expected[step:]
