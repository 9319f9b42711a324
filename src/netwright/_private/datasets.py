"""The private names of Hugging Face's `datasets`."""

from typing import Any

NAMES = ["datasets:IterableDataset._distributed"]


def is_split_by_node(stream: Any) -> bool:
    return stream._distributed is not None
