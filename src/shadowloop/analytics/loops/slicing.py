"""What the figures are sliced by, as people type it."""

from dataclasses import dataclass

from shadowloop.records.errors import InputError

MOST_SLICES = 12
_LABEL = "label:"


@dataclass(frozen=True)
class Slicing:
    by: str = "version"

    def __post_init__(self) -> None:
        if self.by not in ("version", "model") and not self.label:
            raise InputError(
                f'cannot slice by "{self.by}": write version, model or label:NAME, '
                "such as label:tenant"
            )

    @property
    def label(self) -> str | None:
        return self.by.removeprefix(_LABEL) if self.by.startswith(_LABEL) else None

    @property
    def noun(self) -> str:
        return self.label or self.by

    @property
    def label_pointer(self) -> str | None:
        """A JSON pointer, in which dots and quotes mean nothing."""
        return self.label and "/" + self.label.replace("~", "~0").replace("/", "~1")
