"""Runs the Python blocks of every page, in order, and follows every link."""

import ast
import asyncio
import inspect
import re
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each block's code, padded to its line on the page, and whether it can run."""
    text = page.read_text()
    for found in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, found.start(2)) + found[2]
        yield compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), not found[1]


# The tutorial needs a provider, which tests/manual gives it.
WITH_CODE = [p for p in PAGES if BLOCK.search(p.read_text()) and p.name != "tutorial.md"]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with asyncio.Runner() as runner:
        for code, runs in blocks(page):
            if runs and inspect.iscoroutine(outcome := eval(code, vars(module))):
                runner.run(outcome)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (CHECKOUT / "docs/README.md").read_text())
    assert {*listed, "README.md", "CHANGELOG.md"} == {page.name for page in PAGES}
