"""A suite's folder, which holds `suite.json` and a reviewable JSON file for each case."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from shadowloop.formats.values import parse_json
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.tables import explain
from shadowloop.server.facts.suites import Manifest, Suite, SuiteCase
from shadowloop.server.storage.local import draft_of

_ON_ONE_LINE = ("arguments", "result", "context", "labels", "tolerated")
_ONE_ITEM_PER_LINE = ("tools", "writes", "order")

MANIFEST, CASES = "suite.json", "cases"
_FORMAT = Manifest.model_fields["format"].default
_MAX_FILE_BYTES = 64 * 2**20

T = TypeVar("T", bound=BaseModel)


def read_suite(folder: Path) -> Suite:
    """Return a suite with the cases of both splits, in the order of their ids."""
    agent, cases = read_manifest(folder).agent, read_cases(folder)
    if not cases:
        raise InputError(f"{folder / CASES} holds no case; each is a .json file there")
    return Suite(folder.resolve().name, agent, cases)


def read_manifest(folder: Path) -> Manifest:
    """Return a folder's `suite.json`, or raise `InputError` if it is missing or invalid."""
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"there is no suite at {folder}, which would hold {MANIFEST}; "
            "`shadowloop suite` draws one"
        )
    return _read(folder / MANIFEST, Manifest)


def read_cases(folder: Path) -> tuple[SuiteCase, ...]:
    """Return a folder's cases in the order of their ids.

    A case without an id takes its file's name.
    """
    found: dict[str, tuple[Path, SuiteCase]] = {}
    for path in sorted((folder / CASES).rglob("*")):
        if path.suffix.lower() != ".json" or path.name.startswith("."):
            continue
        case = _read(path, SuiteCase, id=path.stem)
        if case.id in found:
            raise InputError(f'{path}: the id "{case.id}" is also that of {found[case.id][0]}')
        found[case.id] = path, case
    return tuple(found[name][1] for name in sorted(found))


def refuse_if_taken(folder: Path) -> None:
    """Raise `InputError` unless the folder is new or empty."""
    if (folder / MANIFEST).exists():
        raise InputError(
            f"{folder} holds a suite already; add to it with --refresh, "
            "or delete it to draw a new one"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is not a suite, and not an empty folder; name another")


def add_cases(folder: Path, cases: Iterable[SuiteCase], manifest: Manifest) -> None:
    """Write cases that have no file yet, and then the manifest.

    The manifest comes last, so that after a crash it never claims cases that were not written.
    """
    (folder / CASES).mkdir(parents=True, exist_ok=True)
    for case in cases:
        path = folder / CASES / _file_name(case.id)
        if not path.exists():
            _write(path, _case_text(case))
    _write(folder / MANIFEST, manifest.model_dump_json(indent=2, exclude_none=True) + "\n")


def _case_text(case: SuiteCase) -> str:
    """Return the text of a case's file.

    The split and all criteria are explicit, since people edit them.
    """
    table = case.model_dump(mode="json", exclude_defaults=True)
    criteria = case.criteria.model_dump(mode="json") | table.get("criteria", {})
    table |= {"split": case.split, "criteria": criteria}
    if case.instructions and "\n" in case.instructions:
        table["instructions"] = case.instructions.split("\n")
    return (
        _format_value({key: table[key] for key in SuiteCase.model_fields if key in table}, "", "")
        + "\n"
    )


def _format_value(value: Any, key: str, indent: str) -> str:
    """Return a value as indented JSON, in which some keys are kept compact for readable diffs."""
    if key == "result" and isinstance(value, str):
        parsed = parse_json(value)
        is_read_back = isinstance(parsed, (dict, list)) and _format_line(parsed) == value
        return value if is_read_back else _format_line(value)
    if key in _ON_ONE_LINE or not value or not isinstance(value, (dict, list)):
        return _format_line(value)
    inner = indent + "  "
    if isinstance(value, dict):
        items = [
            f"{_format_line(name)}: {_format_value(item, name, inner)}"
            for name, item in value.items()
        ]
    else:
        is_flat = key in _ONE_ITEM_PER_LINE
        items = [
            _format_line(item) if is_flat else _format_value(item, "", inner) for item in value
        ]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"


def _format_line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _file_name(case_id: str) -> str:
    """Return a file name that is safe on any file system, even one that ignores letter case."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", case_id.lower()).strip("-")[:60]
    is_device = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", plain)
    if plain == case_id and not is_device:
        return f"{plain}.json"
    return f"{plain or 'case'}-{derive_id(case_id)[:8]}.json"


def _write(path: Path, text: str) -> None:
    draft_of(path).write_text(text, encoding="utf-8", errors="replace", newline="\n")
    draft_of(path).replace(path)


def _read(path: Path, record: type[T], **defaults: str) -> T:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path}: a suite's file may have {_MAX_FILE_BYTES >> 20} MiB at most")
        table = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        json.dumps(
            table, ensure_ascii=False, allow_nan=False
        ).encode()  # The store needs this to work.
        _refuse_later_format(table)
        return record.model_validate(defaults | table if isinstance(table, dict) else table)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        place = f"{path} line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON: {error.msg}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _refuse_later_format(table: object) -> None:
    """Raise an error for a newer format, before its unknown keys can cause a more confusing one."""
    found = table.get("format") if isinstance(table, dict) else None
    if isinstance(found, int) and found > _FORMAT:
        raise ValueError(
            f"it has format {found}, and this release reads format {_FORMAT}; upgrade shadowloop"
        )


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject an object with a duplicate key, which would silently undo an edit."""
    table = dict(pairs)
    if len(table) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{key}" stands twice in one object')
    return table
