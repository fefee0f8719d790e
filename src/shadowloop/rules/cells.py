"""Read the cells of a spreadsheet as the values of a tool's arguments."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from dateutil import parser as date_parser

from shadowloop.rules.arguments import parse_json

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY)"
_AMOUNT = re.compile(
    rf"(?P<sign>[-+(]?)\s*{_CURRENCY}?\s*(?P<minus>-?)(?P<digits>\d[\d.,'\s]{{0,40}}?)"
    rf"\s*{_CURRENCY}?\)?"
)
_DECIMAL_POINT = re.compile(r"(?:\d+|[1-9]\d{0,2}(?:,\d\d)*(?:[,'\s]\d{3})+)(?:\.\d+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "0"), False
)
_WHOLE_DATE = re.compile(r"\w{1,9}\W{1,2}\w{1,9}\W{1,2}\d{1,4}(?:[\sT].{1,30})?|\w+, .{6,40}")
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_LIST_SEPARATOR = re.compile(r"\s*[,;|\n]\s*")


def numbers_in(cell: str) -> tuple[Decimal | None, Decimal | None]:
    """Return the number in a cell if it has a decimal point, and if it has a decimal comma.

    Each is None where the cell cannot be read that way. `$1,200.50` has only the first.
    """
    found = _AMOUNT.fullmatch(unicodedata.normalize("NFKC", cell))
    if found is None:
        return None, None
    sign = "-" if found["sign"] in ("-", "(") or found["minus"] else ""

    def read(digits: str) -> Decimal | None:
        is_valid = _DECIMAL_POINT.fullmatch(digits)
        return Decimal(sign + re.sub(r"[^\d.]", "", digits)) if is_valid else None

    return read(found["digits"]), read(found["digits"].translate(_SWAP_MARKS))


def with_decimal_point(cell: str) -> str:
    """Return a number that was written with a decimal comma, with its marks swapped."""
    return cell.translate(_SWAP_MARKS)


def cell_value(cell: str, examples: Sequence[Any]) -> Any:
    """Return the value in a cell, given the values that the agent gave for the same argument.

    A cell that is another spelling of an example gives that example. Any other cell is read as
    the type of the examples, so that `00123` stays text for an id and `$20.00` becomes a number.
    """
    if cell in examples:
        return cell
    values = [_as_type_of(example, cell) for example in examples if example is not None]
    return next((value for value in values if value in examples), values[0] if values else cell)


def _as_type_of(example: Any, cell: str) -> Any:
    if isinstance(example, bool):
        return _TRUTH.get(cell.lower(), cell)
    if isinstance(example, int | float):
        number = _number(cell)
        return cell if number is None else parse_json(f"{number:f}")
    if isinstance(example, str):
        return example if _is_same_amount(cell, example) or _is_same_date(cell, example) else cell
    with suppress(json.JSONDecodeError):
        if isinstance(value := parse_json(cell), type(example)):
            return value
    if isinstance(example, list):
        return [cell_value(item, example) for item in _LIST_SEPARATOR.split(cell)]
    return cell


def _number(cell: str) -> Decimal | None:
    return next((number for number in numbers_in(cell) if number is not None), None)


def _is_same_amount(cell: str, text: str) -> bool:
    """Tools often take money as text, such as "20.50"."""
    return re.fullmatch(r"-?\d+\.\d\d", text) is not None and _number(cell) == Decimal(text)


def _is_same_date(cell: str, text: str) -> bool:
    """Return whether `text` is an ISO date or time, and the cell a spelling of it."""
    if re.fullmatch(r"\d{5}", cell):  # A spreadsheet's count of days, saved without its format.
        return text == str(_SPREADSHEET_EPOCH + timedelta(int(cell)))
    if not _WHOLE_DATE.fullmatch(cell):
        return False
    orders = (False,) if cell[:4].isdigit() else (False, True)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        for day_first in orders:
            read = date_parser.parse(cell, dayfirst=day_first)
            if read.replace(tzinfo=read.tzinfo or moment.tzinfo) == moment:
                return True
    return False
