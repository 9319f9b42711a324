"""Every refusal netwright makes. Catch `NetwrightError` for all of them.

A message names the place, the cause and the remedy, and is fit to show to a user as it is.
"""

from netwright._io.urls import redacted

__all__ = [
    "ArchiveError",
    "ArgumentError",
    "CheckpointError",
    "ConversionError",
    "ExportError",
    "FileError",
    "GraphError",
    "MissingExtraError",
    "MissingFileError",
    "NetwrightError",
    "StateError",
]


class NetwrightError(Exception):
    """The base of every refusal."""

    def __init__(self, *args: object, **details: str) -> None:
        safe = (redacted(arg) if isinstance(arg, str) else arg for arg in args)
        super().__init__(*safe, **details)


class ArgumentError(NetwrightError, ValueError):
    """An argument is out of range, or contradicts another."""


class FileError(NetwrightError, OSError):
    """A path cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A path does not exist."""


class MissingExtraError(NetwrightError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class ArchiveError(NetwrightError):
    """An object cannot be saved, or an archive cannot be loaded."""


class StateError(NetwrightError):
    """A saved state does not fit the sampler or loader that is asked to continue it."""


class CheckpointError(NetwrightError):
    """A run's directory cannot be resumed from or saved to."""


class GraphError(NetwrightError):
    """A net cannot be read or run, or an edit would break it."""


class ConversionError(NetwrightError):
    """A Caffe2 net cannot be read, written or translated to ONNX."""


class ExportError(NetwrightError):
    """A model cannot be exported as asked."""
