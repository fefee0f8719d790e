"""What a format of file is, and the values that it reads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from pydantic import ValidationError

from shadowloop.records.errors import InputError
from shadowloop.records.tables import explain
from shadowloop.server.facts.chats import Chat


class UnfinishedLine(InputError):
    """The error for a file that ends in the middle of a line."""


class Located(NamedTuple):
    """A JSON value, and its place in a file, such as "line 3"."""

    location: str
    value: Any

    @property
    def object(self) -> Mapping[str, Any]:
        """The value, which must be a JSON object."""
        if not isinstance(self.value, dict):
            raise InputError("this should be an object")
        return self.value

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put this place before the message of an `InputError` or a failed validation."""
        try:
            yield
        except ValidationError as error:
            raise InputError(f"{self.location}: {explain(error)}") from None
        except (orjson.JSONEncodeError, RecursionError):
            raise InputError(f"{self.location}: the values are nested more than 250 deep") from None
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None


@dataclass(frozen=True)
class FileFormat:
    """One shape of file.

    A file's values are its lines, or its one document. The entries of a list count as values,
    unless they are messages.
    """

    name: str
    """What users call it, for the message that lists the formats."""

    recognizes: Callable[[Mapping[str, Any]], bool]
    """Returns whether an object shows that its file has this format. The first few are tried."""

    read: Callable[[Iterator[Located]], Iterator[Located]]
    """Turns all of a file's values into chats, transcripts or OTLP JSON documents."""

    in_csv: bool = False
    """Whether its values may be the rows of a CSV file, in which every cell is text."""

    is_session_log: bool = False
    """Whether a program may still be writing the file, so that its last line can be unfinished."""

    link: Callable[[Chat, Path], None] | None = None
    """Gives a chat the parent that only the place of its file shows."""
