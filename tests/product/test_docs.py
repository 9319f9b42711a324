"""The manual: its samples run, its links lead somewhere, its generated pages are current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.page import page_text
from tests.processes import finish

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

PRELUDE = """
def _shell(line):
    import shlex, subprocess, sys
    words = [sys.executable if w == "python" else w for w in shlex.split(line, comments=True)]
    result = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True)
    found_a_difference = result.returncode == 1 and " diff " in line and not result.stderr
    assert result.returncode == 0 or found_a_difference, f"{line}\\n{result.stderr}"
"""


def samples(page):
    """Return a page's Python blocks and netwright commands, in order, as one script."""
    script = ""
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            script += text
        else:
            lines = re.findall(r"^\$ (netwright .*)", text.replace("\\\n", ""), re.MULTILINE)
            script += "".join(f"_shell({line!r})\n" for line in lines)
    return script


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    script, folder = tmp_path / "samples.py", tmp_path / "empty"
    script.write_text(PRELUDE + samples(page), encoding="utf-8")
    folder.mkdir()
    finish(script, cwd=folder, fork_children=True)


def readme_output(command):
    """Return the lines that the README shows under a command."""
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(rf"^\$ ({command}.*)\n((?:[^`\n].*\n)+)", text, re.MULTILINE).groups()


@pytest.mark.soak
@pytest.mark.parametrize("command", ["netwright check", "python train.py"])
def test_the_readme_shows_what_its_commands_print(command, tmp_path):
    (tmp_path / "train.py").write_text(samples(ROOT / "README.md"), encoding="utf-8")
    line, shown = readme_output(command)
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": programs}
    assert subprocess.check_output(line.split(), cwd=tmp_path, env=environment, text=True) == shown


def test_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_the_benchmarks_page_shows_the_stored_results():
    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert page == page_text(), "run: python -m benchmarks --page"


def test_the_reference_is_current():
    """This also pins every public name, argument and flag: a change shows in the page's diff."""
    reference_text = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference_text"]
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == reference_text(), "run: python docs/make_reference.py"
