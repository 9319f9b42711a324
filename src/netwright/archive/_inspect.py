"""An open archive: build any part of it, or describe it with no torch and no registrations."""

import importlib.util
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypedDict, cast

import numpy as np

from netwright._collector import collector_paused
from netwright.archive._decode import WITHOUT_TORCH, Decoder
from netwright.archive._file._arrays import Options, geometry
from netwright.archive._reader import Reader, Source
from netwright.archive._table import ARRAY_TAGS, MAPPINGS, SHARDED, Item, has_fields, spell, step
from netwright.archive._types._pieces import Sharded
from netwright.archive._types._registry import BY_NAME, Branch, Codec, Leaf

_AS_ARRAYS = Options(mmap=True, as_numpy=True, keep_unknown=True)
_TENSORS = {*ARRAY_TAGS, SHARDED}
_VIEW_FIELDS = "hex", "shape", "strides", "offset", "conj", "neg"
# Unlike the arrays and dicts of framework="numpy", these can be keys wherever torch's types can.
_STAND_INS: dict[str, Codec] = {
    name: Branch(name=name, split=iter, build=lambda _: object())
    if isinstance(codec, Branch)
    else Leaf(name=name, to_bytes=bytes, from_bytes=lambda _: object())
    for name, codec in WITHOUT_TORCH.items()
}


class Row(TypedDict, total=False):
    """What is known of one place in an archive."""

    path: str
    depth: int
    label: str
    type: str
    same_as: str
    items: int
    value: object
    hex: str
    dtype: str
    shape: list[int]
    pieces: int
    bytes: int
    entry: str
    device: str
    requires_grad: bool


class Inspector(Reader):
    """An open archive. `merge` joins the pieces of a split tensor into an array."""

    def __init__(self, source: Source, merge: Callable[[Sharded], object] | None = None) -> None:
        super().__init__(source)
        self._as_whole_arrays = _AS_ARRAYS._replace(merge=merge)

    def build(
        self, item: Item, options: Options = _AS_ARRAYS, given: Mapping[int, object] | None = None
    ) -> Any:
        with collector_paused():
            return Decoder(self, [item], options, given=given).decode()[0]

    def split_tensors(self) -> dict[int, Sharded]:
        """Return the tensors that lie in other files, by node."""
        numbers = [number for number, (tag, _) in enumerate(self.nodes) if tag == SHARDED]
        found = Decoder(self, [[number] for number in numbers], _AS_ARRAYS).decode()
        return dict(zip(numbers, cast(list[Sharded], found), strict=True))

    def tensors(self, item: Item) -> dict[Hashable, Item]:
        """Return the tensors and arrays of a state dict, but for arrays of records."""
        return {
            key: own
            for key, own in (self.mapping(item) or {}).items()
            if self.type_of(own) in _TENSORS and not self.facts(own)["dtype"].startswith(("[", "{"))
        }

    def plain_entry(self, item: Item) -> int | None:
        """Return the number of the entry that has an array's elements in order, and no others."""
        body = self.node(item)[1]
        if not isinstance(body, dict) or not body.keys().isdisjoint(_VIEW_FIELDS):
            return None
        return None if body["data"] in self.orders else body["data"]

    def attributes(self, item: Item) -> Item:
        """Return the dict of a tensor that has attributes."""
        body = self.node(item)[1]
        return body.get("attributes") if isinstance(body, dict) else None

    def type_of(self, item: Item) -> str:
        return self.node(item)[0]

    def children(self, item: Item) -> dict[str, Item] | None:
        """Return a branch's items by the step that leads to each."""
        tag, body = node = self.node(item)
        if not isinstance(body, list) or tag in (SHARDED, "numpy.scalar"):
            return None
        first = MAPPINGS.get(tag, 0)
        is_keyed = tag in MAPPINGS or has_fields(tag)
        return {
            step(node, position)[0]: child
            for position, child in enumerate(body)
            if not is_keyed
            or type(child) is list
            or (position >= first and (position - first) % 2 == 1)
        }

    def facts(self, item: Item) -> Row:
        """Describe an item that has no children."""
        if type(item) is not list:
            return {"value": item}
        tag, body = self.nodes[item[0]]
        if isinstance(body, list):
            built = self.build(item)
            if isinstance(built, Sharded):
                return {"dtype": built.dtype, "shape": built.shape, "pieces": len(built.pieces)}
            return {"dtype": str(np.asarray(built).dtype), "value": str(built)}
        if isinstance(body, str):
            return {"value": body}
        if tag not in ARRAY_TAGS:
            if "hex" in body:
                return {"hex": body["hex"]}
            return {"bytes": self.entries[body["data"]].size}
        entry = self.entries[body["data"]]
        try:
            place = geometry(tag, body, entry)
        except Exception as error:  # NumPy has many ways to refuse a dtype
            raise self.refusal(item[0], str(error)) from error
        row = Row(
            dtype=place.spec if isinstance(place.spec, str) else str(place.dtype),
            shape=list(place.shape),
            bytes=math.prod(place.shape) * place.dtype.itemsize,
            entry=entry.name,
        )
        if "device" in body:
            row["device"] = body["device"]
        if "requires_grad" in body:
            row["requires_grad"] = body["requires_grad"]
        return row

    def data(self, item: Item) -> np.ndarray | None:
        """Return the array or the raw bytes of an item that has some."""
        tag, body = self.node(item)
        if tag in _TENSORS:
            return np.asarray(self.build(item, self._as_whole_arrays))
        if isinstance(body, dict) and "data" in body:
            raw = np.empty(self.entries[body["data"]].size, np.uint8)
            self.source.read({body["data"]: raw.data}, verify=True)
            return raw
        return None

    def rows(self, root: Item) -> Iterator[Row]:
        """Describe everything, depth first. A node that comes again points to its first place."""
        seen: dict[int, str] = {}
        steps: list[str] = []
        stack = [(0, "", root)]
        while stack:
            depth, label, item = stack.pop()
            steps[depth:] = [label]
            row = Row(path=spell(steps), depth=depth, label=label, type=self.type_of(item))
            if type(item) is list and item[0] in seen:
                yield row | {"same_as": seen[item[0]]}
                continue
            if type(item) is list:
                seen[item[0]] = row["path"]
            if (children := self.children(item)) is None:
                yield row | self.facts(item)
            else:
                yield row | {"items": len(children)}
                stack += [(depth + 1, *child) for child in reversed(children.items())]

    def unregistered(self) -> list[str]:
        """Return the names of the types that a program must register to load it."""
        names = {tag.partition("@")[0] for tag, _ in self.nodes}
        return sorted(n for n in names - BY_NAME.keys() - ARRAY_TAGS if n not in WITHOUT_TORCH)

    def check_loads(self) -> None:
        """Build everything but the tensors, whose layouts are only checked."""
        options = _AS_ARRAYS._replace(without_tensors=True)
        Decoder(self, [self.root], options, _STAND_INS).decode()
        special: list[Item] = [[n] for n, (tag, _) in enumerate(self.nodes) if tag in _STAND_INS]
        if special and importlib.util.find_spec("torch") is not None:
            special = [item for item in special if not self._needs_a_device(item)]
            Decoder(self, special, Options("cpu", mmap=True, keep_unknown=True)).decode()

    def _needs_a_device(self, item: Item) -> bool:
        if self.type_of(item) != "torch.Generator":
            return False
        device = next(iter((self.children(item) or {}).values()), None)
        return self.type_of(device) == "torch.device" and self.facts(device).get("value") != "cpu"
