"""Read a node table without building anything: a node's items, and the path that leads to it.

A node is `[tag, body]`. A body that is a list holds a branch's items, each a JSON scalar or a
reference `[index]`. Any other body is a leaf's bytes, or an array's place in an entry.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, TypedDict

from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Shape = Annotated[Sequence[Count], Meta(max_length=65)]
Reference = Annotated[list[Count], Meta(min_length=1, max_length=1)]
Item = bool | int | float | str | Reference | None
_Stride = Annotated[int, Meta(gt=-1 << 63, le=(1 << 63) - 1)]


class Body(TypedDict, total=False):
    """The body of an array, or of a leaf whose bytes are no text. Strides are in bytes."""

    hex: Annotated[str, Meta(pattern=r"\A([0-9a-fA-F]{2})*\Z")]
    data: Count  # the number of an entry
    dtype: Any
    shape: Shape
    strides: Annotated[Sequence[_Stride], Meta(max_length=65)]
    offset: Count
    device: Annotated[str, Meta(pattern=r"\A[a-z_]+(:(0|[1-9][0-9]{0,2}))?\Z")]
    requires_grad: bool
    conj: bool
    neg: bool
    attributes: Reference


Node = tuple[str, list[Item] | str | Body]


class Table(TypedDict):
    """A table from a file is checked against these annotations as it is parsed."""

    root: Item
    nodes: list[Node]
    orders: dict[Count, list[int]]  # for entries that were not row-major, their axes by stride


SHARDED = "netwright.sharded"
RESERVED_PREFIXES = ("torch.", "numpy.", "netwright.")
ARRAY_TAGS = frozenset({"numpy.ndarray", "torch.Tensor", "torch.Parameter"})
# Where the keys and values start among a mapping's items.
MAPPINGS = {"dict": 0, "Counter": 0, "OrderedDict": 1, "defaultdict": 1}
_SEQUENCES = {"list": 0, "tuple": 0, "deque": 1, "numpy.objects": 1, "numpy.strings": 1}
RECORDS = frozenset({"complex", "range", "Fraction", "timedelta", "timezone", "datetime", "time"})
_WITHOUT_FIELDS = {*MAPPINGS, *_SEQUENCES, *RECORDS, "set", "frozenset", "slice"}


def has_fields(tag: str) -> bool:
    """Say whether a branch's items are names and values in turn, as those of users' classes are."""
    return tag not in _WITHOUT_FIELDS and not tag.startswith(RESERVED_PREFIXES)


def step(node: Node, position: int) -> tuple[str, str]:
    """Return the way from a node to one of its items: as Python spells it, and as a bare word."""
    tag, items = node
    if not isinstance(items, list):
        return ".__dict__", "__dict__"
    if tag in MAPPINGS:
        if position < MAPPINGS[tag]:
            word = "__dict__" if tag == "OrderedDict" else "default_factory"
            return f".{word}", word
        pair, is_value = divmod(position - MAPPINGS[tag], 2)
        if not is_value:
            return f".keys()[{pair}]", f"key{pair}"
        key = items[position - 1]
        if type(key) is list:
            return f".values()[{pair}]", f"value{pair}"
        return f'["{key}"]' if _is_simple(key) else f"[{key!r}]", str(key)
    if tag in ("set", "frozenset") and type(items[position]) is not list:
        return f"{{{items[position]!r}}}", str(position)
    if has_fields(tag) and position % 2:
        return f".{items[position - 1]}", str(items[position - 1])
    number = position - _SEQUENCES.get(tag, 0)
    return f"[{number}]", str(number)


def _is_simple(key: object) -> bool:
    return type(key) is str and key.isprintable() and '"' not in key and "\\" not in key


def references(node: Node) -> list[int]:
    """Return the nodes that `node` refers to."""
    body = node[1]
    if type(body) is list:
        return [item[0] for item in body if type(item) is list]
    return body.get("attributes", []) if type(body) is dict else []


def children_first(
    nodes: Sequence[Node], starts: Iterable[int], enter: Callable[[int], bool]
) -> Iterator[int]:
    """Walk depth first through the nodes that `enter` accepts, and yield each as it is left."""
    stack = [(-1, filter(enter, starts))]
    while stack:
        if (child := next(stack[-1][1], None)) is not None:
            stack.append((child, filter(enter, references(nodes[child]))))
        elif (index := stack.pop()[0]) >= 0:
            yield index


def spell(steps: list[str]) -> str:
    """Join steps into a path, leaving out the middle of a very long one."""
    shown = steps if len(steps) <= 24 else [*steps[:12], "...", *steps[-12:]]
    return "state" + "".join(shown)


def path_to(nodes: Sequence[Node], root: Item, target: int) -> str:
    """Return a shortest path from the root to a node, which need not be in the table yet."""
    queue = [root[0]] if type(root) is list else []
    parents = dict.fromkeys(queue, -1)
    for index in queue:
        for child in references(nodes[index]) if index < len(nodes) else ():
            if child not in parents:
                parents[child] = index
                queue.append(child)
    if target not in parents:
        return f"node {target}"
    steps = []
    while (parent := parents[target]) >= 0:
        body = nodes[parent][1]
        steps.append(step(nodes[parent], body.index([target]) if type(body) is list else 0)[0])
        target = parent
    return spell(steps[::-1])


def reachable(nodes: Sequence[Node], items: Iterable[Item]) -> list[int]:
    """Return, in ascending order, the nodes that some items lead to."""
    found = {item[0] for item in items if type(item) is list}
    unvisited = list(found)
    while unvisited:
        for child in references(nodes[unvisited.pop()]):
            if child not in found:
                found.add(child)
                unvisited.append(child)
    return sorted(found)
