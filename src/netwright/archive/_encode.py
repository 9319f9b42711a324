"""Turn an object graph into a node table and the blocks of bytes that it refers to."""

import re
from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any

import msgspec

from netwright._collector import collector_paused
from netwright.archive._file._layout import Block, Layout
from netwright.archive._file._memory import Planner, View
from netwright.archive._limits import LimitError, check_limits
from netwright.archive._table import Body, Node, Table, path_to, step
from netwright.archive._types._builtins import for_class
from netwright.archive._types._python import MOST_COLLISIONS
from netwright.archive._types._registry import BY_CLASS, Branch, Leaf, Unsavable
from netwright.errors import ArchiveError

_LONGEST_TEXT = 4096  # in the table; anything longer is an entry
_LONGEST_HEX = 64
_LONGEST_PREFIX = 256  # of an entry's name, or deep nesting would make the header quadratic
_surrogate = re.compile("[\ud800-\udfff]").search


class Snapshot:
    """An object, ready to be written. It still refers to the memory of its arrays and tensors.

    Attributes:
        table: The node table, as JSON.
        blocks: The entries that it refers to.
        owners: Each array and tensor, with the number of the block that has its bytes.
        notes: Further metadata for the header.
    """

    def __init__(self, obj: object) -> None:
        with collector_paused():
            encoder = _Encoder()
            self.table, self.blocks = encoder.encode(obj)
            self.owners = [(view.owner, view.body["data"]) for view in encoder.views]
            del encoder  # or the next collection would walk all of its nodes
        self.notes: dict[str, str] = {}

    def digest(self) -> int:
        """Return a hash that equal snapshots share."""
        return Layout.standalone(self.table, self.blocks, {}).digest()

    def write(self, path: str, like: Iterable[str] = ()) -> None:
        """Write a file that stands alone."""
        Layout.standalone(self.table, self.blocks, self.notes).store(path, like)


class _Encoder:
    """Numbers the objects breadth first, so that no depth of nesting recurses."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._objects: list[Any] = []  # this also keeps their ids from being used again
        self._parents: list[int] = []  # each node's first
        self._positions: list[int] = []  # and its place among that one's items
        self._references: dict[int, list[int]] = {}
        self.views: list[View] = []
        self._raw: list[tuple[int, Body, bytes]] = []
        self._paths: dict[int, str] = {0: ""}
        self._names = {"__metadata__": 1}

    def encode(self, obj: object) -> tuple[str, list[Block]]:
        root: list[Any] = [obj]
        try:
            self._walk(root)
        except Exception as error:
            cause = error if isinstance(error, Unsavable) else f"{type(error).__name__}: {error}"
            raise self._refusal(len(self._nodes), cause) from error
        blocks: list[Block] = []
        planner = Planner(blocks, self._name)
        planner.store(self.views)
        for index, body, data in self._raw:
            body["data"] = len(blocks)
            blocks.append(Block.of_bytes(self._name(index, ""), data))
        try:
            check_limits(self._nodes, blocks)  # what saves, loads
        except LimitError as error:
            raise self._refusal(error.node, error) from None
        table = Table(root=root[0], nodes=self._nodes, orders=planner.orders)
        return msgspec.json.encode(table).decode(), blocks

    def _walk(self, items: list[Any]) -> None:
        """Leave the scalars that JSON keeps exactly in place, and make a node of all else.

        This runs once for each value, so it calls as little as it can.
        """
        nodes = self._nodes
        objects = self._objects
        parents = self._parents
        positions = self._positions
        references = self._references
        parent = -1
        while True:
            position = -1
            for value in items:
                position += 1
                cls = type(value)
                if cls is str:
                    if len(value) <= _LONGEST_TEXT and (value.isascii() or not _surrogate(value)):
                        continue
                elif cls is int:
                    if value.bit_length() <= 64:
                        continue
                elif cls is float:
                    if value - value == 0.0:
                        continue
                elif value is None or cls is bool:
                    continue
                new = [len(objects)]
                items[position] = reference = references.setdefault(id(value), new)
                if reference is new:
                    objects.append(value)
                    parents.append(parent)
                    positions.append(position)
            parent += 1
            if parent == len(objects):
                return
            obj = objects[parent]
            cls = type(obj)
            if cls is dict and len(obj) <= MOST_COLLISIONS:
                items = reduce(iadd, obj.items(), [])
                nodes.append(("dict", items))
            elif cls is list or cls is tuple:
                items = [*obj]
                nodes.append(("list" if cls is list else "tuple", items))
            else:
                items = self._add_node(obj)

    def _add_node(self, obj: object) -> list[Any]:
        """Return the objects that it refers to, in a list that is part of its node."""
        how: object = BY_CLASS.get(type(obj)) or for_class(type(obj))
        if callable(how):
            how = how(obj)
        items: list[Any] = []
        if type(how) is Branch:
            items += how.split(obj)
            self._nodes.append((how.tag, items))
        elif type(how) is Leaf:
            self._nodes.append((how.tag, self._leaf_body(how.to_bytes(obj), len(self._nodes))))
        else:
            assert isinstance(how, View)
            how.index = len(self._nodes)
            self.views.append(how)
            self._nodes.append((how.tag, how.body))
            if how.attributes:
                items.append(how.attributes)
                new = [len(self._objects)]
                how.body["attributes"] = self._references.get(id(how.attributes), new)
        return items

    def _leaf_body(self, data: object, index: int) -> str | Body:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise Unsavable(f"its to_bytes returned {type(data).__name__}. Return bytes.")
        data = bytes(data)
        if len(data) <= _LONGEST_TEXT:
            text = data.decode(errors="surrogateescape")
            if "".join(text.split()).isprintable():
                return text
            if len(data) <= _LONGEST_HEX:
                return {"hex": data.hex()}
        body = Body()
        self._raw.append((index, body, data))
        return body

    def _refusal(self, index: int, cause: object) -> ArchiveError:
        return ArchiveError(f"{path_to(self._nodes, [0], index)} cannot be saved: {cause}")

    def _name(self, index: int, suffix: str) -> str:
        """Name an entry by its dotted path, which for a plain state dict is its key."""
        unnamed = []
        above = index
        while above not in self._paths:
            unnamed.append(above)
            above = self._parents[above]
        for node in reversed(unnamed):
            parent = self._parents[node]
            prefix = f"{self._paths[parent][-_LONGEST_PREFIX:]}." if parent else ""
            self._paths[node] = prefix + step(self._nodes[parent], self._positions[node])[1]
        wanted = (self._paths[index] if index else "state") + suffix
        name = wanted
        while name in self._names:
            self._names[wanted] += 1
            name = f"{wanted}~{self._names[wanted]}"
        self._names[name] = 1
        return name
