"""Which faults a replay injects, and at what rates."""

from shadowloop.records.config_table import Table


class FaultSettings(Table):
    pass
