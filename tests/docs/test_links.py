import re

import pytest

from tests.support.manual import PAGES, ROOT, tokens


def links(page):
    """Those within the project, as a file and a heading."""
    for token in (inner for block in tokens(page) for inner in block.children or ()):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            file, _, heading = target.partition("#")
            yield (page.parent / file).resolve() if file else page, heading


def anchors(page):
    parts = tokens(page)
    titles = (parts[at + 1].content for at, part in enumerate(parts) if part.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_leads_somewhere(page):
    broken = [
        f"{file.name}#{heading}"
        for file, heading in links(page)
        if not file.exists() or (heading and heading not in anchors(file))
    ]

    assert broken == []


def test_every_page_is_within_two_clicks_of_the_readme():
    near = {file for file, _ in links(ROOT / "README.md") if file in PAGES}
    further = {file for page in near for file, _ in links(page)}

    assert set(PAGES[1:]) - near - further == set()
