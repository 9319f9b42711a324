"""Turn a failed import of an optional dependency into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from netwright.errors import MissingExtraError

_EXTRA_OF_MODULE = {
    "PIL": "transformers",
    "accelerate": "transformers",
    "fsspec": "remote",
    "lightning": "lightning",
    "matplotlib": "plot",
    "numba": "torch",
    "onnxscript": "torch",
    "pyarrow": "arrow",
    "s3fs": "s3",
    "torch": "torch",
    "transformers": "transformers",
}


@contextmanager
def needs_extra(feature: str) -> Iterator[None]:
    """Wrap the imports that `feature` needs; a missing one raises `MissingExtraError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRA_OF_MODULE:
            raise
        extra = _EXTRA_OF_MODULE[module]
        raise MissingExtraError(
            f"{feature} needs {module}, which is not installed. Install netwright[{extra}]: "
            f'run pip install ".[{extra}]" in a clone of netwright.',
            name=module,
        ) from error
