"""Say in the log what a trainer saved, in the words that the Checkpointer uses."""

import logging
import time

from netwright._io.storage import listing, split

log = logging.getLogger("netwright")


def log_saved(path: str, began: float) -> None:
    """Log a file's or a folder's size, and the time since `time.monotonic()` gave `began`."""
    if log.isEnabledFor(logging.INFO):
        folder, name = split(path)
        found = listing(folder)[name]
        size = sum(item.size for item in listing(path).values()) if found.is_folder else found.size
        log.info("saved %s (%d bytes, %.2f seconds)", path, size, time.monotonic() - began)
