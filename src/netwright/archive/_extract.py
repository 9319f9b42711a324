"""Lay out a part of an archive as a file of its own, a tensor at a time and without torch."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import cast

import msgspec
import numpy as np

from netwright.archive._file._layout import Block
from netwright.archive._inspect import Inspector
from netwright.archive._table import MAPPINGS, Body, Item, Node, Table, reachable
from netwright.archive._types._dtypes import CODE_OF_NAME, raw_dtype
from netwright.archive._types._registry import pairs

Values = Callable[[], np.ndarray | None]


def extract(
    source: Inspector,
    root: Item,
    blocks: list[Block],
    values: Callable[[Hashable], np.ndarray | None] | None,
) -> tuple[str, list[Block]]:
    """Return an item's own table and entries, with split tensors joined. All will load on the CPU.

    Args:
        source: The archive.
        root: The item to keep.
        blocks: The archive's entries, which are added to.
        values: For a state dict, gives the tensor under each key. Each then has an entry of that
            name to itself, tied or not, as `load_state_dict` expects of a safetensors file.
    """
    nodes = [*source.nodes]

    def tensor(name: str, item: Item, make: Values) -> Node:
        facts = source.facts(item)
        dtype = facts["dtype"]
        shape = (*facts["shape"],)
        itemsize = raw_dtype(dtype).itemsize
        size = math.prod(shape) * itemsize
        body = Body(data=len(blocks))
        if dtype not in CODE_OF_NAME:
            body |= {"dtype": dtype, "shape": shape}
            shape += (itemsize,)
        code = CODE_OF_NAME.get(dtype, "U8")
        blocks.append(Block(name, code, shape, size, partial(_chunks, make), False))
        return "numpy.ndarray" if source.type_of(item) == "numpy.ndarray" else "torch.Tensor", body

    for number, sharded in source.split_tensors().items():
        name = sharded.pieces[0].key.partition("@")[0] if sharded.pieces else "empty"
        nodes[number] = tensor(name, [number], partial(source.data, [number]))
    first: list[int] = []
    if values is not None:
        tag, body = source.node(root)
        tensors = source.tensors(root)
        items: list[Item] = []
        for key, item in pairs(cast(list[Item], body)[MAPPINGS[tag] :]):
            if not isinstance(key, list) and key in tensors:
                first.append(len(blocks))
                nodes.append(tensor(str(key), item, partial(values, key)))
                item = [len(nodes) - 1]
            items += key, item
        root = [len(nodes)]
        nodes.append(("dict", items))
    return _compacted(Table(root=root, nodes=nodes, orders=source.orders), blocks, first)


def _chunks(make: Values) -> Iterator[memoryview]:
    yield np.ascontiguousarray(make()).reshape(-1).view(np.uint8).data


def _compacted(table: Table, blocks: list[Block], first: list[int]) -> tuple[str, list[Block]]:
    """Leave out what the root does not lead to. The `first` entries keep their names."""
    numbers = {old: new for new, old in enumerate(reachable(table["nodes"], [table["root"]]))}
    entries = {old: new for new, old in enumerate(first)}

    def moved(item: Item) -> Item:
        return [numbers[item[0]]] if type(item) is list else item

    nodes: list[Node] = []
    for tag, body in (table["nodes"][number] for number in numbers):
        if isinstance(body, list):
            body = [*map(moved, body)]
        elif isinstance(body, dict) and "data" in body:
            body = body | {"data": entries.setdefault(body["data"], len(entries))}
            body.pop("device", None)
            if "attributes" in body:
                body["attributes"] = [numbers[body["attributes"][0]]]
        nodes.append((tag, body))
    orders = {entries[old]: order for old, order in table["orders"].items() if old in entries}
    table = Table(root=moved(table["root"]), nodes=nodes, orders=orders)
    return msgspec.json.encode(table).decode(), [blocks[number] for number in entries]
