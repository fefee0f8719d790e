"""The README and the pages under docs/, and the examples in them."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    text: str
    heading: str = ""

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def examples(language, holding=""):
    found = []
    for page in PAGES:
        name, heading = page.relative_to(ROOT).as_posix(), ""
        for token, following in pairwise([*tokens(page), None]):
            if token.type == "heading_open":
                heading = following.content
            elif token.type == "fence" and token.info == language and holding in token.content:
                found.append(Example(name, token.map[0] + 1, token.content, heading))
    assert found, f"the manual has no {language} example with {holding!r}"
    return found
