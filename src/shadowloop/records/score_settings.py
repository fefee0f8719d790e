"""How a replay's scores are weighed, and what they are held to."""

from shadowloop.records.config_table import Table


class ScoreSettings(Table):
    pass
