"""Write any archive as one file that stands alone, a tensor at a time and without torch."""

import json
import math
from collections.abc import Iterator
from functools import partial

from netwright.archive._delta import blocks_of
from netwright.archive._dtypes import CODE_OF_NAME, raw_dtype
from netwright.archive._inspect import Inspector
from netwright.archive._layout import Block, standalone, unused_name
from netwright.archive._sharded import Sharded, split_tensors
from netwright.archive._table import Body, Item, Node, Table


def write_standalone(source: Inspector, path: str) -> None:
    """Join its shards and the files that it depends on. Its tensors will load on the CPU."""
    source.check_loads()
    reader = source.reader
    blocks = blocks_of(reader)
    for number, sharded in split_tensors(reader).items() if source.is_sharded else ():
        name = sharded.pieces[0].key.rpartition("@")[0] if sharded.pieces else "empty"
        shape, code = (*sharded.shape,), CODE_OF_NAME.get(sharded.dtype)
        itemsize, body = raw_dtype(sharded.dtype).itemsize, Body(data=len(blocks))
        if code is None:
            body |= {"dtype": sharded.dtype, "shape": shape}
        reader.nodes[number] = "torch.Tensor", body
        size, chunks = math.prod(shape) * itemsize, partial(_merged, source, sharded)
        stored = shape if code else (*shape, itemsize)
        blocks.append(Block(unused_name(name, blocks), code or "U8", stored, size, chunks))
    numbers = {old: new for new, old in enumerate(reader.reachable([reader.root]))}

    def moved(item: Item) -> Item:
        return [numbers[item[0]]] if type(item) is list else item

    nodes: list[Node] = []
    for tag, own in (reader.nodes[number] for number in numbers):
        if isinstance(own, dict):
            own.pop("device", None)
            if "attributes" in own:
                own["attributes"] = [numbers[own["attributes"][0]]]
        nodes.append((tag, [*map(moved, own)] if isinstance(own, list) else own))
    table = Table(root=moved(reader.root), nodes=nodes, orders=reader.orders)
    standalone(json.dumps(table, separators=(",", ":")), blocks, reader.links[0].notes).store(path)


def _merged(source: Inspector, sharded: Sharded) -> Iterator[memoryview]:
    yield source.shards.merge(sharded).reshape(-1).view("u1").data
