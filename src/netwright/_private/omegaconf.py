"""The private names of OmegaConf."""

from typing import Any

NAMES = ["omegaconf:Container._get_parent"]


def is_part(config: Any) -> bool:
    """Say whether a config lies within another, to which its interpolations may refer."""
    return config._get_parent() is not None
