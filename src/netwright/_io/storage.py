"""The same few operations on local paths and on fsspec URLs.

Every path is literal: no character in one is a pattern. That rules out fsspec's `rm`, `copy` and
`glob`, and its default `mv`. No request goes above the folder that it is about, which a policy
limited to one prefix would deny. Whatever fails is a `FileError`.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from netwright._extras import needs_extra
from netwright._io.files import StrPath, local, replacing, sync_folder, temporary_name
from netwright._io.kinds import INDEX, TRAINER_INDEX
from netwright._io.urls import redacted, without_secrets_of
from netwright.errors import (
    ArchiveError,
    ArgumentError,
    FileError,
    MissingFileError,
    NetwrightError,
)

# These show an object only once its upload is complete; elsewhere it is renamed into place.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_SYNONYMS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}
_READ_ONLY = ("zip://", "tar://")
_URL = re.compile(r"([a-z][a-z0-9_]+::)*[a-z][a-z0-9+]+://")
_COLLAPSED_URL = re.compile(r"((?:[a-z][a-z0-9_]+::)*[a-z][a-z0-9+]+):[/\\](.+)")
_STORE_AS_FOLDER = re.compile(rf"[/\\]({'|'.join(_OBJECT_STORES)}|https?):[/\\]")
# A cache would go on serving a file after it was replaced, so we go to the store behind it.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
# Mountpoint renames nothing, and gcsfuse no folder of more than a few files.
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMFILE}


class ChangedError(FileError):
    """A file was replaced or cut short while it was read."""


class DamageError(ArchiveError):
    """A file's bytes are not those that were written. `path` is that file, if it is known."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class Listed(NamedTuple):
    """A name in a folder. `modified` is in seconds since 1970, if the store tells."""

    is_folder: bool
    size: int
    modified: float | None


def locate(path: StrPath) -> str:
    """Return a path or URL as text, with `file://` and fsspec's caches taken off.

    A URL that went through pathlib, which turns `://` into `:/`, is mended or refused.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"Expected a path or a URL, but got a {type(path).__name__}.")
    place = os.fspath(path)
    if not is_url(place) and (match := _COLLAPSED_URL.fullmatch(place)):
        scheme = match[1]
        rest = match[2].replace(os.sep, "/")
        if os.path.isdir(f"{scheme}:") or ":/" in rest:
            raise ArgumentError(
                f"{place} may be a local path, or a URL that went through pathlib. Pass a URL "
                "as a string, and rename a local folder whose name ends in a colon."
            )
        place = f"{scheme}:///{rest}" if scheme in ("file", "hdfs") else f"{scheme}://{rest}"
    place = _CACHES.sub("", place).removeprefix("file://")
    if not is_url(place) and _STORE_AS_FOLDER.search(place):
        raise ArgumentError(f"{place} has a URL inside a local path. Pass the URL as a string.")
    return place


def local_path(path: StrPath) -> Path:
    """Return an output that can only be local. Pathlib alone would make a folder of a URL."""
    if is_url(place := locate(path)):
        raise ArgumentError(f"{place} is a URL. Write to a local path, and then upload that.")
    return Path(place)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def spelled_alike(url: str) -> str:
    """Return a URL in the one spelling by which it is compared with others."""
    scheme, _, rest = url.rstrip("/").partition("://")
    return f"{_SYNONYMS.get(scheme, scheme)}://{rest}"


def join(folder: str, name: str) -> str:
    """Return the path of a name in a folder. A query and the links of a chained URL follow it."""
    if not is_url(folder):
        return os.path.join(folder, name)
    first, rest = _first_link(folder)
    return f"{first.removesuffix('/')}/{name}{rest}"


def split(path: str) -> tuple[str, str]:
    """Undo `join`."""
    if not is_url(path):
        return os.path.split(path.rstrip("/") or path)
    first, rest = _first_link(path)
    folder, _, name = first.rstrip("/").rpartition("/")
    return folder + "/" * folder.endswith(":/") + rest, name


def _first_link(url: str) -> tuple[str, str]:
    scheme = url.partition("://")[0]
    has_queries = scheme not in (*_OBJECT_STORES, "memory", "local")
    found = re.compile(r"::|\?[\w.%-]+=" if has_queries else "::").search(url, len(scheme))
    end = found.start() if found else len(url)
    return url[:end], url[end:]


def _is_object_store(url: str) -> bool:
    return url.partition("://")[0] in _OBJECT_STORES


@contextmanager
def remote(url: str, action: str) -> Iterator[tuple[Any, str]]:
    """Yield a URL's file system and its path there. Whatever fails becomes a `FileError`."""
    if action != "read" and url.startswith(_READ_ONLY):
        raise FileError(f"{url} is inside a file that can only be read. Write to another place.")
    with needs_extra(url):
        import fsspec

        if url.startswith("s3"):
            import s3fs  # noqa: F401
    try:
        options = {"use_listings_cache": False} if _is_object_store(url) else {}
        filesystem, path = fsspec.core.url_to_fs(url, **options)
        filesystem.invalidate_cache()
        yield filesystem, path
    except NetwrightError:
        raise
    except Exception as error:  # each store's client has exceptions of its own
        cause = without_secrets_of(url, f"{type(error).__name__}: {error}")
        refusal = FileError(
            f"{url} cannot be {action}: {cause}. Check the URL, the credentials and the connection."
        )
        if isinstance(error, FileNotFoundError) and action != "written":
            refusal = MissingFileError(f"{url} does not exist ({cause}). Check the URL.")
        if redacted(url) == url:
            raise refusal from error
        try:
            raise refusal from None
        finally:  # the client's own error may show the credentials
            refusal.__context__ = None


def is_folder(path: str) -> bool:
    item = look_up(path)
    return item is not None and item.is_folder


def listing(folder: str, wanted: Callable[[str], object] = bool) -> dict[str, Listed]:
    """Return the `wanted` names in a folder. One that vanishes meanwhile is left out."""
    if not is_url(folder):
        items = ((name, look_up(join(folder, name))) for name in filter(wanted, names(folder)))
        return {name: item for name, item in items if item}
    found = {}
    with remote(folder, "read") as (filesystem, key), suppress(FileNotFoundError):
        for info in filesystem.ls(key, detail=True):  # an empty prefix does not exist
            path = info["name"].strip("/")
            name = path.rpartition("/")[2]
            if path != key.strip("/") and wanted(name):
                found[name] = _listed(info)
    return found


def names(folder: str) -> list[str]:
    """Return the names in a folder, which on a disk is much quicker than its `listing`."""
    if is_url(folder):
        return [*listing(folder)]
    with local(folder, "read"):
        return os.listdir(folder or ".")


def linked(folder: str) -> set[str]:
    """Return the names in a folder that its symbolic links lead to, or into."""
    if is_url(folder):
        return set()
    home = os.path.realpath(folder)
    with local(folder, "read"), os.scandir(folder) as entries:
        targets = [Path(os.path.realpath(link)) for link in filter(os.DirEntry.is_symlink, entries)]
    return {path.name for t in targets for path in (t, *t.parents) if str(path.parent) == home}


def look_up(path: str) -> Listed | None:
    """Return what `listing` would say of one path, or None if there is nothing."""
    if is_url(path):
        with remote(path, "read") as (filesystem, key):
            # Without the right to list a whole bucket, S3 answers "denied" for "missing".
            with suppress(FileNotFoundError, PermissionError):
                return _listed(filesystem.info(key))
            return Listed(True, 0, None) if filesystem.isdir(key) else None
    with local(path, "read"), suppress(FileNotFoundError, NotADirectoryError):
        status = os.stat(path, follow_symlinks=os.path.exists(path))  # a link may lead nowhere
        return Listed(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime)
    return None


def _listed(info: Mapping[str, Any]) -> Listed:
    return Listed(info["type"] == "directory", info.get("size") or 0, modified(info))


def modified(info: Mapping[str, Any]) -> float | None:
    """Return the time in what fsspec says of a file, which each store names in its own way."""
    keys = "LastModified", "last_modified", "mtime", "created"
    time = next(filter(None, map(info.get, keys)), None)
    if isinstance(time, datetime):
        return time.timestamp()
    return time if isinstance(time, int | float) else None


def touch(path: str) -> None:
    """Make an empty file, and its folder."""
    if not is_url(path):
        with local(path, "written"):
            os.makedirs(split(path)[0], exist_ok=True)
            open(path, "xb").close()
        return
    with remote(path, "written") as (filesystem, key):
        if not _is_object_store(path):
            filesystem.makedirs(key.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(key, b"")


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it exists. No half of a checkpoint passes for whole."""
    if is_url(path):
        with remote(path, "removed") as (filesystem, key), suppress(FileNotFoundError):
            is_tree = filesystem.isdir(key)
            files = filesystem.find(key) if is_tree else [key]
            for file in sorted(files, key=_is_index, reverse=True):
                filesystem.rm_file(file)
            if is_tree:
                remove_if_empty(path)
        return
    with local(path, "removed"), suppress(FileNotFoundError):
        if not os.path.isdir(path) or os.path.islink(path):
            os.unlink(path)
            return
        doomed = join(split(path)[0], temporary_name("removed"))
        if _renamed(path, doomed):
            shutil.rmtree(doomed)
            return
        for name in sorted(os.listdir(path), key=_is_index, reverse=True):
            remove(join(path, name))
        remove_if_empty(path)


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        if not is_url(folder):
            os.rmdir(folder)
            return
        with remote(folder, "removed") as (filesystem, key):
            if filesystem.isdir(key) and not filesystem.ls(key):  # on Azure, a blob stands for it
                (filesystem.rm_file if _is_object_store(folder) else filesystem.rmdir)(key)


def rename(old: str, new: str) -> None:
    """Give a file or a folder another name beside its own. On a disk this is durable."""
    with local(old, "renamed"):
        if not is_url(old) and _renamed(old, new):
            sync_folder(split(new)[0] or ".")
        elif is_folder(old):
            for name in sorted(listing(old), key=_is_index):
                rename(join(old, name), join(new, name))
            remove_if_empty(old)
        elif is_url(old):
            with remote(old, "renamed") as (filesystem, key), remote(new, "written") as (_, target):
                _move(filesystem, key, target)
        else:
            _copy(old, new)
            os.unlink(old)


def _is_index(path: str) -> bool:
    return path.rpartition("/")[2] in (INDEX, TRAINER_INDEX)


def _renamed(old: str, new: str) -> bool:
    """Rename a local path, or return False if its mount cannot."""
    os.makedirs(split(new)[0] or ".", exist_ok=True)
    try:
        os.replace(old, new)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def _move(filesystem: Any, old: str, new: str) -> None:
    import fsspec

    if filesystem.async_impl or type(filesystem).mv is fsspec.AbstractFileSystem.mv:
        filesystem.cp_file(old, new)
        filesystem.rm_file(old)
    else:  # the store has a rename of its own
        filesystem.makedirs(new.rpartition("/")[0], exist_ok=True)
        filesystem.mv(old, new)


def store(path: str, write: Callable[[Path], None], like: Iterable[str] = ()) -> None:
    """Let `write` fill a local file, which then takes the place of `path` whole.

    A new local file is as private as those in `like`.
    """
    if not is_url(path):
        try:
            with replacing(path, like) as temporary:
                return write(temporary)
        except OSError as error:
            if error.__cause__ is None or not _only_uploads(split(path)[0]):
                raise
    elif is_folder(path):  # in an object store, a file of the same name would hide it
        raise FileError(f"{path} cannot be written: it is a folder. Give the path of a file.")
    with tempfile.TemporaryDirectory() as folder, local(path, "written"):
        upload = Path(folder, "upload")
        write(upload)
        if is_url(path):
            _upload(upload, path)
        else:
            _copy(upload, path)


def _copy(old: StrPath, new: str) -> None:
    """Write a file from start to end. Mountpoint reports a failed upload to `fsync` alone."""
    with open(old, "rb") as source, open(new, "wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())


def _only_uploads(folder: str) -> bool:
    """Recognise a mount such as Mountpoint, whose files are written once, in order."""
    probe, other = (join(folder, temporary_name("probe")) for _ in range(2))
    try:
        with open(probe, "xb") as file:
            file.seek(1)
            file.write(b"0")
        return not _renamed(probe, other)
    except OSError as error:
        return error.errno == errno.EINVAL
    finally:
        for path in probe, other:
            with suppress(OSError):
                os.unlink(path)


def _upload(file: Path, url: str) -> None:
    with remote(url, "written") as (filesystem, key):
        if _is_object_store(url):
            filesystem.put_file(str(file), key)
            return
        parent, slash, name = key.rpartition("/")
        staged = parent + slash + temporary_name(name)
        filesystem.makedirs(parent, exist_ok=True)
        try:
            filesystem.put_file(str(file), staged)
            _move(filesystem, staged, key)
        except BaseException:
            with suppress(Exception):
                filesystem.rm_file(staged)
            raise
