"""Notices edits of `shadowloop.toml` and of the code that it names, and says when one is whole.

The file is polled by its path, which works alike for a rename, a swapped symlink and a network
disk. No reader can tell a file that was saved in part from one that was meant so. An edit must
therefore stand unchanged for a time, which is longer where a mistake would cost more.
"""

import logging
import re
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from shadowloop.formats.values import fields
from shadowloop.records.errors import InputError
from shadowloop.server.config.file import DEFAULT_PATH, load_config, read_config
from shadowloop.server.config.root import Config, flatten_keys
from shadowloop.server.config.user_code import forget_modules, source_files

log = logging.getLogger(__name__)

SETTLE_S = 1.0
CUT_SHORT_S = 10.0
IRREVERSIBLE_S = 30.0
"""How long an edit must stand if it could store what was masked, or delete what was kept."""

_RESCAN_S = 10.0
_FUNCTION = re.compile(r"""["']\s*(\w+(?:\.\w+)*:\w+(?:\.\w+)*)\s*["']""")


class _Snapshot(NamedTuple):
    text: str | None
    """None where the file cannot be read."""
    problem: str | None
    code: tuple[object, ...]


class ConfigWatch:
    """Follows a configuration file, which need not exist yet.

    Make it before the file is first loaded, so that no edit falls between the two.
    """

    def __init__(self, path: Path | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.path = path or DEFAULT_PATH
        self._clock = clock
        self._files: set[Path] = set()
        self._scanned_s = clock()
        self._applied = self._seen = self._snapshot(rescan=True)
        self._seen_s = clock()
        self._edit: tuple[Config, float] | None = None
        self._is_handled = True

    @property
    def description(self) -> str:
        if self._applied.text is None:
            return f"there is no {self.path.absolute()} yet, so no candidates and no alert channels"
        return f"the configuration {self.path.absolute()}"

    def poll(self, current: Config) -> Config | None:
        """Return an edit that is due, once. Raises `InputError` for a bad edit, also once.

        It returns `current` itself where an edit was taken back.
        """
        self._look()
        stood_s = self._clock() - self._seen_s
        if self._is_handled or stood_s < SETTLE_S:
            return None
        if self._seen == self._applied:
            self._is_handled = True
            return current
        if self._edit is None:
            self._is_handled = True
            config = self._load()
            if self._look():  # What was loaded may be from the middle of a later edit.
                return None
            wait_s, why = _caution(self._applied.text or "", self._seen.text or "", current, config)
            if why:
                log.info(
                    "%s %s, so it is applied once it has stood for %g s", self.path, why, wait_s
                )
            self._edit, self._is_handled = (config, wait_s), False
        config, wait_s = self._edit
        if stood_s < wait_s:
            return None
        self._edit, self._is_handled = None, True
        return config

    def accept(self) -> None:
        """Record that the edit which `poll` returned is now in force."""
        self._applied = self._seen

    def retry(self) -> None:
        """Let `poll` return the same edit again."""
        self._is_handled = False

    def _look(self) -> bool:
        """Read the files' state, and return whether it has changed."""
        rescan = self._clock() - self._scanned_s > _RESCAN_S
        if self._snapshot(rescan=rescan) == self._seen:
            return False
        self._seen, self._seen_s = self._snapshot(rescan=True), self._clock()
        self._edit, self._is_handled = None, False
        return True

    def _load(self) -> Config:
        if self._seen.problem:
            raise InputError(self._seen.problem)
        if not (self._seen.text or "").strip() and (self._applied.text or "").strip():
            raise InputError(
                f"{self.path}: it is empty; to have the defaults, leave a comment in it"
            )
        forget_modules(self.path.absolute().parent, self._files)
        return load_config(self.path)

    def _snapshot(self, *, rescan: bool) -> _Snapshot:
        try:
            text = read_config(self.path)
        except InputError as error:
            return _Snapshot(None, str(error), ())
        if rescan:
            folder, names = self.path.absolute().parent, set(_FUNCTION.findall(text))
            self._files = {file for name in names for file in source_files(folder, name)}
            self._scanned_s = self._clock()
        return _Snapshot(text, None, tuple(_versions(sorted(self._files))))


def _versions(files: list[Path]) -> Iterator[object]:
    for file in files:
        with suppress(OSError):
            status = file.stat()
            yield file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _caution(old_text: str, new_text: str, old: Config, new: Config) -> tuple[float, str | None]:
    """Return how long an edit must stand, and why if that is longer than usual."""
    if (new.store.keep or timedelta.max) < (old.store.keep or timedelta.max):
        return IRREVERSIBLE_S, "keeps conversations for a shorter time"
    if old.privacy != new.privacy and _privacy_keys(old_text) - _privacy_keys(new_text):
        return IRREVERSIBLE_S, "lacks a key that [privacy] had"
    before, after = _lines(old_text), _lines(new_text)
    ends_early = not after or any(line.startswith(after[-1]) for line in before)
    if before and before[-1] not in after and ends_early:
        return CUT_SHORT_S, "ends earlier than it did"
    return SETTLE_S, None


def _privacy_keys(text: str) -> set[str]:
    try:
        return set(flatten_keys(dict(fields(tomllib.loads(text).get("privacy")))))
    except tomllib.TOMLDecodeError:  # It was being saved as the server started.
        return set()


def _lines(text: str) -> list[str]:
    lines = map(str.strip, text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]
