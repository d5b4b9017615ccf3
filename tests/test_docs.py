"""Every Python block in the README and the manual runs. The blocks of a page share their names."""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "recipes/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
WITH_CODE = [page for page in PAGES if page.exists() and BLOCK.search(page.read_text("utf-8"))]


def relative(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", WITH_CODE, ids=relative)
def test_examples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(re.sub(r"\W", "_", relative(page)))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()  # dynamo remembers the functions that it gave up on in other tests.
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), vars(module))


def anchors(page):
    """The names that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name}-{n}" if n else name for name, n in zip(names, repeats, strict=True)]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [page for page in PAGES if page.exists()], ids=relative)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose)
    assert [link for link in links if not leads_somewhere(page, link)] == []
