"""Write reference.md from the signatures and docstrings of everything that is public."""

import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import typer.main

from netwright.cli._app import app

MODULES = [
    "netwright",
    "netwright.parallel",
    "netwright.data",
    "netwright.embedding",
    "netwright.caffe2",
    "netwright.exporter",
    "netwright.integrations.lightning",
    "netwright.integrations.transformers",
    "netwright.errors",
]

INTRODUCTION = """\
# Reference

Everything on this page keeps working in every later release. Whatever is not on it is private.
`nw` is `netwright`, and a path is a `str` or an `os.PathLike`.
"""


def public_members() -> dict[str, dict[str, object]]:
    """Return each module's public classes and functions, but for those of an earlier module."""
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        members = {name: getattr(module, name) for name in module.__all__}
        found[module.__name__] = {
            name: member
            for name, member in members.items()
            if not inspect.ismodule(member) and member not in seen
        }
        seen.update(members.values())
    return found


def reference_text() -> str:
    parts = [INTRODUCTION]
    for module, members in public_members().items():
        parts.append(f"## {module}\n")
        for name, member in members.items():
            parts += _describe(f"{module.replace('netwright', 'nw')}.{name}", member)
    parts.append("## Command line\n")
    command = typer.main.get_command(app)
    context = command.context_class(command, info_name="netwright", terminal_width=100)
    parts.append(f"```text\n{command.get_help(context)}\n```\n")
    for name, action in command.commands.items():
        page = action.get_help(action.context_class(action, info_name=name, parent=context))
        parts.append(f"### netwright {name}\n\n```text\n{page}\n```\n")
    return "\n".join(parts)


def _describe(name: str, member: object) -> Iterator[str]:
    yield f"### {name}\n"
    if not (inspect.isclass(member) and issubclass(member, Exception)):
        yield f"```text\n{name}{_signature(member)}\n```\n"
    yield f"{_docstring(member)}\n"
    if inspect.isclass(member):
        for attribute, value in _own_attributes(member).items():
            is_property = isinstance(value, property | functools.cached_property)
            if is_property or inspect.isroutine(value):
                value = getattr(member, attribute)
                call = "" if is_property else _signature(value)
                yield f"#### `{member.__name__}.{attribute}{call}`\n\n{_docstring(value)}\n"


def _own_attributes(cls: type) -> dict[str, object]:
    """Return the documented public attributes that netwright defines, not torch or Lightning."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("netwright")]
    return {
        name: value
        for base in ours
        for name, value in vars(base).items()
        if not name.startswith("_") and value.__doc__
    }


def _signature(member: object) -> str:
    signature = inspect.signature(member)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _docstring(member: object) -> str:
    """Return it as Markdown, with its sections of arguments as lists, and examples fenced."""
    pieces = re.split(r"(^ *>>> .*(?:\n.+)*)", inspect.getdoc(member), flags=re.M)
    return "".join(
        f"```pycon\n{textwrap.dedent(piece)}\n```" if number % 2 else _prose(piece)
        for number, piece in enumerate(pieces)
    )


def _prose(text: str) -> str:
    text = re.sub(r"^    (\S+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^Args:\n", "", text.replace("\n        ", "\n  "), flags=re.M)
    return re.sub(r"^(Attributes|Raises):$", r"\1:\n", text, flags=re.M)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference_text(), encoding="utf-8")
