"""Each public class and function has an example in its docstring, and every example runs."""

import doctest
import importlib
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import netwright as nw

SOURCE = Path(nw.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


def test_each_public_name_has_an_example():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_reference.py"))
    public = maker["public_members"]()
    del public["netwright.errors"]
    assert not [
        f"{module}.{name}"
        for module, members in public.items()
        for name, member in members.items()
        if ">>> " not in inspect.getdoc(member)
        and not (inspect.isclass(member) and issubclass(member, Exception))
    ]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_run(module, tmp_path, monkeypatch):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner, names = doctest.DocTestRunner(optionflags=flags), {"nw": nw, "np": np, "torch": torch}
    for test in doctest.DocTestFinder().find(importlib.import_module(module), extraglobs=names):
        (tmp_path / test.name).mkdir()
        monkeypatch.chdir(tmp_path / test.name)
        runner.run(test)
    assert runner.tries
    assert not runner.failures
