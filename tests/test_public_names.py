"""The released interface. A line of `public_names.txt` may be extended, but not taken back."""

import dataclasses
import inspect
import re
from pathlib import Path

import shadowloop as sl
from shadowloop import testing
from shadowloop.records.events import ConductCall, ConductLine
from shadowloop.server.report.frames import Frames

ROOT = Path(__file__).parents[1]
PINNED = (ROOT / "tests" / "public_names.txt").read_text(encoding="utf-8").splitlines()
EXPORTED = {name: getattr(module, name) for module in (sl, testing) for name in module.__all__}
# Users are given these, and never make or import them.
GIVEN = {
    "open()": Frames,
    "stats()": type(sl.stats()),
    "a call": ConductCall,
    "a line": ConductLine,
}


def outline(value):
    """A callable's parameters and plain defaults, in words that each Python version shares."""
    if not callable(value) or value is sl.ShadowloopError:
        return ""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        is_plain = isinstance(parameter.default, (str, int, float, tuple, type(None)))
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def as_it_is(line):
    owner, _, member = re.match(r"(\w+\(\)(?=\.)|[\w ]+)(\.)?(\w+)?", line).groups()
    value = (EXPORTED | GIVEN)[owner]
    if member is None:
        return owner + outline(value)
    if dataclasses.is_dataclass(value) and member in value.__dataclass_fields__:
        return f"{owner}.{member}"
    return f"{owner}.{member}{outline(getattr(value, member))}"


def test_each_pinned_name_has_its_signature():
    assert [as_it_is(line) for line in PINNED] == PINNED


def test_no_name_is_exported_without_being_pinned():
    assert EXPORTED.keys() <= {line.partition("(")[0] for line in PINNED}


def test_each_name_and_argument_is_in_the_manual():
    manual = " ".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
    words = set(re.findall(r"\w+", manual))
    pinned = re.sub(r"=[^,)]*|\*\w+", "", " ".join(PINNED))

    assert set(re.findall(r"\w+", pinned)) - words == set()


def test_each_name_has_a_docstring():
    assert [name for name, value in EXPORTED.items() if not value.__doc__] == []
