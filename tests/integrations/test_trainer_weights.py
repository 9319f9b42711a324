"""The Trainer restores every weight, whatever `save_pretrained` and peft make of them."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import netwright as nw
from netwright.errors import CheckpointError
from netwright.integrations.transformers import Trainer
from tests.integrations import trainer_models
from tests.integrations.trainer_models import TASKS, auto_class, tiny, trained, with_lora
from tests.integrations.trainer_runs import assert_identical

GOLDEN = Path(__file__).parents[1] / "golden"


def some(names, *quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.soak) for name in names]


def assert_resumes(make, folder, again=None, **options):
    """Compare four steps with two and two, and return the weights."""
    expected = trained(make(), folder, **options)
    shutil.rmtree(folder / "checkpoint-4")
    assert_identical(trained((again or make)(), folder, **options), expected)
    return expected


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", some(TASKS, "mixtral", "vit"))
def test_an_architecture_resumes_and_its_folder_opens(name, tmp_path):
    expected = assert_resumes(lambda: tiny(name), tmp_path, again=lambda: tiny(name, seed=1))
    opened = auto_class(name).from_pretrained(tmp_path / "checkpoint-4")
    assert_identical(opened.state_dict(), expected)
    assert_identical(nw.load(tmp_path, key="model"), expected)


LAYERS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
METHODS = {name.value: LAYERS for name in peft.PeftType} | {
    "ADALORA": LAYERS | {"total_step": 4, "init_r": 4, "target_r": 2},
    "ADAMSS": LAYERS | {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "task_type": "CAUSAL_LM"},
    "BOFT": LAYERS | {"boft_block_size": 2},
    "C3A": LAYERS | {"block_size": 2},
    "CARTRIDGE": PROMPT,
    "CPT": {"task_type": "CAUSAL_LM", "cpt_token_ids": [3, 4]},
    "FOURIERFT": LAYERS | {"n_frequency": 8},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": LAYERS | {"r": 2},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "OFT": LAYERS | {"oft_block_size": 4},
    "POLY": LAYERS | {"task_type": "CAUSAL_LM"},
    "PREFIX_TUNING": PROMPT | {"prefix_projection": True, "encoder_hidden_size": 8},
    "PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 8},
    "PSOFT": LAYERS | {"r": 2},
    "ROAD": LAYERS | {"group_size": 2},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "SHIRA": LAYERS | {"r": 2},
    "SUPERTUNING": LAYERS | {"sparsity": 0.5},
    "TRAINABLE_TOKENS": {"token_indices": [3, 4]},
    "VBLORA": LAYERS | {"vector_length": 2, "num_vectors": 4, "save_only_topk_weights": True},
    "WAVEFT": LAYERS | {"n_frequency": 8},
    "XLORA": {"task_type": "CAUSAL_LM", "hidden_size": 8, "adapters": {"0": "a", "1": "a"}},
}


@pytest.mark.parametrize("method", some(METHODS, "PREFIX_TUNING", "CPT"))
def test_a_peft_method_resumes(method, tmp_path, monkeypatch):
    def with_tasks(_, args, kwargs):
        return args, kwargs | {"task_ids": torch.zeros(4, dtype=torch.long)}

    def make():
        config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**METHODS[method])
        model = tiny("llama")
        model.config.use_cache = False
        model = peft.get_peft_model(model, config)
        if method in ("POLY", "MULTITASK_PROMPT_TUNING"):
            model.register_forward_pre_hook(with_tasks, with_kwargs=True)
        return model

    if method == "ADAMSS":
        pytest.importorskip("sklearn")
    if method == "XLORA":
        monkeypatch.chdir(tmp_path)
        with_lora(tiny("llama"), init_lora_weights=False).save_pretrained("a")
    weights = assert_resumes(make, tmp_path)
    assert not all(map(torch.equal, weights.values(), make().state_dict().values()))


def unfrozen_norm():
    model = with_lora(tiny("llama"))
    model.get_base_model().model.norm.requires_grad_(True)
    return model


def added_by_transformers():
    model = tiny("llama")
    model.add_adapter(peft.LoraConfig(r=2, **LAYERS))
    return model


def batch_norm():
    return with_lora(tiny("resnet"), ["convolution"])


@pytest.mark.parametrize("make", [unfrozen_norm, added_by_transformers, *some([batch_norm])])
def test_what_changes_outside_an_adapter_is_kept(make, tmp_path):
    assert_resumes(make, tmp_path)


def wide(seed=0):
    torch.manual_seed(seed)
    sizes = trainer_models.DECODER | {"intermediate_size": 20_000}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def test_no_weight_is_written_twice_and_an_adapters_base_not_at_all(tmp_path):
    weights = sum(tensor.nbytes for tensor in trained(wide(), tmp_path / "whole").values())
    assert size_of(tmp_path / "whole/checkpoint-4") < 3.05 * weights  # with Adam's two moments
    expected = trained(with_lora(wide()), tmp_path / "lora")
    assert size_of(tmp_path / "lora/checkpoint-4") < 0.03 * weights
    opened = peft.PeftModel.from_pretrained(wide(), tmp_path / "lora/checkpoint-4")
    assert_identical(opened.state_dict(), expected)
    with pytest.raises(CheckpointError, match=r"other frozen weights .* model\.base_model"):
        trained(with_lora(wide(seed=1)), tmp_path / "lora")
    trained(with_lora(wide(seed=1)), tmp_path / "lora", own={"amend": ["model"]})


def test_a_frozen_layer_that_the_pretrained_file_lacks_is_stored(tmp_path):
    wide().model.save_pretrained(tmp_path / "base")  # without its head

    def make(seed=0):
        torch.manual_seed(seed)
        return with_lora(auto_class("llama").from_pretrained(tmp_path / "base"))

    assert_resumes(make, tmp_path / "run", again=lambda: make(seed=1))
    assert size_of(tmp_path / "run/checkpoint-4") < 0.03 * size_of(tmp_path / "base")


class Distilling(Trainer):
    """Has a teacher that follows the model, and a critic with an optimizer of its own."""

    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.teachers = [copy.deepcopy(model).requires_grad_(False)]
        self.critic = torch.nn.Linear(16, 1)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 0.1)

    def compute_loss(self, model, inputs, **_):
        (teacher,) = self.teachers
        teacher.lm_head.weight.lerp_(model.lm_head.weight.detach(), 0.5)
        outputs = model(**inputs)
        self.critic(outputs.logits.detach()).square().mean().backward()
        self.critic_optimizer.step()
        self.critic_optimizer.zero_grad()
        gap = outputs.logits - teacher(**inputs).logits
        return outputs.loss + self.critic(gap).square().mean()


def test_other_models_that_a_trainer_moves(tmp_path):
    assert_resumes(lambda: tiny("llama"), tmp_path, kind=Distilling)
    assert [*nw.load(tmp_path, key="teachers.0")] != []


class Averaging(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.average = copy.deepcopy(model)

    def on_step_end(self, *_, model, **__):
        self.average.lm_head.weight.data.lerp_(model.lm_head.weight.data, 0.5)

    def on_train_end(self, *_, model, **__):
        model.load_state_dict(self.average.state_dict())


def test_a_model_that_a_callback_makes_when_training_begins(tmp_path):
    expected = trained(tiny("llama"), tmp_path, callbacks=[Averaging()])
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert_identical(trained(tiny("llama"), tmp_path, callbacks=[Averaging()]), expected)


class BestAtTwo(Trainer):
    def evaluate(self, *args, **kwargs):
        self.seen[self.state.global_step] = copy.deepcopy(self.model.state_dict())
        metrics = super().evaluate(*args, **kwargs)
        return metrics | {"eval_loss": abs(self.state.global_step - 2)}


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny("mixtral"), {"save_total_limit": 1}),
        (lambda: tiny("vit"), {"save_only_model": True}),
        (batch_norm, {"label_names": ["labels"]}),
    ],
)
def test_the_best_model_is_loaded_whole(make, options, tmp_path, monkeypatch):
    monkeypatch.setattr(BestAtTwo, "seen", {}, raising=False)
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    weights = trained(make(), tmp_path, kind=BestAtTwo, save_steps=1, **best, **options)
    assert_identical(weights, BestAtTwo.seen[2])
    assert not all(map(torch.equal, weights.values(), BestAtTwo.seen[4].values()))


@pytest.mark.filterwarnings("ignore:.*may round differently")
@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("name", trainer_models.GOLDEN)
def test_what_a_release_stored_resumes(name, version, tmp_path):
    make, options = trainer_models.GOLDEN[name]
    expected = trained(make(), tmp_path / "whole", **options)
    shutil.copytree(GOLDEN / version / "trainer" / name, tmp_path / "run")
    # Its frozen weights were drawn on a processor that may round otherwise.
    own = options.get("own", {}) | {"amend": ["model"]}
    resumed = trained(make(), tmp_path / "run", own=own)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=2e-3)


def stock_run(make, folder, **options):
    """Leave the stock Trainer's checkpoint of step 2, and return its weights after step 4."""
    weights = copy.deepcopy(trained(make(), folder, None, kind=transformers.Trainer, **options))
    shutil.rmtree(folder / "checkpoint-4")
    return weights


@pytest.mark.parametrize(
    "make",
    [lambda: tiny("mixtral"), *some([lambda: with_lora(tiny("llama")), added_by_transformers])],
)
def test_an_adopted_run_goes_on_as_the_stock_one_did(make, tmp_path, cli):
    options = {"train_sampling_strategy": "sequential"}  # in which both have the same order
    expected = stock_run(make, tmp_path, **options)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for given in True, str(tmp_path / "checkpoint-2"):
        with pytest.raises(CheckpointError, match=f"netwright adopt {tmp_path}"):
            trained(make(), tmp_path, given, **options)
    assert "did not hold:\n- the exact place" in cli("adopt", tmp_path, preload="torch").stdout
    assert [checkpoint.step for checkpoint in nw.checkpoints(tmp_path)] == [2]
    assert_identical(trained(make(), tmp_path, **options), expected)
    assert {file: file.read_bytes() for file in before} == before
    assert "nothing to adopt" in cli("adopt", tmp_path, status=1).stderr


def test_adopting_runs_no_code_and_claims_no_weight_that_is_lost(tmp_path, cli):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    stock_run(unfrozen_norm, tmp_path)
    folder = tmp_path / "checkpoint-2"
    shutil.copy(folder / "scheduler.pt", tmp_path / "kept.pt")
    for name in "scheduler.pt", "training_args.bin":
        torch.save(Opens(), folder / name)
    assert "without running code" in cli("adopt", tmp_path, preload="torch", status=1).stderr
    shutil.copy(tmp_path / "kept.pt", folder / "scheduler.pt")
    cli("adopt", folder, preload="torch")
    with pytest.raises(CheckpointError, match="here an epoch has 6"):
        trained(unfrozen_norm(), tmp_path, per_device_train_batch_size=2)
    with pytest.raises(CheckpointError, match=r"does not hold the trained weight .*norm\.weight"):
        trained(unfrozen_norm(), tmp_path)
    trained(unfrozen_norm(), tmp_path, own={"exact": False})
    assert not (tmp_path / "ran").exists()
    assert safetensors.torch.load_file(tmp_path / "checkpoint-4/adapter_model.safetensors")
