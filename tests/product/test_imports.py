"""Imports go one way, enter a package by its door, and cost nothing until a name is used."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import netwright

SOURCE = Path(netwright.__file__).parent
DIRECTLY_BELOW = {
    "_io": set(),
    "_onnx": {"_io"},
    "parallel": set(),
    "archive": {"_io"},
    "store": {"archive"},
    "_state": {"parallel"},
    "checkpoint": {"store", "_state"},
    "check": {"checkpoint"},
    "data": {"parallel", "_io"},
    "embedding": {"parallel"},
    "graph": {"_onnx"},
    "caffe2": {"graph"},
    "exporter": {"graph", "caffe2"},
    "integrations": {"checkpoint", "data", "exporter"},
    "cli": {"integrations", "embedding", "check"},
    "_private": set(),
}
OPEN_TO_ALL = {"errors", "_collector", "_extras", "_records", "_warmup", "_wording"}
TOP = "the top level"  # it loads each package on first use, which keeps --help quick
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
    if path.parent != SOURCE or path.stem not in ("__init__", "__main__")
}


def below(package):
    return {package}.union(*map(below, DIRECTLY_BELOW[package]))


def imports(module):
    """Yield our modules that one imports anywhere: also in a function, or for types alone."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, _, name = (prefix + alias.name).partition(".")
                if top == "netwright" and name != "__version__":
                    yield name if name in MODULES else name.rpartition(".")[0] or TOP


def test_every_package_has_a_place_in_the_order():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(DIRECTLY_BELOW)


@pytest.mark.parametrize("package", DIRECTLY_BELOW)
def test_imports_go_one_way_and_through_doors(package):
    allowed = OPEN_TO_ALL | ({TOP} if package == "cli" else set())
    for other in below(package) | {"_private"}:
        is_open = other in (package, "_io", "_onnx", "_private")
        allowed |= {name for name in MODULES if is_open and name.partition(".")[0] == other}
        allowed |= {other, f"{other}._internal"}
        if other == "integrations":  # each framework has a public module of its own
            allowed |= {"integrations.lightning", "integrations.transformers"}
    inside = [module for module in MODULES if module.partition(".")[0] == package]
    assert [(m, name) for m in inside for name in imports(m) if name not in allowed] == []


def test_no_imports_form_a_circle():
    graph = {module: set(imports(module)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == {*MODULES, TOP}


@pytest.mark.parametrize("door", [name for name in MODULES if name.endswith("._internal")])
def test_a_door_is_narrow_and_defines_nothing(door):
    tree = ast.parse(MODULES[door].read_text(encoding="utf-8"))
    defined = [n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    assert defined == []
    imported = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert sum(len(node.names) for node in imported) <= 12


def test_no_folder_is_crowded():
    folders = Counter(path.parent for path in MODULES.values() if path.stem != "__init__")
    assert [folder.name for folder, count in folders.items() if count > 16] == []


def test_stores_need_no_torch():
    assert "torch" not in python("import sys, netwright.store._internal; print(*sys.modules)")


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_package_and_the_command_load_nothing_heavy():
    loaded = python("import sys, netwright, netwright.cli; print(*sys.modules)")
    assert not {"torch", "onnx", "onnxruntime", "numpy"} & set(loaded)


def test_every_name_imports_without_what_only_posix_has():
    """Dependencies load first: they have their own builds for other systems."""
    names = python(
        "import mmap, os, signal, sys\n"
        "import numba, onnx_ir, onnxruntime, psutil, torch._dynamo, torch.distributed.checkpoint\n"
        "sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'pwd', 'termios', 'triton']))\n"
        "for module, prefixes in [\n"
        "    (os, ('fork', 'register_at_fork', 'pread', 'pwrite', 'readv', 'writev', 'posix_',\n"
        "          'sysconf', 'sched_', 'fdatasync', 'getuid', 'O_DIRECT')),\n"
        "    (signal, ('SIGKILL', 'SIGHUP', 'SIGUSR', 'SIGCHLD', 'pthread_')),\n"
        "    (mmap, ('MADV_', 'MAP_', 'PROT_')),\n"
        "]:\n"
        "    for name in dir(module):\n"
        "        if name.startswith(prefixes):\n"
        "            delattr(module, name)\n"
        "from netwright import *\n"
        "print(*dir())"
    )
    assert set(netwright.__all__) <= set(names)
