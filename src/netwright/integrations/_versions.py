"""Guard our use of other libraries' private methods, which any of their releases may change."""

import operator
import warnings
from collections.abc import Iterable

from netwright.errors import CheckpointError

TESTED = {"lightning": "2.6", "transformers": "5.27"}


def require(package: str, version: str, owner: object, names: Iterable[str]) -> None:
    """Refuse a version whose `owner` lacks one of the names, and warn of an untested one."""
    tested = TESTED[package]
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise CheckpointError(
                f"{package} {version} has no Trainer.{name}, which netwright needs to resume a run "
                f'exactly. Run pip install "{package}=={tested}.*".'
            ) from None
    if version.split(".")[:2] != tested.split("."):
        warnings.warn(
            f"netwright uses private methods of {package}, and is tested with {package} {tested}, "
            f"not {version}. Run `netwright check` on your script to see that it resumes exactly.",
            stacklevel=3,
        )
