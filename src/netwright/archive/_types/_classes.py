"""Store users' classes field by field, and stand in for types that are not registered."""

import dataclasses
import enum
import types
from collections.abc import Callable, Container, Iterable
from typing import Any, TypeVar, overload

from netwright._records import BY_FIELDS
from netwright.archive._table import RESERVED_PREFIXES
from netwright.archive._types._builtins import add_imported_types
from netwright.archive._types._registry import (
    BY_CLASS,
    BY_NAME,
    USERS_CLASSES,
    Branch,
    Codec,
    Leaf,
    add,
    flatten,
    pairs,
    qualified,
)
from netwright.errors import ArgumentError

C = TypeVar("C", bound=type)
T = TypeVar("T")
Fields = dict[str, Any]
Upgrade = Callable[[Fields, int], Fields]


@overload
def register_class(cls: C, *, name: str, version: int = 1, upgrade: Upgrade | None = None) -> C: ...
@overload
def register_class(
    cls: None = None, *, name: str, version: int = 1, upgrade: Upgrade | None = None
) -> Callable[[C], C]: ...
def register_class(
    cls: type | None = None, *, name: str, version: int = 1, upgrade: Upgrade | None = None
) -> object:
    """Let archives hold a dataclass, NamedTuple, Enum or plain class. Also a decorator.

    Loading sets the fields directly: it calls neither `__init__` nor `__setstate__`.

    Args:
        cls: The class. Its subclasses are not covered.
        name: What files call the type. Keep it when the class moves or is renamed.
        version: Raise it when the fields change.
        upgrade: `upgrade(fields, version)` turns a dict of the fields stored at that older
            version into today's. An Enum's one field is its member's `name`.

    >>> from dataclasses import dataclass
    >>> @nw.register_class(name="app.Settings")
    ... @dataclass
    ... class Settings:
    ...     layers: int
    >>> nw.save(Settings(6), "settings.safetensors")
    >>> nw.load("settings.safetensors")
    Settings(layers=6)
    """
    if cls is None:
        return lambda cls: register_class(cls, name=name, version=version, upgrade=upgrade)
    if not isinstance(cls, type):
        raise ArgumentError(
            f"{cls!r} is not a class. Register its type, and pass name= by keyword."
        )
    if issubclass(cls, enum.Enum):
        codec = _enum_codec(cls, upgrade)
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        codec = _named_tuple_codec(cls, upgrade)
    else:
        codec = _plain_codec(cls, upgrade)
    _add_users(cls, dataclasses.replace(codec, name=name, version=version))
    return cls


def register_leaf(
    cls: type[T],
    *,
    name: str,
    to_bytes: Callable[[T], bytes],
    from_bytes: Callable[[bytes], T],
    version: int = 1,
    upgrade: Callable[[bytes, int], bytes] | None = None,
) -> None:
    """Let archives hold instances of `cls`, as bytes.

    Args:
        cls: The class. Its subclasses are not covered.
        name: What files call the type. Keep it when the class moves or is renamed.
        to_bytes: Turns an instance into bytes.
        from_bytes: Turns them back. For a singleton it returns the one instance.
        version: Raise it when the meaning of the bytes changes.
        upgrade: `upgrade(data, version)` turns bytes stored at that older version into today's.

    >>> from ipaddress import IPv4Address
    >>> nw.register_leaf(
    ...     IPv4Address, name="app.Address", to_bytes=lambda a: a.packed, from_bytes=IPv4Address
    ... )
    >>> nw.save([IPv4Address("192.0.2.1")], "peers.safetensors")
    >>> nw.load("peers.safetensors")
    [IPv4Address('192.0.2.1')]
    """
    leaf = Leaf(
        name=name, version=version, upgrade=upgrade, to_bytes=to_bytes, from_bytes=from_bytes
    )
    _add_users(cls, leaf)


def _add_users(cls: type, codec: Codec) -> None:
    """Register a user's type. Running its definition again, as notebooks do, replaces it."""
    add_imported_types()
    name = codec.name
    if not isinstance(cls, type):
        raise ArgumentError(f"{cls!r} is not a class. Register its type instead.")
    if not isinstance(name, str) or not name.isprintable() or not name or "@" in name:
        raise ArgumentError(
            f"name is {name!r}. Give printable text without '@', like 'app.Config'."
        )
    if type(codec.version) is not int or codec.version < 1:
        raise ArgumentError(f"the version of {name!r} is {codec.version!r}. Count from 1.")
    owner = USERS_CLASSES.get(name)
    if owner is None and (name in BY_NAME or name.startswith(RESERVED_PREFIXES)):
        raise ArgumentError(f"the name {name!r} belongs to a built-in type. Choose another.")
    if owner is not None and qualified(owner) != qualified(cls):
        raise ArgumentError(
            f"the name {name!r} is taken by {qualified(owner)}. Choose another for {cls.__name__}."
        )
    if cls in BY_CLASS and owner is not cls:
        taken = getattr(BY_CLASS[cls], "name", cls.__name__)
        raise ArgumentError(f"{qualified(cls)} is already stored as {taken!r}. Register it once.")
    USERS_CLASSES[name] = cls
    add(codec, cls)


def _enum_codec(cls: type[enum.Enum], upgrade: Upgrade | None) -> Codec:
    is_flag = issubclass(cls, enum.Flag)

    def to_bytes(member: Any) -> bytes:
        if not is_flag or member.name in cls.__members__:
            return str(member.name).encode()
        unnamed = member.value & ~sum(flag.value for flag in member)
        return "|".join([*(flag.name for flag in member), str(unnamed)]).encode()

    def from_bytes(data: bytes) -> object:
        *names, last = data.decode().split("|") if is_flag else [data.decode()]
        if last in cls.__members__:
            return cls[last]
        if not (is_flag and last.lstrip("-").isdigit()):
            raise ValueError(f"{cls.__name__} has no member {last!r}. {_UPGRADE}")
        return cls(int(last) | sum(cls[name].value for name in names))

    def upgraded(data: bytes, version: int) -> bytes:
        assert upgrade is not None
        return str(upgrade({"name": data.decode()}, version)["name"]).encode()

    return Leaf(name="", to_bytes=to_bytes, from_bytes=from_bytes, upgrade=upgrade and upgraded)


def _named_tuple_codec(cls: Any, upgrade: Upgrade | None) -> Codec:
    def build(items: list[str]) -> object:
        fields = dict(pairs(items))
        _check_fields(cls, fields, required=cls._fields, allowed=cls._fields)
        return tuple.__new__(cls, [fields[name] for name in cls._fields])

    return Branch(
        name="",
        split=lambda value: flatten(value._asdict()),
        build=build,
        upgrade=_lifted(upgrade),
        hashes_items=True,
    )


def _plain_codec(cls: type, upgrade: Upgrade | None) -> Codec:
    try:
        has_dict = hasattr(object.__new__(cls), "__dict__")
    except TypeError:
        raise ArgumentError(
            f"{qualified(cls)} is abstract, or keeps its data outside its attributes. "
            "Register the concrete class, or use register_leaf."
        ) from None
    slots = {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }
    declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    required = [field.name for field in declared if field.init]

    def split(value: object) -> Iterable[object]:
        filled = {name: slot.__get__(value) for name, slot in slots.items() if hasattr(value, name)}
        return flatten(filled | (vars(value) if has_dict else {}))

    def fill(value: object, items: list[str]) -> None:
        fields = dict(pairs(items))
        _check_fields(cls, fields, required=required, allowed=fields if has_dict else slots)
        for name, field in fields.items():
            if name in slots:
                slots[name].__set__(value, field)
            else:
                vars(value)[name] = field

    BY_FIELDS.add(cls)
    return Branch(
        name="",
        split=split,
        shell=lambda: object.__new__(cls),
        fill=fill,
        upgrade=_lifted(upgrade),
        hashes_items=bool(declared) and vars(cls).get("__hash__") is not None,
    )


def _lifted(upgrade: Upgrade | None) -> Callable[[list[str], int], list[object]] | None:
    if upgrade is None:
        return None
    return lambda items, version: list(flatten(upgrade(dict(pairs(items)), version)))


_UPGRADE = "Register the class with a higher version and an upgrade function."


def _check_fields(
    cls: type, fields: Fields, required: Iterable[str], allowed: Container[str]
) -> None:
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"the file lacks {cls.__name__}'s fields {missing}. {_UPGRADE}")
    if surplus := [name for name in fields if name not in allowed]:
        raise ValueError(f"{cls.__name__} no longer has the fields {surplus}. {_UPGRADE}")


@dataclasses.dataclass(eq=False)
class Placeholder:
    """An object of a type that is not registered. Saving it writes what was read."""

    name: str
    version: int
    content: bytes | list[Any]

    @property
    def fields(self) -> Fields:
        """The fields of a class that was stored field by field."""
        return dict(pairs(self.content)) if isinstance(self.content, list) else {}


def placeholder_codec(name: str, version: int, *, is_leaf: bool) -> Codec:
    """Return a codec that keeps a type's content as it is."""
    if is_leaf:
        return Leaf(
            name=name,
            version=version,
            to_bytes=lambda kept: kept.content,
            from_bytes=lambda data: Placeholder(name, version, data),
        )
    return Branch(
        name=name,
        version=version,
        split=lambda kept: kept.content,
        shell=lambda: Placeholder(name, version, []),
        fill=lambda kept, items: setattr(kept, "content", items),
    )


BY_CLASS[Placeholder] = lambda kept: placeholder_codec(
    kept.name, kept.version, is_leaf=isinstance(kept.content, bytes)
)
