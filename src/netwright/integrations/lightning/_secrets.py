"""Keep the password in a saver's URL out of Lightning's messages and checkpoints."""

import logging
from typing import Any

from netwright._io.urls import redact_record, redacted
from netwright._private.lightning import reword_warnings


def hide_in_messages() -> None:
    reword_warnings(redacted)
    for name in [*logging.root.manager.loggerDict]:
        if name.startswith("lightning."):
            logging.getLogger(name).addFilter(redact_record)


def respell_folders(trainer: Any, checkpoint: dict[str, Any], *, hide: bool) -> None:
    """Take the password out of the paths that savers store, or put it back."""

    def respelled(value: object) -> object:
        if isinstance(value, dict):
            return {respelled(key): respelled(item) for key, item in value.items()}
        return value.replace(old, new) if isinstance(value, str) else value

    states = checkpoint.get("callbacks", {})
    for saver in trainer.checkpoint_callbacks:
        folder = str(getattr(saver, "dirpath", ""))
        old, new = (folder, redacted(folder)) if hide else (redacted(folder), folder)
        if saver.state_key in states and old != new:
            states[saver.state_key] = respelled(states[saver.state_key])
