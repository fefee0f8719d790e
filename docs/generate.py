"""Write the reference pages for Python, the commands and the configuration from the code.

Run `uv run python docs/generate.py` after you edit a public docstring, a command's help or a
configuration key. A test fails while the pages are out of date.
"""

import ast
import dataclasses
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

import shadowloop as sl
from shadowloop import testing
from shadowloop.records.limits import Limits
from shadowloop.server.cli.main import app
from shadowloop.server.config.root import Config
from shadowloop.server.report.frames import Frames

FOLDER = Path(__file__).parent / "reference"
PINNED_NAMES = Path(__file__).parents[1] / "tests" / "public_names.txt"
NOTICE = "<!-- Written by docs/generate.py. Edit the code's docstrings, and run that script. -->"
COMMON_FLAGS = ("--store", "--config")
# The fields of these classes are described once, under these headings of the configuration page.
CONFIGURED_TOO = {
    sl.Confirmation: "assertions.confirmation",
    sl.Fault: "replay.faults.named",
    sl.Order: "assertions.order",
    sl.Price: "prices",
    sl.Privacy: "privacy",
}

PYTHON_INTRO = """\
# Python

These names, with the members that the manual describes, are the public interface. Other modules
and members may change in any release. `sl` stands for `import shadowloop as sl`. `sl.open` and
`shadowloop.testing` need the full package, and the rest needs only `shadowloop-sdk`."""

CLI_INTRO = """\
# Commands

Every command takes these two options:

| option | default | meaning |
| --- | --- | --- |
| `--store` | `.shadowloop` | The store's folder, or `s3://bucket/prefix` |
| `--config` | `shadowloop.toml`, if it exists | The [configuration](configuration.md) |

Data goes to standard output, and progress to standard error. Exit code 2 means a mistake in the
usage or the input. The commands work while `serve` runs, except `assemble --rebuild`, and a second
`demo` or `serve` with no roles on the same folder."""

CONFIGURATION_INTRO = r"""# Configuration

This page lists every key of `shadowloop.toml`. An unknown key is an error. `serve` reads the file
when it starts. Settings apply to stored runs too: change `read_tools`, and the views change.

```toml
[agents."*"]
read_tools = ["get_*", "search_*"]
error_pattern = "^Error"

[agents.support]
handoff_tools = ["transfer_to_human_agents"]

[agents.support.candidates.local]
model = "qwen3"
base_url = "http://localhost:8080/v1"
parameters = { temperature = 0 }

[prices."ft:*"]
input = 3.00
output = 12.00
```

`[agents."*"]` holds defaults for every agent. An agent's own tables are merged into them key by
key, and its lists replace theirs. The demo's agent, `demo-support`, has built-in settings instead,
which a table of that name replaces. Where Python takes `None` to switch a limit off, write `false`.

Your own prices are in US dollars for a million tokens, under a model's name or a glob. The first
match counts. A changed price applies to recorded runs, but a shadow keeps the cost that it had. A
candidate needs exactly one of `model`, `entry` and `url`. An entry's `env` is by default
`OPENAI_API_KEY` or `ANTHROPIC_API_KEY`, if its `allow` names that provider.

## Patterns

Regular expressions, here and in the SDK, are [RE2's](https://github.com/google/re2/wiki/Syntax), so
a search takes time in proportion to the text. Look-ahead, look-behind and back-references are
refused. `\w`, `\d`, `\s` and `\b` know only ASCII, so write `\pL` for a letter of any language. `$`
is the very end of the text."""


def table(header: str, rows: list[tuple[str, ...]]) -> str:
    names = header.split()
    lines = [names, ["---"] * len(names), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def sections(documented: object) -> dict[str, str]:
    """Split a Google-style docstring into its sections. The opening text is under ""."""
    opening, *rest = re.split(r"^([A-Z]\w+):\n", inspect.getdoc(documented) or "", flags=re.M)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def entries(section: str) -> dict[str, str]:
    """Return the description of each name in a section such as `Args`."""
    return dict(re.findall(r"^([*\w, ]+): (.*(?:\n .*)*)", section, flags=re.M))


def field_docs(cls: type) -> dict[str, str]:
    """Return each field's description, from its own docstring or from that of its class."""
    docs: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        if not owner.__module__.startswith("shadowloop"):
            continue
        parts = sections(owner)
        docs |= entries(parts.get("Args", "")) | entries(parts.get("Attributes", ""))
        [definition] = ast.parse(inspect.getsource(owner)).body
        for field, following in pairwise(definition.body):
            match field, following:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = text
    return docs


def python_entry(title: str, name: str, value: Any, pinned: list[str]) -> Iterator[str]:
    """Describe one public name, with the signature and the members that are pinned for it."""
    yield f"## {title}"
    yield from (f"`{line}`" for line in pinned if line.startswith(f"{name}(") and ")." not in line)
    for heading, body in sections(value).items():
        if heading in ("Args", "Attributes"):
            rows = [(f"`{key}`", text) for key, text in entries(body).items()]
            if value is sl.Breaker:
                yield "The limits are the keys of [`breaker`](configuration.md#breaker)."
                rows = [row for row in rows if row[0].strip("`") not in keys_of(Limits)]
            yield table(f"{'argument' if heading == 'Args' else 'attribute'} meaning", rows)
        elif heading != "Example":  # The guides have examples that the tests run.
            yield f"**{heading}:** {' '.join(body.split())}" if heading else body
    if value in CONFIGURED_TOO:
        title = CONFIGURED_TOO[value]
        yield f"It takes the keys of [`{title}`](configuration.md#{title.replace('.', '')})."
    rows = []
    if value is sl.Turn:
        rows = [(f"`{field}`", text) for field, text in field_docs(value).items()]
    for member in (line.partition(".")[2] for line in pinned if line.startswith(f"{name}.")):
        attribute = member.partition("(")[0]
        text = field_docs(value).get(attribute) or sections(getattr(value, attribute, None))[""]
        rows.append((f"`{member}`", text))
    if rows:
        yield table("member meaning", rows)


def python_page() -> Iterator[str]:
    yield PYTHON_INTRO
    pinned = PINNED_NAMES.read_text(encoding="utf-8").splitlines()
    for name in sorted(sl.__all__, key=lambda name: (name[0].isupper(), name)):
        yield from python_entry(f"sl.{name}", name, getattr(sl, name), pinned)
        if name == "open":
            yield from python_entry("What sl.open returns", "open()", Frames, pinned)
    for name in testing.__all__:
        yield from python_entry(f"shadowloop.testing.{name}", name, getattr(testing, name), pinned)


def default_cell(value: object) -> str:
    """Write a default as it would stand in the configuration, or nothing if it is empty."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_plain = isinstance(value, (str, int, float, tuple)) and value not in ("", ())
    return f"`{json.dumps(value)}`" if is_plain else ""


def cli_page() -> Iterator[str]:
    yield CLI_INTRO
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        yield f"## {name}"
        yield inspect.cleandoc(command.help)
        rows = []
        for parameter in command.params:
            flag = parameter.opts[0]
            if flag not in COMMON_FLAGS:
                default = "required" if parameter.required else ""
                if parameter.default is not None and parameter.default is not False:
                    default = f"`{parameter.default}`"
                shown = flag if flag.startswith("-") else flag.upper()
                rows.append((f"`{shown}`", default, parameter.help or ""))
        if rows:
            yield table("option default meaning", rows)


def keys_of(cls: Any) -> dict[str, tuple[Any, str]]:
    """Return the type and the default of each key of a pydantic model or a dataclass."""
    if issubclass(cls, BaseModel):
        return {
            key: (
                field.annotation,
                "required" if field.is_required() else default_cell(field.default),
            )
            for key, field in cls.model_fields.items()
            if not field.exclude
        }
    hints, missing = typing.get_type_hints(cls), dataclasses.MISSING
    return {
        field.name: (
            hints[field.name],
            "required"
            if field.default is missing and field.default_factory is missing
            else default_cell(field.default),
        )
        for field in dataclasses.fields(cls)
    }


@cache
def key_rows(cls: type) -> dict[str, tuple[str, ...]]:
    docs = field_docs(sl.Breaker if cls is Limits else cls)
    return {
        key: (f"`{key}`", default, docs.get(key, "")) for key, (_, default) in keys_of(cls).items()
    }


def nested_table(annotation: Any, path: str) -> tuple[type, str] | None:
    """Return the class of the table that a key holds, with the table's path."""
    is_class = isinstance(annotation, type) and annotation.__module__.startswith("shadowloop")
    if is_class and (issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation)):
        return annotation, path
    if typing.get_origin(annotation) is dict:
        path += ".NAME"
    found = (nested_table(argument, path) for argument in typing.get_args(annotation))
    return next(filter(None, found), None)


def config_tables(cls: type, path: str, described: dict[type, str]) -> Iterator[str]:
    """Describe a table and those inside it. Keys that an earlier table has are only named."""
    if path:
        title = re.sub(r"^agents\.NAME\.|\.NAME", "", path)
        yield f"{'###' if '.' in title else '##'} {title}"
        if cls in described:
            yield f"`[{path}]` takes the keys of `{described[cls]}`."
            return
        rows, shared_keys = dict(key_rows(cls)), []
        for earlier, earlier_title in described.items():
            shared = [key for key in rows if key_rows(earlier).get(key) == rows[key]]
            if len(shared) > 2:
                names = ", ".join(rows.pop(key)[0] for key in shared)
                shared_keys.append(f"{names} as in `{earlier_title}`")
        yield f"`[{path}]` takes {'; '.join(shared_keys)}." if shared_keys else f"`[{path}]`"
        described[cls] = title
        if rows:
            yield table("key default meaning", list(rows.values()))
    for key, (annotation, _) in keys_of(cls).items():
        nested = nested_table(annotation, f"{path}.{key}".lstrip("."))
        # A tolerance is written as an amount, and `for_agent` repeats its own rule.
        if nested and key not in ("tolerances", "for_agent"):
            yield from config_tables(*nested, described)


def pages() -> dict[Path, str]:
    """Return the text of each generated page."""
    blocks = {
        "python.md": python_page(),
        "cli.md": cli_page(),
        "configuration.md": [CONFIGURATION_INTRO, *config_tables(Config, "", {})],
    }
    return {FOLDER / name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
