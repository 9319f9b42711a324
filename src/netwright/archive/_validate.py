"""Check that JSON from a file has the form of a node table, so that no later step need doubt it.

Afterwards every body has its declared type, and every number names a node or an entry that exists.
"""

import re
from collections.abc import Sequence

import msgspec

from netwright.archive._file._container import Entry
from netwright.archive._table import ARRAY_TAGS, MAPPINGS, Table, has_fields
from netwright.archive._types._dtypes import NAME_OF_CODE

_TAG = re.compile(r"[^@]+(@[1-9][0-9]{0,17})?")
_DECODER = msgspec.json.Decoder(Table)


def checked_table(text: str | bytes | bytearray, entries: Sequence[Entry]) -> Table:
    """Parse a table, or raise `ValueError` if it is none that we would write."""
    table = _DECODER.decode(text)
    nodes = table["nodes"]
    bodies = [[table["root"]], *(body for _, body in nodes if type(body) is list)]
    if any(type(item) is list and item[0] >= len(nodes) for body in bodies for item in body):
        raise ValueError("it refers to a node that it does not have")
    forms = {(tag, type(body)) for tag, body in nodes}
    for tag, form in forms:
        if not _TAG.fullmatch(tag) or (tag in ARRAY_TAGS and form is not dict):
            raise ValueError(f"{tag!r:.60} is no tag for such a body")
    parities = {tag: 0 for tag, _ in forms if has_fields(tag)} | MAPPINGS
    leaves: set[int] = set()
    for index, (tag, body) in enumerate(nodes):
        if not isinstance(body, dict):
            is_valid = (
                isinstance(body, str) or tag not in parities or len(body) % 2 == parities[tag]
            )
        elif "data" not in body or body["data"] >= len(entries):
            is_valid = tag not in ARRAY_TAGS and body.keys() == {"hex"}
        elif tag not in ARRAY_TAGS:
            is_valid = len(body) == 1 and body["data"] not in leaves
            leaves.add(body["data"])
        elif "attributes" not in body:
            continue
        else:
            (number,) = body["attributes"]
            is_valid = (
                tag.startswith("torch.") and number < len(nodes) and nodes[number][0] == "dict"
            )
        if not is_valid:
            raise ValueError(f"node {index}, a {tag!r:.60}, has an impossible body")
    for number, order in table["orders"].items():
        if number >= len(entries) or not _is_order(order, entries[number]):
            raise ValueError(f"the order of entry {number} is none of its axes")
    return table


def _is_order(order: list[int], entry: Entry) -> bool:
    is_array = entry.code in NAME_OF_CODE and entry.size > 0 and len(order) <= 64
    return is_array and sorted(order) == [*range(len(entry.shape))]
