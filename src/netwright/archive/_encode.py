"""Turn an object graph into a node table and the blocks of bytes that it refers to."""

import json
import re
from collections.abc import Iterable
from typing import Any

from netwright._collector import collector_paused
from netwright.archive._file._layout import Block, Layout
from netwright.archive._file._memory import Planner, View
from netwright.archive._limits import LimitError, check_limits
from netwright.archive._table import Body, Item, Node, Table, spell, step
from netwright.archive._types._builtins import for_class
from netwright.archive._types._registry import BY_CLASS, Branch, Leaf, Unsavable
from netwright.errors import ArchiveError

_LONGEST_TEXT = 4096  # in the table; anything longer is an entry
_LONGEST_HEX = 64
_LONGEST_PREFIX = 256  # of an entry's name, or deep nesting would make the header quadratic
_SURROGATE = re.compile("[\ud800-\udfff]")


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
        self.notes: dict[str, str] = {}

    def digest(self) -> int:
        """Return a hash that equal snapshots share."""
        return Layout.standalone(self.table, self.blocks, {}).digest()

    def write(self, path: str, like: Iterable[str] = ()) -> int:
        """Write a file that stands alone, and return its size."""
        return Layout.standalone(self.table, self.blocks, self.notes).store(path, like)


class _Encoder:
    """Numbers the objects breadth first, so that no depth of nesting recurses."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._objects: list[object] = []  # this also keeps their ids from being used again
        self._origins: list[tuple[int, int]] = []  # each node's first parent, and position there
        self._references: dict[int, list[int]] = {}
        self.views: list[View] = []
        self._raw: list[tuple[int, Body, bytes]] = []
        self._paths: dict[int, str] = {0: ""}
        self._names = {"__metadata__": 1}

    def encode(self, obj: object) -> tuple[str, list[Block]]:
        (root,) = self._items([obj], -1)
        for index, item in enumerate(self._objects):
            try:
                self._nodes.append(self._node(item, index))
            except Unsavable as error:
                raise ArchiveError(f"{self._place(index)} cannot be saved: {error}") from None
            except Exception as error:
                raise ArchiveError(
                    f"{self._place(index)} cannot be saved: {type(error).__name__}: {error}"
                ) from error
        blocks: list[Block] = []
        planner = Planner(blocks, self._name)
        planner.store(self.views)
        for index, body, data in self._raw:
            body["data"] = len(blocks)
            blocks.append(Block.of_bytes(self._name(index, ""), data))
        try:
            check_limits(self._nodes, blocks)  # what saves, loads
        except LimitError as error:
            raise ArchiveError(f"{self._place(error.node)} cannot be saved: {error}") from None
        table = Table(root=root, nodes=self._nodes, orders=planner.orders)
        text = json.dumps(table, separators=(",", ":"), ensure_ascii=False, check_circular=False)
        return text, blocks

    def _items(self, values: Iterable[Any], parent: int) -> list[Item]:
        """Write the scalars that JSON keeps exactly in place, and refer to everything else."""
        items = list(values)
        references, objects = self._references, self._objects
        for position, value in enumerate(items):
            cls = type(value)
            if cls is str:
                if len(value) <= _LONGEST_TEXT and (
                    value.isascii() or not _SURROGATE.search(value)
                ):
                    continue
            elif cls is float:
                if value - value == 0.0:
                    continue
            elif cls is int:
                if value.bit_length() <= 64:
                    continue
            elif value is None or cls is bool:
                continue
            reference = references.get(id(value))
            if reference is None:
                reference = references[id(value)] = [len(objects)]
                objects.append(value)
                self._origins.append((parent, position))
            items[position] = reference
        return items

    def _node(self, obj: object, index: int) -> Node:
        how: object = BY_CLASS.get(type(obj)) or for_class(type(obj))
        if callable(how):
            how = how(obj)
        if type(how) is Branch:
            return how.tag, self._items(how.split(obj), index)
        if type(how) is Leaf:
            return how.tag, self._leaf_body(how.to_bytes(obj), index)
        assert isinstance(how, View)
        how.index = index
        self.views.append(how)
        if how.attributes:
            (reference,) = self._items([how.attributes], index)
            assert isinstance(reference, list)
            how.body["attributes"] = reference
        return how.tag, how.body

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
        self._raw.append((index, body := Body(), data))
        return body

    def _place(self, index: int) -> str:
        steps = []
        while index:
            index, position = self._origins[index]
            steps.append(step(self._nodes[index], position)[0])
        return spell(steps[::-1])

    def _name(self, index: int, suffix: str) -> str:
        """Name an entry by its dotted path, which for a plain state dict is its key."""
        unnamed, above = [], index
        while above not in self._paths:
            unnamed.append(above)
            above = self._origins[above][0]
        for node in reversed(unnamed):
            parent, position = self._origins[node]
            prefix = f"{self._paths[parent][-_LONGEST_PREFIX:]}." if parent else ""
            self._paths[node] = prefix + step(self._nodes[parent], position)[1]
        return self._unique((self._paths[index] if index else "state") + suffix)

    def _unique(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._names[wanted] += 1
            name = f"{wanted}~{self._names[wanted]}"
        self._names[name] = 1
        return name
