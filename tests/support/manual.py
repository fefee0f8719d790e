"""The README and the pages under docs/, and the examples in them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def examples(language, holding=""):
    found = [
        Example(page.relative_to(ROOT).as_posix(), token.map[0] + 1, token.content)
        for page in PAGES
        for token in tokens(page)
        if token.type == "fence" and token.info == language and holding in token.content
    ]
    assert found, f"the manual has no {language} example with {holding!r}"
    return found
