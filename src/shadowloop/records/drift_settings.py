"""What an agent's recent traffic is compared with, and how large a change matters."""

from shadowloop.records.config_table import Table


class DriftSettings(Table):
    pass
