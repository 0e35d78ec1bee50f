"""The manual's code runs, its links lead somewhere, and it covers the whole API."""

import inspect
import pathlib
import re
import warnings

import pytest

import autoprec

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = {name: getattr(autoprec, name) for name in autoprec.__all__ if name != "flags"} | {
    f"flags.{name}": getattr(autoprec.flags, name) for name in autoprec.flags.__all__
}


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with warnings.catch_warnings():
        warnings.simplefilter("error", autoprec.AutocastWarning)
        for block in blocks(page):
            padding = "\n" * block.string.count("\n", 0, block.start(1))  # For true line numbers.
            exec(compile(padding + block[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_is_documented(name):
    item = PUBLIC[name]
    assert ">>>" in item.__doc__
    row = re.search(
        rf"^\| `{name}(\((.*?)\))?` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert row
    if item is not autoprec.AutocastWarning:
        assert re.findall(r"\w+", row[2]) == list(inspect.signature(item).parameters)


def test_nothing_else_is_public():
    assert {name for name in vars(autoprec) if not name.startswith("_")} == set(autoprec.__all__)
