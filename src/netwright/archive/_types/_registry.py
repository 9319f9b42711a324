"""The types that an archive can hold. A name in a file is looked up here, and never imported."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")


class Unsavable(Exception):
    """An object cannot be stored. The encoder adds its place to the message."""


@dataclass(frozen=True, kw_only=True)
class Codec:
    """How one type is stored."""

    name: str
    version: int = 1
    upgrade: Callable[[Any, int], Any] | None = None

    @cached_property
    def tag(self) -> str:
        """The type's name in a file."""
        return self.name if self.version == 1 else f"{self.name}@{self.version}"

    def current(self, stored: T, version: int) -> T:
        """Return what was stored at `version` in today's form."""
        if version == self.version or self.upgrade is None:
            return stored
        upgraded: T = self.upgrade(stored, version)
        return upgraded


@dataclass(frozen=True, kw_only=True)
class Leaf(Codec):
    """A type that is stored as bytes."""

    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], object]


@dataclass(frozen=True, kw_only=True)
class Branch(Codec):
    """A type that is stored as a list of other objects, its items.

    An immutable type is made by `build`. A mutable one starts as a `shell` that is filled later,
    which is what lets a cycle close.
    """

    split: Callable[[Any], Iterable[object]]
    build: Callable[[list[Any]], object] | None = None
    shell: Callable[[], object] | None = None
    fill: Callable[[Any, list[Any]], object] | None = None
    hashes_items: bool = False  # hashing an instance hashes each of them

    def make(self, items: list[object]) -> object:
        if self.build is not None:
            return self.build(items)
        assert self.shell is not None
        assert self.fill is not None
        made = self.shell()
        self.fill(made, items)
        return made


# For each class its codec, or a function that looks at an instance and returns what to store.
BY_CLASS: dict[type, Codec | Callable[[Any], object]] = {}
BY_NAME: dict[str, Codec] = {}
USERS_CLASSES: dict[str, type] = {}


def add(codec: Codec, *classes: type) -> Codec:
    """Register one of the built-in types."""
    BY_NAME[codec.name] = codec
    BY_CLASS.update(dict.fromkeys(classes, codec))
    return codec


def add_text(
    name: str, cls: type[T], to_text: Callable[[T], str], from_text: Callable[[str], object]
) -> Codec:
    """Register a built-in leaf whose bytes are text."""
    leaf = Leaf(
        name=name,
        to_bytes=lambda value: to_text(value).encode("utf-8", "surrogatepass"),
        from_bytes=lambda data: from_text(data.decode("utf-8", "surrogatepass")),
    )
    return add(leaf, cls)


def add_singletons(name: str, cls: type, instances: Mapping[str, object]) -> None:
    """Register a built-in leaf that stands for one of a few named instances."""
    names = {id(instance): text for text, instance in reversed([*instances.items()])}

    def to_text(value: object) -> str:
        if id(value) not in names:
            raise Unsavable(f"{value!r} is code, which no archive holds. Save its name instead.")
        return names[id(value)]

    add_text(name, cls, to_text, instances.__getitem__)


def add_record(
    name: str, cls: type[T], split: Callable[[T], Iterable[object]], build: Callable[..., object]
) -> None:
    """Register an immutable built-in type that is made from a fixed list of arguments."""
    add(Branch(name=name, split=split, build=lambda items: build(*items)), cls)


def flatten(mapping: Mapping[T, object]) -> Iterable[object]:
    """Return keys and values in turn."""
    return itertools.chain.from_iterable(mapping.items())


def pairs(items: list[T]) -> Iterable[tuple[T, T]]:
    """Undo `flatten`."""
    stream = iter(items)
    return zip(stream, stream, strict=True)


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
