"""Check that JSON from a file has the form of a node table, so that no later step need doubt it.

Afterwards every body has its declared type, and every number names a node or an entry that exists.
"""

import re
from collections.abc import Sequence
from typing import cast

from netwright.archive._file._container import Entry
from netwright.archive._file._memory import is_shape
from netwright.archive._table import ARRAY_TAGS, MAPPINGS, Table, has_fields
from netwright.archive._types._dtypes import NAME_OF_CODE
from netwright.archive._types._registry import BY_NAME, USERS_CLASSES, Branch

_TAG = re.compile(r"[^@]+(@[1-9][0-9]{0,17})?")
_DEVICE = re.compile(r"[a-z_]+(:(0|[1-9][0-9]{0,2}))?")
_HEX = re.compile(r"([0-9a-fA-F]{2})*")
_FLAGS = ("requires_grad", "conj", "neg")


class MalformedError(Exception):
    """A table has the right checksum, and yet is none that we would write."""


def checked_table(table: object, entries: Sequence[Entry]) -> Table:
    """Return what `json.loads` gave as a `Table`, or raise `MalformedError`."""
    if not (
        isinstance(table, dict)
        and type(nodes := table.get("nodes")) is list
        and type(orders := table.get("orders")) is dict
        and _are_items([table.get("root", {})], len(nodes))
    ):
        raise MalformedError("it lacks its root, nodes or orders")
    forms: set[tuple[str, type]] = set()
    leaves: set[int] = set()
    for index, node in enumerate(nodes):
        if type(node) is not list or len(node) != 2 or type(node[0]) is not str:
            raise MalformedError(f"node {index} is not a tag and a body")
        tag, body = node
        if type(body) is list:
            is_valid = _are_items(body, len(nodes))
            if tag in MAPPINGS:
                is_valid = is_valid and len(body) % 2 == MAPPINGS[tag]
        elif type(body) is not dict:
            is_valid = type(body) is str
        elif tag in ARRAY_TAGS:
            is_valid = _is_entry(body.get("data"), entries)
            is_valid = is_valid and (len(body) == 1 or _is_array(tag, body, nodes))
        elif body.keys() == {"data"}:
            is_valid = _is_entry(body["data"], entries) and body["data"] not in leaves
            leaves.add(body["data"] if is_valid else -1)
        else:
            is_valid = body.keys() == {"hex"} and _matches(_HEX, body["hex"])
        if not is_valid:
            raise MalformedError(f"node {index}, a {tag!r:.60}, has an impossible body")
        forms.add((tag, type(body)))
    for tag, form in forms:
        _check_form(tag, form)
    _check_fields(nodes, {tag for tag, form in forms if form is list and has_fields(tag)})
    _check_orders(orders, entries)
    return cast(Table, table)


def _are_items(items: list[object], count: int) -> bool:
    for item in items:
        if type(item) is list:
            if len(item) != 1 or type(item[0]) is not int or not 0 <= item[0] < count:
                return False
        elif type(item) is dict:
            return False
    return True


def _is_entry(number: object, entries: Sequence[Entry]) -> bool:
    return type(number) is int and 0 <= number < len(entries)


def _matches(pattern: re.Pattern[str], text: object) -> bool:
    return type(text) is str and pattern.fullmatch(text) is not None


def _is_array(tag: str, body: dict[str, object], nodes: list[object]) -> bool:
    shape, strides = body.get("shape", []), body.get("strides", [])
    if "attributes" in body:
        item = body["attributes"]
        if not (tag.startswith("torch.") and type(item) is list and _are_items([item], len(nodes))):
            return False
        if type(node := nodes[item[0]]) is not list or node[:1] != ["dict"]:
            return False
    return (
        type(shape) is list
        and is_shape(shape)
        and is_shape([body.get("offset", 0)])
        and type(strides) is list
        and is_shape([abs(n) if type(n) is int else None for n in strides])
        and all(type(body.get(flag, False)) is bool for flag in _FLAGS)
        and _matches(_DEVICE, body.get("device", "cpu"))
    )


def _check_form(tag: str, form: type) -> None:
    """Refuse a built-in type with another's kind of body. A user's type may have changed."""
    name = tag.partition("@")[0]
    codec = None if name in USERS_CLASSES else BY_NAME.get(name)
    if name in ARRAY_TAGS:
        is_valid = form is dict and tag == name
    else:
        is_valid = codec is None or isinstance(codec, Branch) == (form is list)
    if not (is_valid and _matches(_TAG, tag)):
        raise MalformedError(f"{tag!r:.60} is no tag for such a body")


def _check_fields(nodes: list[tuple[str, list[object]]], tags: set[str]) -> None:
    for index, (tag, body) in enumerate(nodes if tags else ()):
        if tag in tags and type(body) is list and len(body) % 2:
            raise MalformedError(f"node {index}, a {tag!r:.60}, has a field with no value")


def _check_orders(orders: dict[str, object], entries: Sequence[Entry]) -> None:
    numbered = {str(index): entry for index, entry in enumerate(entries if orders else ())}
    for key, order in orders.items():
        entry = numbered.get(key)
        if not (
            entry is not None
            and entry.code in NAME_OF_CODE
            and type(order) is list
            and is_shape(order)
            and sorted(order) == [*range(len(entry.shape))]
            and entry.size
            and len(order) <= 64
        ):
            raise MalformedError(f"the order of entry {key:.20} is none of its axes")
