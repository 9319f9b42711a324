import transformers

from netwright.integrations.transformers import Trainer
from tests.contract.drivers import Network, Noisy


def train(folder, run):
    class During(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            run.during(state.global_step + 1, model)

    args = transformers.TrainingArguments(
        str(folder),
        max_steps=run.steps,
        save_steps=2,
        save_total_limit=run.keep,
        learning_rate=run.lr,
        lr_scheduler_type="inverse_sqrt",
        warmup_steps=2,
        per_device_train_batch_size=4,
        use_cpu=True,
        disable_tqdm=True,
    )
    model = Network()
    trainer = Trainer(model, args, train_dataset=Noisy(), callbacks=[During()], **run.options)
    trainer.train(run.resume)
    return model
