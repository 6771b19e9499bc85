"""Runs each page's Python blocks in order. Those with a name after `python` have tests of their own."""

import dataclasses
import re
from contextlib import chdir

import pytest

import kitlib as kit
from tests.support import ROOT

README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))


def execute(page, names):
    text = page.read_text()
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    for block in blocks:
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)
    return len(blocks)


@pytest.fixture(scope="module")
def readme(tmp_path_factory):
    """The names that the README's example leaves, on which the other pages build."""
    names = {}
    with chdir(folder := tmp_path_factory.mktemp("readme")):
        execute(README, names)
        for name in ("train", "test"):
            names[name] = kit.open_records(folder / "records" / name)
    return names | {"data": folder / names["data"]}


@pytest.mark.slow
@pytest.mark.program
def test_the_readmes_example_ends_in_a_submission(readme):
    assert len((readme["data"].parent / "submission.csv").read_text().splitlines()) == len(readme["test"]) + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python\n" in page.read_text()], ids=lambda page: page.name
)
@pytest.mark.program
def test_the_examples_run(page, readme, tmp_path):
    with chdir(tmp_path):
        assert execute(page, dict(readme)) == page.read_text().count("```python\n")


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []


def test_every_setting_is_described():
    text = (ROOT / "docs/settings.md").read_text()
    names = [field.name for settings in (kit.Config, kit.Augment) for field in dataclasses.fields(settings)]
    assert [name for name in names if f"`{name}`" not in text] == []
