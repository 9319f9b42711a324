"""Transformers' Trainer on `nw.DataLoader`, with one archive in place of its pickles."""

from collections.abc import Iterable
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from netwright._io.storage import is_url
from netwright._private.transformers import TRAINER_METHODS, TrainerHooks, overridden, run_folder
from netwright.checkpoint._internal import TEN_MINUTES, Lifecycle, observer_of
from netwright.data import DataLoader
from netwright.errors import ArgumentError
from netwright.integrations import _versions
from netwright.integrations.transformers._data import train_loader
from netwright.integrations.transformers._driver import Driver


class Trainer(TrainerHooks, transformers.Trainer):  # type: ignore[misc]
    """Transformers' Trainer, which resumes bit for bit and without replaying batches.

    A checkpoint folder still opens with `from_pretrained`, and holds no pickle. A folder that is
    unfinished or damaged is passed over. `train(resume_from_checkpoint=True)` starts afresh if
    there is no checkpoint yet. DeepSpeed, FSDP and tensor parallelism are refused. To combine it
    with another subclass, such as TRL's `SFTTrainer`, inherit from both, with this one first.

    Args:
        *args: As for Transformers' Trainer, like the other keywords.
        every: Also save after this much time without a checkpoint, or every so many steps. Such a
            checkpoint lasts until the next one. None saves only as `save_strategy` says.
        exact: Whether to refuse a run that is known not to resume bit for bit.
        amend: Entries whose settings the script may change on a resume, such as "optimizer" for
            the learning rate and "scheduler" for the number of steps.
        incremental: Store the optimizer's state as its changes from a base, which the folders
            share by a hard link. The weights stay whole, for `from_pretrained`.

    >>> import transformers
    >>> class Seq2SeqTrainer(nw.integrations.transformers.Trainer, transformers.Seq2SeqTrainer):
    ...     pass
    """

    _events: Driver

    def __init__(
        self,
        *args: Any,
        every: int | timedelta | None = TEN_MINUTES,
        exact: bool = True,
        amend: Iterable[str] = (),
        incremental: bool = False,
        **kwargs: Any,
    ) -> None:
        version = transformers.__version__
        _versions.require("transformers", version, transformers.Trainer, TRAINER_METHODS)
        self._every = every
        self._lifecycle = partial(Lifecycle, exact=exact, amend=amend, incremental=incremental)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        # The constructor calls this before it makes output_dir, or connects to any service.
        if observer_of(str(self.args.output_dir)):
            self.args.report_to = []
            self.args.push_to_hub = False
        super().create_accelerator_and_postprocess()

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Train, from the newest whole checkpoint in `output_dir` if given True."""
        self._refuse_unsupported()
        settings = self.args
        place = run_folder(self, trial)
        has_strategy = settings.save_strategy != "no"
        life = self._lifecycle(
            place,
            kind="trainer",
            every=self._every if has_strategy and not settings.save_only_model else None,
            saves=has_strategy or settings.enable_jit_checkpoint,
            writes=settings.should_save if settings.save_on_each_node else None,
        )
        given = resume_from_checkpoint
        with ExitStack() as stack:
            if life.observer is not None:  # it has its own directory, and resumes from that
                is_own = (
                    given is True
                    or not given
                    or Path(given).resolve().parent == Path(place).resolve()
                )
                given = is_own or given
                stack.enter_context(overridden(settings, output_dir=life.directory.place))
            stack.enter_context(life)
            self._events = Driver(self, life, trial)
            stack.callback(delattr, self, "_events")
            self._events.open(stack, given)
            if not hasattr(transformers.Trainer, "get_resumed_dataloader"):  # before 5.25
                skip = self.get_resumed_dataloader
                stack.enter_context(overridden(transformers.trainer, skip_first_batches=skip))
            result = super().train(self._events.folder, trial, *args, **kwargs)
            life.finish()
            return result

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the training data as a `nw.DataLoader`. An override must return one too."""
        return train_loader(self)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, DataLoader) or dataloader.micro_batches:
            raise ArgumentError(
                f"get_train_dataloader returned a {type(dataloader).__name__} that the Trainer "
                "cannot resume. Return a nw.DataLoader, without micro_batches."
            )
        if hasattr(self, "_events"):
            self._events.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader without skipping batches: its position was restored."""
        return dataloader if self._events.has_batches_left() else ()

    def _refuse_unsupported(self) -> None:
        is_split = self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or is_split:
            raise ArgumentError(
                "netwright's Trainer saves a model that every rank holds whole. For a sharded "
                "one, use FSDP2 with nw.Checkpointer."
            )
        if is_url(str(self.args.output_dir)):
            raise ArgumentError(
                f"output_dir is {self.args.output_dir}, and Transformers writes only to a disk. "
                "Give a local folder, or a mount of that store."
            )

    def _after_save(self, folder: str) -> None:
        if self.args.should_save:
            Path(folder, "training_args.bin").unlink(missing_ok=True)
            Path(folder, "training_args.json").write_text(self.args.to_json_string(), "utf-8")
