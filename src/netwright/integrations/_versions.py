"""Guard our use of other libraries' private methods, which any of their releases may change."""

import operator
import warnings
from collections.abc import Iterable

from netwright.errors import CheckpointError

TESTED = {"lightning": ["2.5", "2.6"], "transformers": ["5.25", "5.26", "5.27"]}


def require(package: str, version: str, owner: object, names: Iterable[str]) -> None:
    """Refuse a version whose `owner` lacks one of the names, and warn of an untested one."""
    tested = TESTED[package]
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise CheckpointError(
                f"{package} {version} has no Trainer.{name}, which netwright needs to resume a run "
                f'exactly. Run pip install "{package}=={tested[-1]}.*".'
            ) from None
    if ".".join(version.split(".")[:2]) not in tested:
        warnings.warn(
            f"netwright uses private methods of {package}, and is tested with {tested[0]} to "
            f"{tested[-1]}, not {version}. Run `netwright check` on your script to see that it "
            "resumes exactly.",
            stacklevel=3,
        )
