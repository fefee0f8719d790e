"""Readers of the fields in a text: JSON, Python and JavaScript literals, YAML, XML and tables.

They do not validate, since the text may be truncated or stand in the middle of prose. Each goes
through the text once and records where every value is, so that it can be replaced in place.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shadowloop.rules.masking.commands import argument_roles
from shadowloop.rules.masking.names import FieldRole, role_of, roles_in_list, roles_in_mapping

_Form = Literal["quoted", "bare", "key", "prose"]

# A token is a string (which truncation may have left open), a literal, a bracket, or prose to the
# end.
_JSON_TOKEN = re.compile(
    r'"(?P<string>(?:[^"\\]++|\\.?)*+)(?:"(?P<colon>\s*+:)?)?'
    r"|(?P<literal>-?(?:\d[\d.]*+(?:[eE][+-]?\d+)?|Infinity)|true|false|null|NaN)(?=\s*+(?:[,\]}]|$))"
    r"|(?!\[masked:)[{}\[\]]|(?P<prose>[^\s,].*)",
    re.DOTALL,
)

# A string ends at a quote with as many backslashes as the one that opened it.
QUOTED = (
    r"""(?<!\\)(?P<quote>\\{0,15}+["'])"""
    r"""(?P<quoted>(?:[^\\"'\n]++|(?!(?P=quote))(?:\\++["']?|["']))*+)"""
)
_LITERAL_START = re.compile(
    r"""[\[{(](?!masked:)(?=(?:\s|\\+n){0,40}+(?:[\[{(]|b?\\*["']|\w+(?:[=:(]|, \w+=)))"""
)
_LITERAL_TOKEN = re.compile(
    rf"(?:[bu]?{QUOTED}(?P=quote)?|\\++[nrt]?|(?P<bare>\[masked:[\w:-]+\]|[^\s\\\"'\[\]{{}}(),:=]++))"
    r"(?P<assigned> ?(?:=>|[:=]))?|(?P<bracket>[\[\]{}(),])"
)
_MAX_STRING_DEPTH = 4

# In a repr, a line ends at an escape.
_LINE = re.compile(r"(?:[^\r\n\\]++|\\++(?![rn]))++|(?P<escape>\\++[rn])")
_YAML_LINE = re.compile(
    r"""(?P<indent>[ \t]*+)(?P<dash>- ++)?(?:["']?(?P<key>[\w./-]++)["']?:(?: ++|$))?"""
)
_YAML_QUOTED = re.compile(QUOTED)
_BLOCK = re.compile(r"[|>][+-]?")

_TAG = re.compile(
    r"<(?P<closing>/)?(?:[\w.-]++:)?(?P<name>[A-Za-z_][\w.-]*+)(?P<attributes>\s[^<>]*+|/)?>"
)
_XML_ATTRIBUTE = re.compile(rf"(?<![\w.-])(?P<name>[\w.-]++) ?= ?{QUOTED}(?P=quote)")
_XML_TEXT = re.compile(r"(?:\s|\\+n)*+(?:<!\[CDATA\[(?P<data>.*)\]\]>\s*|(?P<text>[^<]*))", re.S)
_MAX_UNCLOSED_TAGS = 8

_COLUMN = r""" *+"?[A-Za-z_][\w.-]{0,40}+(?: [\w#]{1,12}+)?"? *+"""
_HEADER = re.compile(rf"\|?{_COLUMN}(?P<separator>[,;|\t]){_COLUMN}(?:\1{_COLUMN})*+\|?")
_RULER = re.compile(r"[\s|:+=-]+")
_CELLS = {mark: re.compile(rf'(?:"[^"]*+"|[^{mark}])*+[{mark}]?') for mark in ",;|\t"}


@dataclass(slots=True)
class FieldNode:
    """A value with its `text` and position, or a list or mapping with its `children`."""

    key: str = ""
    """The name of the field that holds it. It is empty for an item of a list."""
    text: str | None = None
    start: int = 0
    end: int = 0
    form: _Form = "quoted"
    children: list["FieldNode"] | None = None
    is_closed: bool = False
    """Whether the container's closing bracket is in the text."""


class _TreeBuilder:
    """Builds nodes from brackets that need not match."""

    def __init__(self) -> None:
        self.top: list[FieldNode] = []
        self.open: list[FieldNode] = []
        self._outside = FieldNode(children=[])
        self.top.append(self._outside)

    def add(self, node: FieldNode) -> None:
        children = (self.open[-1] if self.open else self._outside).children
        assert children is not None
        children.append(node)

    def begin(self, key: str) -> None:
        node = FieldNode(key, children=[])
        self.add(node)
        self.open.append(node)

    def close(self) -> None:
        if self.open:
            self.open.pop().is_closed = True
        else:  # The text began inside this container, so what follows is not part of it.
            self._outside = FieldNode(children=[])
            self.top.append(self._outside)


def fields_in(text: str) -> Iterator[tuple[FieldNode, FieldRole]]:
    """Yield each value in a text that has a role, whichever format it is written in."""
    roots = list(_read_literals(text, 0, len(text)))
    if "\n" in text or "\\n" in text:
        roots += [_read_yaml(text), *_read_tables(text)]
    if "<" in text:
        roots.append(_read_xml(text))
    for root in roots:
        for node, role in with_roles(root):
            if role and node.end > node.start:
                yield node, role


def read_json(text: str) -> tuple[list[FieldNode], list[FieldNode]]:
    """Return the outermost nodes and the keys. A string's text is decoded."""
    tree, keys, key = _TreeBuilder(), [], ""
    for found in _JSON_TOKEN.finditer(text):
        kind, name, key = found.lastgroup, key, ""
        if kind == "colon":
            key = _decode(found["string"])
            keys.append(FieldNode("", key, *found.span("string"), "key"))
        elif kind == "string":
            tree.add(FieldNode(name, _decode(found[kind]), *found.span(kind)))
        elif kind:
            tree.add(
                FieldNode(name, found[0], *found.span(), "prose" if kind == "prose" else "bare")
            )
        elif found[0] in "{[":
            tree.begin(name)
        else:
            tree.close()
    return tree.top, keys


def with_roles(
    root: FieldNode, outer: FieldRole = FieldRole.NONE
) -> Iterator[tuple[FieldNode, FieldRole]]:
    """Yield every node under `root`, and `root` itself, with its role. They come in no order."""
    pending = [(root, outer)]
    while pending:
        node, role = pending.pop()
        yield node, role
        if not node.children:
            continue
        keys, texts = (
            [child.key for child in node.children],
            [child.text for child in node.children],
        )
        if any(keys):
            if "columns" in keys:
                _name_cells(node.children)
            roles = roles_in_mapping(role, keys, texts)
        else:
            roles = item_roles(role, node.key, texts)
        pending += zip(node.children, roles, strict=True)


def item_roles(outer: FieldRole, name: str, texts: Sequence[str | None]) -> list[FieldRole]:
    """Return the role of each item of a list, which may be a pair or a command's arguments."""
    roles = roles_in_list(outer, name, texts)
    for index, role in argument_roles(texts):
        roles[index] = role
    return roles


def _name_cells(table: Sequence[FieldNode]) -> None:
    """Give the cells of a query's result the names of their columns."""
    parts = {part.key: part.children or [] for part in table}
    names = [column.text or "" for column in parts["columns"]]
    for row in parts.get("rows") or parts.get("data") or parts.get("values") or ():
        for cell, name in zip(row.children or (), names, strict=False):
            cell.key = cell.key or name


def _decode(inside_quotes: str) -> str:
    if "\\" not in inside_quotes:
        return inside_quotes
    try:
        decoded: str = json.loads(f'"{inside_quotes}"', strict=False)
    except ValueError:
        return inside_quotes
    return decoded


def _read_literals(text: str, start: int, end: int, depth: int = 0) -> Iterator[FieldNode]:
    """Yield what stands in brackets, such as a repr or JSON in prose, also inside its strings."""
    while opening := _LITERAL_START.search(text, start, end):
        tree, start = _TreeBuilder(), end
        key = "auth" if text.endswith("Auth", 0, opening.start()) else ""
        for found in _LITERAL_TOKEN.finditer(text, opening.start(), end):
            bracket, group = found["bracket"], "quoted" if found["quote"] else "bare"
            if bracket == ",":
                key = ""
            elif bracket and bracket in "[{(":
                tree.begin(key)
                key = ""
            elif bracket:
                tree.close()
                if not tree.open:
                    start = found.end()
                    break
            elif found[group] is None:
                continue
            elif found["assigned"]:
                key = found[group]
            elif group == "quoted":
                tree.add(FieldNode(key, found[group], *found.span(group)))
                key = ""
                if depth < _MAX_STRING_DEPTH:
                    yield from _read_literals(text, *found.span(group), depth + 1)
            elif found[group][0].isalpha() and text.startswith("(", found.end()):
                # A class such as `SecretStr` holds the value. A function only computes it.
                key = key if found[group][0].isupper() else ""
                key = "auth" if found[group].endswith("Auth") else key
            else:
                # A word without digits is a variable, so it has a text but no place to mask.
                is_variable = key != "value" and not any(map(str.isdecimal, found[group]))
                span = (0, 0) if is_variable else found.span()
                tree.add(FieldNode(key, found[group], *span, "bare"))
                key = ""
        yield from tree.top


def _lines(text: str) -> Iterator[tuple[int, int]]:
    return (line.span() for line in _LINE.finditer(text) if not line["escape"])


def _read_yaml(text: str) -> FieldNode:
    """Return the keys and list items of the text, nested by their indentation."""
    root = FieldNode(children=[])
    parents: list[tuple[float, FieldNode]] = [(-1, root)]
    block: tuple[int, FieldNode] | None = None

    def add(indent: float, node: FieldNode) -> None:
        while parents[-1][0] >= indent:
            parents.pop()
        siblings = parents[-1][1].children
        assert siblings is not None
        siblings.append(node)
        if node.children is not None:
            parents.append((indent, node))

    for start, end in _lines(text):
        line = _YAML_LINE.match(text, start, end)
        assert line is not None
        indent, key = len(line["indent"]), line["key"] or ""
        if block and indent > block[0]:
            node = block[1]
            node.start, node.end = node.start or start + indent, end
            node.text = ""
            continue
        block = None
        value = _yaml_value(text, key, line.end(), end)
        if line["dash"] and key:
            # The items of a list may stand as far left as its key.
            add(indent + 0.5, FieldNode(children=[]))
            indent += len(line["dash"])
        if key and value.form == "bare" and _BLOCK.fullmatch(value.text or ""):
            block = indent, FieldNode(key)
            add(indent, block[1])
        elif key:
            add(indent, value if value.text else FieldNode(key, children=[]))
        elif value.text:
            add(indent + 0.5 * bool(line["dash"]), value)
    return root


def _yaml_value(text: str, key: str, start: int, end: int) -> FieldNode:
    if quoted := _YAML_QUOTED.match(text, start, end):
        return FieldNode(key, quoted["quoted"], *quoted.span("quoted"))
    value = text[start:end].partition(" #")[0].rstrip()
    if value.endswith(("')", '")', "'}", '"}', "',", '",', "']", '"]')):  # The end of a repr.
        value = value[:-2]
    return FieldNode(key, value, start, start + len(value), "bare")


def _read_xml(text: str) -> FieldNode:
    """Return the elements of the text. An attribute is a child, and so is text beside one."""
    tree, last_end = _TreeBuilder(), 0
    names: list[str] = []
    for tag in _TAG.finditer(text):
        name, before, last_end = tag["name"], last_end, tag.end()
        if not tag["closing"]:
            # It gets its name when it closes, since `<password>` alone is a placeholder.
            tree.begin("")
            for attribute in _XML_ATTRIBUTE.finditer(text, tag.end("name"), tag.end()):
                tree.add(
                    FieldNode(attribute["name"], attribute["quoted"], *attribute.span("quoted"))
                )
            if tag[0].endswith("/>"):
                tree.open.pop().key = name
            else:
                names.append(name)
        elif name in names[-_MAX_UNCLOSED_TAGS:]:
            while names.pop() != name:
                tree.close()
            node = tree.open.pop()
            node.key = name
            if inside := _XML_TEXT.fullmatch(text, before, tag.start()):
                _add_text(node, inside)
            siblings = (tree.open or tree.top)[-1].children or []
            if name == "string" and len(siblings) > 1 and siblings[-2].key == "key":
                node.key = siblings[-2].text or name  # A property list.
    return tree.top[0]


def _add_text(element: FieldNode, inside: re.Match[str]) -> None:
    group = inside.lastgroup or 0
    value, start = inside[group].rstrip(), inside.start(group)
    if value and element.children:
        element.children.append(FieldNode("text", value, start, start + len(value)))
    elif value:
        element.text, element.start, element.end = value, start, start + len(value)


def _read_tables(text: str) -> Iterator[FieldNode]:
    """Yield each row of CSV, or of a table with bars, in which a column's name has a role."""
    columns: list[str] = []
    separator = ""
    for start, end in _lines(text):
        if columns and _RULER.fullmatch(text, start, end):
            continue
        cells = _cells(text, start, end, separator) if columns else []
        if cells and len(cells) == len(columns):
            for cell, column in zip(cells, columns, strict=True):
                cell.key = column
            yield FieldNode(children=cells)
            continue
        columns = []
        if header := _HEADER.fullmatch(text, start, end):
            separator = header["separator"]
            names = [cell.text or "" for cell in _cells(text, start, end, separator)]
            is_pair = any(name.lower() == "value" for name in names)
            columns = names if is_pair or any(map(role_of, names)) else []


def _cells(text: str, start: int, end: int, separator: str) -> list[FieldNode]:
    cells = []
    for found in _CELLS[separator].finditer(text, start, end):
        if found[0] or text[end - 1] == separator:
            value = found[0].removesuffix(separator).strip(' "`')
            begin = found.start() + found[0].find(value)
            cells.append(FieldNode("", value, begin, begin + len(value), "bare"))
    return cells
