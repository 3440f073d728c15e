"""The manual agrees with the product, and stays short."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tools import options_table

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md")]


def anchors(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    titles = (tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_table_of_options_is_up_to_date():
    page = options_table.PAGE.read_text("utf-8")
    assert "--max-size SIZE" in page
    assert options_table.with_table(page) == page, "run `python -m tools.options_table`"


def test_the_manual_is_short():
    words = sum(len(page.read_text("utf-8").split()) for page in MANUAL)
    assert len(MANUAL) <= 14
    assert words <= 12_000
