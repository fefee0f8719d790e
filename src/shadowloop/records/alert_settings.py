"""When an alert fires, and where it goes."""

from shadowloop.records.config_table import Table


class AlertSettings(Table):
    pass
