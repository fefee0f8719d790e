"""The settings of the assertions that read what an agent said and passed to its tools."""

from shadowloop.records.config_table import Table


class ContentRules(Table):
    pass
