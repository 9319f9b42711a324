"""Say in the log what a trainer saved."""

import logging
import time

from netwright._io.storage import listing, split
from netwright._wording import size_text

log = logging.getLogger("netwright")


def log_saved(path: str, began: float) -> None:
    """Log a file's or a folder's size, and the time since `time.monotonic()` gave `began`."""
    if log.isEnabledFor(logging.INFO):
        folder, name = split(path)
        found = listing(folder)[name]
        size = sum(item.size for item in listing(path).values()) if found.is_folder else found.size
        log.info("Saved %s (%s, %.2f s)", path, size_text(size), time.monotonic() - began)
