"""What a benchmark yields, and the row that shows it beside its target."""

from dataclasses import KW_ONLY, dataclass

_LAYOUT = "{:<58} {:>10} {:>10} {:>8} {:>8}  {}"
HEADING = _LAYOUT.format("", "measured", "against", "ratio", "target", "").rstrip()


@dataclass(frozen=True)
class Figure:
    """The label ends in the unit. With `against`, a target is for the ratio to that."""

    label: str
    value: float
    _: KW_ONLY
    against: float | None = None
    at_least: float | None = None
    at_most: float | None = None

    @property
    def judged(self) -> float:
        return self.value if self.against is None else self.value / self.against

    @property
    def is_met(self) -> bool | None:
        """None where there is no target."""
        if self.at_least is not None:
            return self.judged >= self.at_least
        return None if self.at_most is None else self.judged <= self.at_most

    def __str__(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return _LAYOUT.format(
            f"  {self.label}",
            _rounded(self.value),
            "" if self.against is None else _rounded(self.against),
            "" if self.against is None else _rounded(self.judged),
            "".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None),
            {True: "met", False: "MISSED", None: ""}[self.is_met],
        ).rstrip()


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
