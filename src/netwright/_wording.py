"""Phrases that several parts of netwright print."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase


def size_text(size: float) -> str:
    """Spell a number of bytes in decimal units."""
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def plain(text: object) -> str:
    """Spell out the characters that a terminal would obey, line breaks included."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def matches(pattern: str, name: str) -> bool:
    """Say whether a name has a text in it, in any case. `*` stands for any characters."""
    return fnmatchcase(name.lower(), f"*{pattern.lower().replace('[', '[[]')}*")


def suggestion(wrong: object, names: Iterable[str]) -> str:
    """Return a sentence with the names that are closest to a mistyped one."""
    known = list(names)
    if close := difflib.get_close_matches(str(wrong), known):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if len(known) > 10:
        return "No name is close to it; `netwright inspect --find TEXT` searches them."
    return f"The names are {known}."
