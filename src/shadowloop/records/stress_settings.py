"""How a replay varies the user's side of a case."""

from shadowloop.records.config_table import Table


class StressSettings(Table):
    pass
