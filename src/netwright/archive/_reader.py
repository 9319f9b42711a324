"""An open archive and its checked node table. A plain safetensors file is given a table."""

import json
from collections.abc import Hashable, Iterable

from netwright.archive._chain import Chain
from netwright.archive._container import DamageError, Entry
from netwright.archive._dtypes import NAME_OF_CODE
from netwright.archive._limits import LimitError, check_limits
from netwright.archive._table import MAPPINGS, Body, Item, Node, Table, path_to, references
from netwright.archive._validate import MalformedError, checked_table
from netwright.errors import ArchiveError


class Reader(Chain):
    """`root` is the item that was saved, and `nodes` is what items refer to."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        try:
            table = self._checked_table()
            self.root, self.nodes, self.orders = table["root"], table["nodes"], table["orders"]
            check_limits(self.nodes, self.entries)
        except BaseException as error:
            self.close()
            if isinstance(error, LimitError):
                raise self.refusal(error.node, str(error)) from None
            raise

    def malformed(self, cause: object) -> DamageError:
        return self.damaged(f"its node table is malformed ({cause})")

    def refusal(self, index: int, cause: str) -> ArchiveError:
        place = path_to(self.nodes, self.root, index)
        return ArchiveError(f"{self.path}: {place} cannot be loaded: {cause}")

    def top_level(self) -> list[tuple[Item, Item]] | None:
        """Return the root's plain keys and their items, or None if it is not a mapping."""
        tag, body = self.nodes[self.root[0]] if type(self.root) is list else ("", "")
        if tag not in MAPPINGS or not isinstance(body, list):
            return None
        items = body[MAPPINGS[tag] :]
        return [(k, v) for k, v in zip(items[::2], items[1::2], strict=True) if type(k) is not list]

    def select(self, key: Hashable) -> Item:
        """Return the item under a top-level key."""
        if (items := self.top_level()) is None:
            raise ArchiveError(f"{self.path} holds no dict, so it has no {key!r}. Leave out key=.")
        for own, item in reversed(items):
            if own == key:
                return item
        shown = ", ".join(repr(own) for own, _ in items[:20]) + (", ..." if len(items) > 20 else "")
        raise ArchiveError(f"{self.path} has no key {key!r}. Its keys are: {shown}.")

    def reachable(self, items: Iterable[Item]) -> list[int]:
        """Return, in ascending order, the nodes that some items lead to."""
        found = {item[0] for item in items if type(item) is list}
        unvisited = list(found)
        while unvisited:
            for _, child in references(self.nodes[unvisited.pop()]):
                if child not in found:
                    found.add(child)
                    unvisited.append(child)
        return sorted(found)

    def _checked_table(self) -> Table:
        if self.table is None:
            items: list[Item] = []
            nodes: list[Node] = [("dict", items)]
            for index, entry in enumerate(self.entries):
                items += entry.name, [len(nodes)]
                nodes.append(("torch.Tensor", _plain_body(index, entry)))
            return Table(root=[0], nodes=nodes, orders={})
        try:
            return checked_table(json.loads(self.table), self.entries)
        except (ValueError, RecursionError, MalformedError) as error:
            raise self.malformed(error) from error


def _plain_body(index: int, entry: Entry) -> Body:
    if entry.code in NAME_OF_CODE:
        return {"data": index}
    if entry.code == "F4" and entry.shape and entry.shape[-1] % 2 == 0:
        shape = [*entry.shape[:-1], entry.shape[-1] // 2]
        return {"data": index, "dtype": "float4_e2m1fn_x2", "shape": shape}
    return {"data": index, "dtype": "uint8", "shape": [entry.size]}
