"""Build the objects that a node table describes, without recursion and with cycles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import NoReturn, cast

from netwright.archive._file._arrays import Arrays, Options
from netwright.archive._limits import hashed_items
from netwright.archive._reader import Reader
from netwright.archive._table import (
    ARRAY_TAGS,
    RESERVED_PREFIXES,
    SHARDED,
    Body,
    Item,
    children_first,
    reachable,
    references,
)
from netwright.archive._types._builtins import add_torch_types
from netwright.archive._types._classes import placeholder_codec
from netwright.archive._types._dtypes import from_spec
from netwright.archive._types._pieces import build_sharded
from netwright.archive._types._registry import BY_NAME, USERS_CLASSES, Branch, Codec, Leaf
from netwright.errors import NetwrightError


def _text(name: str, convert: Callable[[str], object] = str) -> Codec:
    return Leaf(name=name, to_bytes=bytes, from_bytes=lambda data: convert(data.decode()))


def _parts(name: str, build: Callable[[list[object]], object] = lambda items: items[0]) -> Codec:
    return Branch(name=name, split=iter, build=build)


# What torch's types become under framework="numpy".
WITHOUT_TORCH = {
    codec.name: codec
    for codec in (
        *map(_text, ["torch.device", "torch.layout", "torch.memory_format", "torch.qscheme"]),
        _text("torch.version"),
        _text("torch.dtype", lambda name: name if name.startswith("q") else from_spec(name)),
        *map(_parts, ["torch.sparse", "torch.quantized", "torch.meta"]),
        _parts("torch.Size", tuple),
        _parts("torch.Generator", lambda items: {"device": items[0], "state": items[1]}),
    )
}


class Decoder:
    """Builds what some items of an archive lead to.

    Args:
        reader: The open archive.
        items: Its root, or items further in.
        options: How to load.
        overrides: Codecs to use before those of the registry.
        given: Objects that stand for some nodes, whose bytes are then not read.
    """

    def __init__(
        self,
        reader: Reader,
        items: Sequence[Item],
        options: Options,
        overrides: Mapping[str, Codec] | None = None,
        given: Mapping[int, object] | None = None,
    ) -> None:
        self._reader = reader
        self._nodes = reader.nodes
        self._roots = items
        self._options = options
        self._overrides = (WITHOUT_TORCH if options.as_numpy else {}) | dict(overrides or {})
        if merge := options.merge:
            self._overrides[SHARDED] = _parts(SHARDED, lambda items: merge(build_sharded(items)))
        everything = len(items) == 1 and items[0] is reader.root
        self._wanted = range(len(self._nodes)) if everything else reachable(self._nodes, items)
        self._objects: dict[int, object] = dict(given or {})
        if given:
            self._wanted = [index for index in self._wanted if index not in given]
        self._codecs: dict[str, tuple[Codec, int]] = {}
        self._attributes: list[tuple[int, int]] = []  # tensors, and their dicts
        for index in self._wanted:  # before any byte is read, so that a refusal comes at once
            tag = self._nodes[index][0]
            if tag not in self._codecs and tag not in ARRAY_TAGS:
                self._codecs[tag] = self._codec(index)
        self._arrays = Arrays(reader, (self._nodes[index] for index in self._wanted), options)

    def decode(self) -> list[object]:
        """Return an object for each item."""
        objects = self._objects
        nodes = self._nodes
        shared = []
        # A tree's children come after their parent, so going backwards builds most nodes.
        for index in reversed(self._wanted):
            tag, body = nodes[index]
            if isinstance(body, list):
                try:
                    items = [objects[item[0]] if type(item) is list else item for item in body]
                except KeyError:
                    shared.append(index)
                    continue
            try:
                if not isinstance(body, list):
                    objects[index] = self._leaf(index, tag, body)
                else:
                    objects[index] = items if tag == "list" else self._branch(tag, items)
            except Exception as error:
                self._refuse(index, error)
        self._build_shared(shared)
        for tensor, attributes in self._attributes:
            vars(objects[tensor]).update(cast(dict[str, object], objects[attributes]))
        return self._objects_of(self._roots)

    def _codec(self, index: int) -> tuple[Codec, int]:
        tag, body = self._nodes[index]
        name, _, number = tag.partition("@")
        version = int(number or 1)
        if name.startswith("torch.") and name not in self._overrides:
            add_torch_types()
        codec = self._overrides.get(name) or BY_NAME.get(name)
        is_branch = type(body) is list
        if name not in USERS_CLASSES and (codec or name.startswith(RESERVED_PREFIXES)):
            if codec is None or version != 1 or isinstance(codec, Branch) != is_branch:
                raise self._reader.refusal(
                    index, f"this netwright has no such type as {tag!r}. Upgrade netwright."
                )
            return codec, version
        if codec is None:
            cause = f"its type, {name!r}, is not registered. Import the code that registers it"
        elif version > codec.version or (version < codec.version and codec.upgrade is None):
            cause = f"it is version {version} of {name!r}, which is registered at version "
            if version > codec.version:
                cause += f"{codec.version}. Use the newer code that saved it"
            else:
                cause += f"{codec.version}. Register it with an upgrade function"
        elif isinstance(codec, Branch) != is_branch:
            how = "register_class" if is_branch else "register_leaf"
            cause = f"{name!r} was registered with {how} when it was saved. Do that again"
        else:
            return codec, version
        if not self._options.keep_unknown:
            raise self._reader.refusal(index, f"{cause}, or pass unknown='keep'.")
        return placeholder_codec(name, version, is_leaf=not is_branch), version

    def _refuse(self, index: int, error: Exception) -> NoReturn:
        """Say where building failed. An error of the user's own code is never taken for damage."""
        if isinstance(error, NetwrightError) and self._nodes[index][0] == SHARDED:
            raise error  # from reading another file of the checkpoint
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise self._reader.refusal(index, cause[:2000]) from error

    def _leaf(self, index: int, tag: str, body: str | Body) -> object:
        if isinstance(body, str):
            data = body.encode()
        elif tag in ARRAY_TAGS:
            if "attributes" in body and not self._options.as_numpy:
                self._attributes.append((index, body["attributes"][0]))
            return self._arrays.build(tag, body)
        else:
            data = bytes.fromhex(body["hex"]) if "hex" in body else self._arrays.bytes(body["data"])
        codec, version = self._codecs[tag]
        assert isinstance(codec, Leaf)
        return codec.from_bytes(codec.current(data, version))

    def _branch(self, tag: str, items: list[object]) -> object:
        codec, version = self._codecs[tag]
        assert isinstance(codec, Branch)
        return codec.make(items if version == codec.version else codec.current(items, version))

    def _build_shared(self, indices: list[int]) -> None:
        """Build the nodes that lead to a shared node or into a cycle, each after its items."""
        objects = self._objects
        nodes = self._nodes
        unvisited = dict.fromkeys(indices, True)
        order = [*children_first(nodes, indices[::-1], lambda index: unvisited.pop(index, False))]
        for index in order:
            codec = self._codecs[nodes[index][0]][0]
            if isinstance(codec, Branch) and codec.shell is not None:
                objects[index] = codec.shell()
        hashed = []
        waiting: dict[int, list[tuple[int, Iterator[int]]]] = {}
        for first in order:
            ready = [(first, iter(references(nodes[first])))]
            while ready:
                index, unchecked = ready.pop()
                if (missing := next(filterfalse(objects.__contains__, unchecked), -1)) >= 0:
                    waiting.setdefault(missing, []).append((index, unchecked))
                    continue
                is_hashed = index in objects and list in map(type, hashed_items(nodes[index]))
                if is_hashed:
                    hashed.append(index)
                self._complete(index, is_tentative=is_hashed)
                ready += waiting.pop(index, [])
        if waiting:
            raise self._reader.malformed("a cycle passes through immutable objects only")
        # A key in a cycle gets its fields, and so its hash, only after it was put in.
        for index in hashed:
            self._complete(index)

    def _complete(self, index: int, *, is_tentative: bool = False) -> None:
        """Fill a node's shell, or build one that has none."""
        tag, body = self._nodes[index]
        items = self._objects_of(cast(list[Item], body))
        codec, version = self._codecs[tag]
        try:
            if index in self._objects and isinstance(codec, Branch) and codec.fill is not None:
                codec.fill(self._objects[index], codec.current(items, version))
            else:
                self._objects[index] = self._branch(tag, items)
        except Exception as error:
            if not (is_tentative and isinstance(error, AttributeError)):
                self._refuse(index, error)

    def _objects_of(self, items: Sequence[Item]) -> list[object]:
        return [self._objects[item[0]] if type(item) is list else item for item in items]
