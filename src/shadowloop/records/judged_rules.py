"""The assertions that a judge model applies."""

from shadowloop.records.config_table import Table


class JudgedRules(Table):
    @property
    def definition(self) -> str:
        """A digest of what decides the findings."""
        return ""
