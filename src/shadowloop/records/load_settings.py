"""How many conversations a replay holds at once, and how large they are."""

from shadowloop.records.config_table import Table


class LoadSettings(Table):
    pass
