"""Other libraries' private names stand in `_private/` alone, and each is still where it was."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import netwright
from netwright import _private

SOURCE = Path(netwright.__file__).parent
FOUND = pkgutil.walk_packages(_private.__path__, "netwright._private.")
WRAPPERS = [module.name for module in FOUND if not module.ispkg]
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}
# Python's documentation lists these, and `_typeshed` is for type checkers alone.
PUBLIC = {"_asdict", "_exit", "_field_defaults", "_fields", "_make", "_replace", "_typeshed"}


def is_there(place):
    module, _, path = place.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, path.split(".")):
        if not hasattr(found, name):
            return inspect.isclass(found) and is_set_on_instances(found, name)
        found = getattr(found, name)
    return True


def is_set_on_instances(cls, name):
    modules = {inspect.getmodule(base) for base in cls.__mro__}
    texts = (inspect.getsource(m) for m in modules if getattr(m, "__file__", "").endswith(".py"))
    return any(re.search(rf"\b{name}\b", text) for text in texts)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_no_release_has_moved_a_private_name(wrapper):
    names = importlib.import_module(wrapper).NAMES
    assert [place for place in names if not is_there(place)] == []


def is_private(name):
    is_ours = name.startswith("_netwright")
    return name.startswith("_") and not (name.endswith("__") or name in PUBLIC or is_ours)


def our_names():
    names = {path.stem for path in SOURCE.rglob("*")}
    for path, tree in TREES.items():
        for node in ast.walk(tree) if not path.is_relative_to(SOURCE / "_private") else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                names.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr if ast.unparse(node.value) in ("self", "cls") else "")
    return names


def mentions(node):
    if isinstance(node, ast.Attribute):
        return [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom):
        paths = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        return [part for p in paths if not p.startswith("netwright") for part in p.split(".")]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        return [str(name.value) for name in node.args[1:2] if isinstance(name, ast.Constant)]
    return []


def test_the_rest_of_the_source_names_none():
    ours = our_names()
    found = {
        f"{path.relative_to(SOURCE)}: {name}"
        for path, tree in TREES.items()
        if not path.is_relative_to(SOURCE / "_private")
        for node in ast.walk(tree)
        for name in mentions(node)
        if is_private(name) and name not in ours
    }
    assert sorted(found) == []


def test_the_source_mocks_nothing_and_only_two_places_look_into_frames():
    def using(pattern):
        paths = (path for path in TREES if re.search(pattern, path.read_text(encoding="utf-8")))
        return [path.relative_to(SOURCE).as_posix() for path in paths]

    assert using(r"\bunittest\b") == []
    prying = using(r"_getframe|currentframe|inspect\.stack|gc\.get_(objects|referrers)|f_back")
    assert [path for path in prying if not path.startswith(("check/", "checkpoint/_omis"))] == []
