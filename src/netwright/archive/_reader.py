"""An open archive and its checked node table. A plain safetensors file is given a table."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol

from netwright._io.storage import DamageError
from netwright.archive._file._container import Entry
from netwright.archive._limits import LimitError, check_limits
from netwright.archive._table import MAPPINGS, Body, Item, Node, Table, path_to
from netwright.archive._types._dtypes import NAME_OF_CODE
from netwright.archive._types._registry import pairs
from netwright.archive._validate import checked_table
from netwright.errors import ArchiveError


class Source(Protocol):
    """An archive's bytes: those of its own file, and of any that it depends on."""

    path: str
    entries: list[Entry]
    table: str | bytes | bytearray | None  # None for a plain safetensors file

    def damaged(self, cause: str) -> DamageError: ...
    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None: ...
    def map(self, indices: Collection[int], *, verify: bool) -> dict[int, memoryview]: ...


class Reader:
    """`root` is the item that was saved, and `nodes` is what items refer to."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path
        self.entries = source.entries
        table = self._checked_table()
        self.root = table["root"]
        self.nodes = table["nodes"]
        self.orders = table["orders"]
        try:
            check_limits(self.nodes, self.entries)
        except LimitError as error:
            raise self.refusal(error.node, str(error)) from None

    def malformed(self, cause: object) -> DamageError:
        return self.source.damaged(f"its node table is malformed ({cause})")

    def refusal(self, index: int, cause: str) -> ArchiveError:
        place = path_to(self.nodes, self.root, index)
        return ArchiveError(f"{self.path}: {place} cannot be loaded: {cause}")

    def node(self, item: Item) -> Node:
        """Return what an item refers to. A scalar is a leaf of its type, with no bytes."""
        return self.nodes[item[0]] if type(item) is list else (type(item).__name__, "")

    def mapping(self, item: Item) -> dict[Hashable, Item] | None:
        """Return the plain keys of an item and their items, or None if it is not a mapping."""
        tag, body = self.node(item)
        if tag not in MAPPINGS or not isinstance(body, list):
            return None
        return {k: v for k, v in pairs(body[MAPPINGS[tag] :]) if not isinstance(k, list)}

    def select(self, key: Hashable) -> Item:
        """Return the item under a top-level key, or the root for None."""
        if key is None:
            return self.root
        if (items := self.mapping(self.root)) is None:
            raise ArchiveError(f"{self.path} holds no dict, so it has no {key!r}. Give no key.")
        if key not in items:
            shown = ", ".join(map(repr, [*items][:20])) + (", ..." if len(items) > 20 else "")
            raise ArchiveError(f"{self.path} has no key {key!r}. Its keys are: {shown}.")
        return items[key]

    def unwrap(self, item: Any, child: str) -> None:
        """Make a state dict that of its only child, with the versions in its `_metadata`."""
        tag, body = self.nodes[item[0]]
        assert isinstance(body, list)
        head = body[: MAPPINGS[tag]]
        kept = [
            part
            for key, value in (self.mapping(item) or {}).items()
            if f"{key}.".startswith(f"{child}.")
            for part in (f"{key}"[len(child) + 1 :], value)
        ]
        self.nodes[item[0]] = tag, head + kept
        for attributes in head:
            versions = (self.mapping(attributes) or {}).get("_metadata")
            if self.mapping(versions):
                self.unwrap(versions, child)

    def extended(self, item: Item, added: Mapping[Any, Item]) -> Item:
        """Return a copy of a mapping, with more keys at its end."""
        tag, body = self.node(item)
        assert isinstance(body, list)
        self.nodes.append((tag, body + [part for pair in added.items() for part in pair]))
        return [len(self.nodes) - 1]

    def _checked_table(self) -> Table:
        if self.source.table is None:
            items: list[Item] = []
            nodes: list[Node] = [("dict", items)]
            for index, entry in enumerate(self.entries):
                items += entry.name, [len(nodes)]
                nodes.append(("torch.Tensor", _plain_body(index, entry)))
            return Table(root=[0], nodes=nodes, orders={})
        try:
            return checked_table(self.source.table, self.entries)
        except (ValueError, RecursionError) as error:
            raise self.malformed(error) from error


def _plain_body(index: int, entry: Entry) -> Body:
    if entry.code in NAME_OF_CODE:
        return {"data": index}
    if entry.code == "F4" and entry.shape and entry.shape[-1] % 2 == 0:
        shape = [*entry.shape[:-1], entry.shape[-1] // 2]
        return {"data": index, "dtype": "float4_e2m1fn_x2", "shape": shape}
    return {"data": index, "dtype": "uint8", "shape": [entry.size]}
