"""Runs the manual's examples: Python blocks, and the `relay-sparse` lines of shell blocks.

A page's blocks run in order, in one namespace, in a folder that holds models/demo.tflite. A block
after the line `<!-- not run: reason -->` is left out.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from relay_sparse.frontends import table
from relay_sparse.tools import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run.*?-->\s*)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    shutil.copy(ROOT / "models/demo.tflite", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    converters = dict(table.CONVERTERS)
    yield
    table.CONVERTERS.clear()
    table.CONVERTERS.update(converters)


def run_shell(line):
    """Only commands on the demo model, or on what an example made, can run here."""
    words = shlex.split(line, comments=True)
    if words[:1] == ["mkdir"]:
        subprocess.run(line, shell=True, check=True)
    elif len(words) > 2 and words[0].endswith("relay-sparse") and Path(words[2]).exists():
        with pytest.raises(SystemExit) as stop:
            cli.main(words[1:])
        assert stop.value.code == 0, line


@every_page
@pytest.mark.usefixtures("workspace")
def test_examples(page):
    text, namespace = page.read_text(), {"__name__": "manual"}
    for block in BLOCK.finditer(text):
        skipped, language, code = block.groups()
        if language == "python" and not skipped:
            # Blank lines in front make a traceback point at the page's own line.
            padding = "\n" * text.count("\n", 0, block.start(3))
            exec(compile(padding + code, page, "exec"), namespace)
        elif language in ("sh", "bash") and not skipped:
            for line in code.replace("\\\n", " ").splitlines():
                run_shell(line)
    for name, test in namespace.items():
        if name.startswith("test_"):
            marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
            for arguments in [[value] for mark in marks for value in mark.args[1]] or [[]]:
                test(*arguments)


@every_page
def test_links(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", prose)
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
