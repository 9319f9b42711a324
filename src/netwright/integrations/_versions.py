"""Guard our use of other libraries' private methods, which any of their releases may change."""

import operator
import re
import warnings
from collections.abc import Iterable

from netwright.errors import CheckpointError

# The oldest and the newest release that the tests have passed with.
TESTED = {"lightning": ("2.5", "2.6"), "transformers": ("5.20", "5.27")}


def require(package: str, version: str, owner: object, names: Iterable[str]) -> None:
    """Refuse a version whose `owner` lacks one of the names, and warn of an untested one."""
    oldest, newest = TESTED[package]
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise CheckpointError(
                f"{package} {version} has no Trainer.{name}, which netwright needs to resume a run "
                f'exactly. Run pip install "{package}=={newest}.*".'
            ) from None
    if not _minor(oldest) <= _minor(version) <= _minor(newest):
        warnings.warn(
            f"netwright uses private methods of {package}, and is tested with {oldest} to "
            f"{newest}, not {version}. Run `netwright check` on your script to see that it "
            "resumes exactly.",
            stacklevel=3,
        )


def _minor(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
