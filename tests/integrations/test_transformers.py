import json
import logging
import shutil
import signal
import threading
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from transformers.trainer_callback import ExportableState

import netwright as nw
from netwright.errors import CheckpointError
from netwright.integrations import _versions
from netwright.integrations.transformers import Trainer
from tests.integrations import trainer_runs
from tests.integrations.trainer_runs import Signal, assert_identical, stream, train
from tests.processes import finish


class Scheduling(transformers.TrainerCallback, ExportableState):
    """Changes the run by a count of its own, which it resets when training begins."""

    def on_train_begin(self, *_, **__):
        self.count = 0

    def on_epoch_begin(self, *_, optimizer, **__):
        optimizer.param_groups[0]["eps"] *= 100

    def on_step_end(self, *_, model, **__):
        self.count += 1
        if self.count == 2:
            model.transformer.wpe.requires_grad_(False)
            model.transformer.drop.p = 0.5
        model.transformer.ln_f.bias.data += 0.01 * self.count

    def state(self):
        return {"args": {}, "attributes": {"count": getattr(self, "count", 0)}}


class Meddling(transformers.TrainerCallback):
    """Changes the run in each hook that a resume runs again or skips, and cuts an epoch short."""

    def on_train_begin(self, *_, model, **__):
        model.transformer.h.requires_grad_(False)

    def on_epoch_begin(self, *_, model, **__):
        model.transformer.wpe.weight.data *= 0.5

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 2:
            model.transformer.h.requires_grad_(True)
        control.should_epoch_stop = state.global_step == 3

    def on_save(self, *_, **__):
        torch.rand(1)


class Forgetful(transformers.TrainerCallback):
    def __init__(self):
        self.recent = []
        self.is_odd = False

    def on_epoch_begin(self, *_, **__):
        self.is_odd = not self.is_odd

    def on_step_end(self, args, state, control, model, **_):
        self.recent = [*self.recent[-2:], state.global_step]
        model.transformer.ln_f.bias.data += 0.01 * (sum(self.recent) + self.is_odd)


class Annealing(Trainer):
    calls = 0

    def compute_loss(self, model, inputs, **_):
        self.calls += 1
        return model(**inputs).loss ** (1 + self.calls / 10)


PATIENT = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
STOCK_RESUME = {"ignore_data_skip": True, "restore_callback_states_from_checkpoint": True}
RUNS = {
    "a callback's state": {"extra": lambda: [Scheduling()]},
    "plain attributes": {"kind": Annealing, "extra": lambda: [Forgetful()]},
    "a meddling callback": {"extra": lambda: [Meddling()]},
    "out of patience": PATIENT
    | STOCK_RESUME
    | {"extra": lambda: [transformers.EarlyStoppingCallback(4, 99)]},
    "epochs": {"save_strategy": "epoch", "eval_strategy": "epoch", "num_train_epochs": 3},
    "evaluation after the checkpoint": {"eval_strategy": "epoch"},
    "max_steps": {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2},
    "by length": {"train_sampling_strategy": "group_by_length"},
    "stream": {"data": stream, "max_steps": 10},
    "shuffled stream": {"data": lambda: stream(shuffle=True), "max_steps": 6},
    "packed": {"data": trainer_runs.packed, "max_steps": 10},
    "stream by epoch": {"data": stream, "max_steps": 10, "save_strategy": "epoch"},
}


VARIANTS = {"evaluation after the checkpoint", "stream", "stream by epoch", "packed"}


@pytest.mark.parametrize(
    ("run", "thorough"),
    [(run, False) for run in RUNS if run not in VARIANTS]
    + [pytest.param(run, True, marks=pytest.mark.soak) for run in RUNS],
)
def test_checkpoints_resume_bit_for_bit(run, thorough, tmp_path):
    expected = train(tmp_path / "whole", **RUNS[run])
    folders = sorted(tmp_path.glob("whole/checkpoint-*"))
    assert len(folders) > 2
    steps = sorted(int(folder.name.partition("-")[2]) for folder in folders)
    for step in steps if thorough else {4, 5, steps[-1]} & set(steps):  # an epoch has 4
        options = RUNS[run] | ({} if thorough else {"save_strategy": "no"})
        resumed = train(tmp_path / str(step), tmp_path / f"whole/checkpoint-{step}", **options)
        assert_identical(resumed, expected)


class Stopping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 5  # as a time limit does


class Waiting(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):  # it requests a just-in-time checkpoint
                thread.join()


def test_a_signal_within_a_step_saves_after_it(tmp_path, monkeypatch):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch"}
    expected = train(tmp_path / "whole", **options)
    signals = (signal.SIGTERM, "on_substep_end", 1), (signal.SIGUSR1, "on_epoch_end", 4)
    for (number, hook, step), saved in zip(signals, (2, 4), strict=True):
        with pytest.raises(SystemExit, match="143"):
            train(tmp_path, step > 1 or None, extra=lambda: [Signal(number, hook, step)], **options)  # noqa: B023
        assert max(tmp_path.glob("checkpoint-*")).name == f"checkpoint-{saved}"
    from transformers.trainer_jit_checkpoint import CheckpointManager

    monkeypatch.setattr(CheckpointManager.__init__, "__defaults__", (0,))
    extra = [Signal(signal.SIGTERM, "on_step_begin", 5), Waiting()]
    train(tmp_path, True, enable_jit_checkpoint=True, extra=lambda: extra, **options)
    assert not (tmp_path / "checkpoint-8").exists()
    assert_identical(train(tmp_path, True, **options), expected)
    assert signal.getsignal(signal.SIGTERM) == signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_only_early_stopping_is_final(tmp_path):
    def steps(callback, **options):
        train(tmp_path, True, extra=lambda: [callback], **options)
        return max(tmp_path.glob("checkpoint-*")).name

    for patience, last in (1, 2), (1, 2), (2, 3):
        assert steps(transformers.EarlyStoppingCallback(patience, 99), **PATIENT)[-1] == str(last)
    assert [steps(Stopping()), steps(Stopping())] == ["checkpoint-5", "checkpoint-8"]


def test_a_resume_does_not_evaluate_on_start_again(tmp_path):
    class Counting(transformers.TrainerCallback):
        def on_evaluate(self, args, state, *_, **__):
            evaluated.append(state.global_step)

    evaluated = []
    for steps in 1, 2:
        options = {"max_steps": steps, "eval_on_start": True, "own": {"amend": ["scheduler"]}}
        train(tmp_path, True, extra=lambda: [Counting()], **options)
    assert evaluated == [0]


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Embedding(20_000, 16)

    def forward(self, input_ids, labels):
        return {"loss": self.rows(input_ids).square().mean()}


def test_incremental_folders_share_a_base_and_each_stands_alone(tmp_path):
    def trained(folder):
        torch.manual_seed(0)
        args = transformers.TrainingArguments(folder, **SMALL | {"save_steps": 1})
        trainer = Trainer(Table(), args, train_dataset=trainer_runs.Texts(), incremental=True)
        trainer.train(resume_from_checkpoint=True)
        return trainer.model.state_dict()

    expected = trained(tmp_path / "a")
    (base,) = tmp_path.glob("a/checkpoint-3/base-*")
    assert base.stat().st_nlink == 4
    assert base.with_name("resume.safetensors").stat().st_size < base.stat().st_size / 10
    shutil.copytree(base.parent, tmp_path / "b/checkpoint-3")
    shutil.rmtree(tmp_path / "a")
    assert_identical(trained(tmp_path / "b"), expected)


def seq2seq(folder):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    args = transformers.Seq2SeqTrainingArguments(folder, predict_with_generate=True, **SMALL)
    model = transformers.T5ForConditionalGeneration(config)
    return Both(model, args, train_dataset=trainer_runs.Texts())


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="0", pad_token="2"
    )


def sft(folder):
    import peft
    import trl

    class Both(Trainer, trl.SFTTrainer):
        pass

    adapter = {"r": 2, "lora_dropout": 0.3, "task_type": "CAUSAL_LM", "fan_in_fan_out": True}
    return Both(
        trainer_runs.model(0),
        trl.SFTConfig(folder, bf16=False, max_length=8, **SMALL),
        train_dataset=datasets.Dataset.from_dict({"text": [f"{n} 3 {n % 5} " for n in range(20)]}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(**adapter),
    )


def dpo(folder):
    import trl

    class Both(Trainer, trl.DPOTrainer):
        pass

    pairs = [{"prompt": f"{n} ", "chosen": "3 4 ", "rejected": f"{n % 5} "} for n in range(20)]
    return Both(
        trainer_runs.model(0),
        ref_model=trainer_runs.model(0),
        args=trl.DPOConfig(
            folder, bf16=False, sync_ref_model=True, ref_model_sync_steps=1, **SMALL
        ),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer(),
    )


SMALL = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "learning_rate": 0.1, "logging_steps": 3}


@pytest.mark.parametrize("build", [seq2seq, sft, dpo])
def test_other_trainers_combine_with_ours(build, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry
    caplog.set_level(logging.INFO, "netwright")
    trainers = []
    for _ in range(2):
        torch.manual_seed(0)
        trainers.append(build(str(tmp_path)))
        trainers[-1].train(resume_from_checkpoint=True)
        shutil.rmtree(tmp_path / "checkpoint-4")
    assert f"saved {tmp_path}/checkpoint-2 (" in caplog.text
    assert f"restored {tmp_path}/checkpoint-2 (step 2)" in caplog.text
    assert_identical(*(trainer.model.state_dict() for trainer in trainers))
    assert len({trainer.state.log_history[0]["loss"] for trainer in trainers}) == 1


def test_other_versions(tmp_path, monkeypatch):
    monkeypatch.setitem(_versions.TESTED, "transformers", ("4.0", "4.1"))
    with pytest.warns(UserWarning, match="tested with 4.0 to 4.1, not"):
        train(tmp_path, max_steps=1)
    monkeypatch.delattr(transformers.Trainer, "_run_epoch")
    with pytest.raises(CheckpointError, match="has no Trainer._run_epoch"):
        train(tmp_path)


def test_the_stock_trainer_is_not_exact(tmp_path):
    expected = train(tmp_path, kind=transformers.Trainer)
    resumed = train(tmp_path, tmp_path / "checkpoint-2", kind=transformers.Trainer)
    assert not all(map(torch.equal, resumed.values(), expected.values()))


def test_no_batch_is_replayed_and_an_unfinished_folder_is_passed_over(tmp_path):
    expected = train(tmp_path, save_total_limit=3)
    assert sorted(path.name for path in tmp_path.glob("*-*")) == [
        f"checkpoint-{n}" for n in (6, 7, 8)
    ]
    shutil.rmtree(tmp_path / "checkpoint-8")
    (tmp_path / "checkpoint-7/resume.safetensors").unlink()
    trainer_runs.fetched.clear()
    assert_identical(train(tmp_path, True), expected)
    assert len(trainer_runs.fetched) == 20 - 2 * 6


def test_a_checkpoint_opens_with_from_pretrained_and_has_no_pickle(tmp_path):
    expected = train(tmp_path, max_steps=1)
    assert {path.suffix for path in tmp_path.glob("checkpoint-1/*")} == {".json", ".safetensors"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_identical(model.state_dict(), expected)
    with pytest.raises(CheckpointError, match="6 samples a step and this run takes 9"):
        train(tmp_path, True, per_device_train_batch_size=3)


def names_in(folder):
    return sorted(path.name for path in folder.glob("*checkpoint-*"))


def test_a_checkpoint_that_nobody_asked_for_lasts_until_the_next(tmp_path):
    options = {"save_strategy": "epoch", "save_total_limit": 2, "own": {"every": 1}}
    train(tmp_path, num_train_epochs=3, **options)
    assert names_in(tmp_path) == ["checkpoint-12", "checkpoint-8"]
    for step in 2, 5:
        stop = Signal(signal.SIGTERM, "on_step_begin", step)
        with pytest.raises(SystemExit):
            train(tmp_path / "b", True, extra=lambda: [stop], **options)  # noqa: B023
    assert names_in(tmp_path / "b") == ["checkpoint-4", "checkpoint-6"]


def test_going_back_or_forking_replaces_nothing(tmp_path):
    expected = train(tmp_path / "a", save_steps=4)
    later = (tmp_path / "a/checkpoint-8/resume.safetensors").read_bytes()
    assert_identical(train(tmp_path / "a", tmp_path / "a/checkpoint-4", save_steps=4), expected)
    assert (tmp_path / "a/superseded-1-checkpoint-8/resume.safetensors").read_bytes() == later
    for fetched in 20, 0:  # the second time, the fork continues from its own checkpoint
        trainer_runs.fetched.clear()
        assert_identical(train(tmp_path / "b", tmp_path / "a/checkpoint-4"), expected)
        assert len(trainer_runs.fetched) == fetched
    with pytest.raises(CheckpointError, match="an earlier run"):
        train(tmp_path / "b", tmp_path / "a/checkpoint-8")


@pytest.mark.parametrize("kind", [Trainer, transformers.Trainer])
def test_a_run_that_saved_only_weights_is_left_alone(kind, tmp_path):
    train(tmp_path, kind=kind, max_steps=1, save_only_model=True)
    for resume in None, True:
        with pytest.raises(CheckpointError, match="an earlier run"):
            train(tmp_path, resume, max_steps=1, save_only_model=True)


def test_a_callback_may_ask_for_checkpoints_without_a_strategy(tmp_path):
    class Asking(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = True

    for _ in range(2):
        train(tmp_path, max_steps=2, save_strategy="no", extra=lambda: [Asking()])
    names = ["checkpoint-1", "checkpoint-2"]
    assert names_in(tmp_path) == names + [f"superseded-1-{name}" for name in names]


def test_more_steps_need_amend(tmp_path):
    train(tmp_path, max_steps=2)
    with pytest.raises(CheckpointError, match="(?s)num_training_steps.*amend"):
        train(tmp_path, True, max_steps=4)
    train(tmp_path, True, max_steps=4, own={"amend": ["scheduler"]})
    assert names_in(tmp_path)[-1] == "checkpoint-4"


def test_what_was_logged_is_listed(tmp_path):
    train(tmp_path, max_steps=2, logging_steps=2, eval_strategy="steps", eval_steps=2)
    first, second = nw.checkpoints(tmp_path)
    *_, trained, evaluated = json.loads(Path(second.path, "trainer_state.json").read_text())[
        "log_history"
    ]
    assert first.metrics == {}
    assert (second.metrics["loss"], second.metrics["eval_loss"]) == (
        trained["loss"],
        evaluated["eval_loss"],
    )


def test_accelerate(tmp_path):
    trainer_runs.check_accelerate(tmp_path)


@pytest.mark.soak
def test_two_ranks(tmp_path):
    printed = finish(trainer_runs.__file__, tmp_path, ranks=2)
    assert printed.count("stopped 143 checkpoint-2 checkpoint-3") == 4
    assert (tmp_path / "stream-2/checkpoint-4/resume.safetensors").exists()
