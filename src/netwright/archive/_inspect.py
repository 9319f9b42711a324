"""List and check an archive by its node table, with no torch and no registrations."""

import importlib.util
import math
from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from netwright.archive._arrays import Options, geometry
from netwright.archive._decode import WITHOUT_TORCH, Decoder
from netwright.archive._link import Link
from netwright.archive._open import Archive
from netwright.archive._reader import Reader
from netwright.archive._registry import BY_NAME, Branch, Codec, Leaf
from netwright.archive._sharded import Sharded, Shards, split_tensors
from netwright.archive._table import ARRAY_TAGS, MAPPINGS, SHARDED, Item, has_fields, spell, step

_AS_ARRAYS = Options(mmap=True, as_numpy=True, keep_unknown=True)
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


class Inspector(Archive):
    """An open archive or sharded checkpoint."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.shards = self.enter_context(Shards(path, as_numpy=True))

    def type_of(self, item: Item) -> str:
        return self.reader.nodes[item[0]][0] if type(item) is list else type(item).__name__

    def children(self, item: Item) -> dict[str, Item] | None:
        """Return a branch's items by the step that leads to each."""
        if type(item) is not list:
            return None
        tag, body = node = self.reader.nodes[item[0]]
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
        tag, body = self.reader.nodes[item[0]]
        if isinstance(body, list):
            (built,) = Decoder(self.reader, [item], _AS_ARRAYS).decode()
            if isinstance(built, Sharded):
                return {"dtype": built.dtype, "shape": built.shape, "pieces": len(built.pieces)}
            return {"dtype": str(np.asarray(built).dtype), "value": str(built)}
        if isinstance(body, str):
            return {"value": body}
        if tag not in ARRAY_TAGS:
            if "hex" in body:
                return {"hex": body["hex"]}
            return {"bytes": self.reader.entries[body["data"]].size}
        entry = self.reader.entries[body["data"]]
        try:
            place = geometry(tag, body, entry)
        except Exception as error:  # NumPy has many ways to refuse a dtype
            raise self.reader.refusal(item[0], str(error)) from error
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
        if type(item) is not list:
            return None
        tag, body = self.reader.nodes[item[0]]
        if tag == SHARDED or tag in ARRAY_TAGS:
            overrides = {SHARDED: self.shards.merging(None)}
            return np.asarray(Decoder(self.reader, [item], _AS_ARRAYS, overrides).decode()[0])
        if isinstance(body, dict) and "data" in body:
            return np.frombuffer(self.reader.read_bytes(body["data"]), np.uint8)
        return None

    def rows(self) -> Iterator[Row]:
        """Describe everything, depth first. A node that comes again points to its first place."""
        seen: dict[int, str] = {}
        stack, steps = [(0, "", self.reader.root)], list[str]()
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

    def parts(self) -> list[Reader]:
        """Return its file, or its index and the shards that the index lists."""
        split = split_tensors(self.reader).values() if self.is_sharded else ()
        files = {piece.file for sharded in split for piece in sharded.pieces}
        return [self.reader, *map(self.shards.reader, sorted(files))]

    def unregistered(self) -> list[str]:
        """Return the names of the types that a program must register to load it."""
        names = {tag.partition("@")[0] for tag, _ in self.reader.nodes}
        return sorted(n for n in names - BY_NAME.keys() - ARRAY_TAGS if n not in WITHOUT_TORCH)

    def verify(self, checked: set[tuple[str, str]] | None = None) -> None:
        """Check every byte of every file that it depends on, and that it would load.

        Args:
            checked: The paths and ids of files to take as whole. Those that pass are added.
        """
        checked = set() if checked is None else checked
        for part in self.parts():
            is_new = _identity(part.links[0]) not in checked
            for link in part.links:
                if _identity(link) not in checked:
                    link.check_all()
            if is_new and len(part.links) > 1:
                part.check_entries()
            checked.update(map(_identity, part.links))
        self.check_loads()

    def check_restores(self) -> None:
        """Check the bytes that loading it would read, which is what a restart goes by."""
        for part in self.parts():
            part.check_entries()

    def check_loads(self) -> None:
        """Build everything but the tensors, whose layouts are only checked."""
        reader = self.reader
        options = _AS_ARRAYS._replace(without_tensors=True)
        Decoder(reader, [reader.root], options, _STAND_INS).decode()
        for sharded in split_tensors(reader).values() if self.is_sharded else ():
            for piece in sharded.pieces:
                self.shards.find(piece, sharded.dtype)
        special: list[Item] = [[n] for n, (tag, _) in enumerate(reader.nodes) if tag in _STAND_INS]
        if special and importlib.util.find_spec("torch") is not None:
            special = [item for item in special if not self._needs_a_device(item)]
            Decoder(reader, special, Options("cpu", mmap=True, keep_unknown=True)).decode()

    def _needs_a_device(self, item: Item) -> bool:
        if self.type_of(item) != "torch.Generator":
            return False
        device = next(iter((self.children(item) or {}).values()), None)
        return self.type_of(device) == "torch.device" and self.facts(device).get("value") != "cpu"


def _identity(link: Link) -> tuple[str, str]:
    return link.path, link.id
