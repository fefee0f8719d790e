"""Released commands, flags, variables and keys stay. A new one must be in the docs."""

import dataclasses
import re
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.cli.main import app
from shadowloop.server.config.root import Config

ROOT = Path(__file__).parents[3]
COMMANDS = (ROOT / "docs/reference/cli.md").read_text()
VARIABLES = (ROOT / "docs/reference/environment.md").read_text()
COMMON = {"--store", "--config"}
# These go from a process of ours to the ones that it starts.
INTERNAL = {"SHADOWLOOP_DEMO_MODELS", "SHADOWLOOP_SERVICE", "SHADOWLOOP_WORKER"}


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: {
            flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")
        }
        for name, command in commands.items()
    }


def variables():
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    return set(re.findall(r"SHADOWLOOP_[A-Z_]*[A-Z]\b", sources)) - INTERNAL


def kafka_variables():
    return {field.name.upper() for field in dataclasses.fields(KafkaSettings)}


def tables(kind=Config, path="toml"):
    """Each table's path and keys. Names that the user chooses are left out of the path."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        keys = {
            key: field.annotation for key, field in kind.model_fields.items() if not field.exclude
        }
    elif dataclasses.is_dataclass(kind) and kind.__module__.startswith("shadowloop"):
        keys = {field.name: field.type for field in dataclasses.fields(kind)}
    else:
        return {
            k: v for argument in typing.get_args(kind) for k, v in tables(argument, path).items()
        }
    found = {path: set(keys)}
    for key in keys.keys() - {"tolerances"}:  # those are typed as amounts, not as tables
        found |= tables(keys[key], f"{path}.{key}")
    return found


def names():
    return {**flags(), "variables": variables(), "kafka": kafka_variables(), **tables()}


def test_no_promised_name_is_gone():
    current = names()
    for line in Path(__file__).with_name("promised_names.txt").read_text().splitlines():
        place, *promised = line.replace(":", "").split()
        assert current[place] >= set(promised), place


def test_each_command_takes_the_common_flags_and_has_the_rest_in_the_reference():
    for name, own in flags().items():
        section = COMMANDS.split(f"\n## {name}\n")[1].split("\n## ")[0]
        assert own == COMMON | set(re.findall(r"^\| `(--[a-z-]+)`", section, re.M)), name


def test_each_variable_and_key_is_in_the_docs():
    docs = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    assert {name for name in variables() if name not in VARIABLES} == set()
    keys = kafka_variables().union(*tables().values())
    assert keys <= set(re.findall(r"\w+", docs))
