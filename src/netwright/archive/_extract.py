"""Lay out a part of an archive as a file of its own, a tensor at a time and without torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import msgspec
import numpy as np

from netwright.archive._file._layout import Block, Layout
from netwright.archive._inspect import Inspector
from netwright.archive._table import ARRAY_TAGS, SHARDED, Body, Item, Node, Table, reachable
from netwright.archive._types._dtypes import CODE_OF_NAME, raw_dtype

Values = Callable[[], np.ndarray | None]


def extract(
    source: Inspector,
    root: Item,
    blocks: list[Block],
    notes: Mapping[str, str],
    values: Callable[[str], np.ndarray | None] | None = None,
) -> Layout:
    """Join an item's split tensors, and leave out the rest. Its tensors will load on the CPU.

    Args:
        source: The archive.
        root: The item to keep.
        blocks: The archive's entries.
        notes: Further metadata.
        values: For a state dict, gives the tensor under each key. Each then has an entry of that
            name to itself, tied or not, as `load_state_dict` expects of a safetensors file.
    """
    nodes = [*source.nodes]
    blocks = [*blocks]

    def tensor(name: str, item: Item, make: Values) -> Node:
        facts = source.facts(item)
        dtype = facts["dtype"]
        shape = (*facts["shape"],)
        itemsize = raw_dtype(dtype).itemsize
        body = Body(data=len(blocks))
        if dtype not in CODE_OF_NAME:
            body |= {"dtype": dtype, "shape": shape}
        stored = shape if dtype in CODE_OF_NAME else (*shape, itemsize)
        size = math.prod(shape) * itemsize
        code = CODE_OF_NAME.get(dtype, "U8")
        blocks.append(Block(name, code, stored, size, partial(_chunks, make), False))
        return "numpy.ndarray" if source.type_of(item) == "numpy.ndarray" else "torch.Tensor", body

    for number, sharded in source.split_tensors().items():
        name = sharded.pieces[0].key.partition("@")[0] if sharded.pieces else "empty"
        nodes[number] = tensor(name, [number], partial(source.data, [number]))
    if values is not None:
        items: list[Item] = []
        for key, item in (source.mapping(root) or {}).items():
            if isinstance(key, str) and source.type_of(item) in (*ARRAY_TAGS, SHARDED):
                nodes.append(tensor(key, item, partial(values, key)))
                item = [len(nodes) - 1]
            items += cast(Item, key), item
        nodes.append(("dict", items))
        root = [len(nodes) - 1]
    return _compacted(Table(root=root, nodes=nodes, orders=source.orders), blocks, notes)


def _chunks(make: Values) -> Iterator[memoryview]:
    yield np.ascontiguousarray(make()).reshape(-1).view(np.uint8).data


def _compacted(table: Table, blocks: list[Block], notes: Mapping[str, str]) -> Layout:
    numbers = {old: new for new, old in enumerate(reachable(table["nodes"], [table["root"]]))}
    entries: dict[int, int] = {}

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
    named: dict[str, Block] = {}
    for number in reversed(entries):  # a state dict's own keys come last, and keep their names
        name = blocks[number].name
        while name in named:
            name += "~"
        named[name] = replace(blocks[number], name=name)
    orders = table["orders"]
    orders = {str(new): orders[str(old)] for old, new in entries.items() if str(old) in orders}
    text = msgspec.json.encode(
        Table(root=moved(table["root"]), nodes=nodes, orders=orders)
    ).decode()
    return Layout.standalone(text, [*reversed(named.values())], notes)
