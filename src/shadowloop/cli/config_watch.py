"""Say which configuration `serve` started with, and when the file has changed since."""

import logging
from pathlib import Path

log = logging.getLogger("shadowloop")


class ConfigWatch:
    def __init__(self, named: Path | None) -> None:
        from shadowloop.ingest.config_file import DEFAULT_PATH

        self._path = (named or DEFAULT_PATH).absolute()
        self._modified_ns = self._last_modified_ns()
        self.in_use = (
            f"there is no {self._path}, so no candidates and no alert channels"
            if self._modified_ns is None
            else f"the configuration {self._path}"
        )

    def warn_if_changed(self) -> None:
        """Once for each edit."""
        before, self._modified_ns = self._modified_ns, self._last_modified_ns()
        if self._modified_ns != before:
            log.warning("%s has changed; restart `serve` to apply it", self._path)

    def _last_modified_ns(self) -> int | None:
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None
