"""The table `replay` of an agent."""

from shadowloop.records.config_table import Table
from shadowloop.records.fault_settings import FaultSettings
from shadowloop.records.load_settings import LoadSettings
from shadowloop.records.score_settings import ScoreSettings
from shadowloop.records.stress_settings import StressSettings


class ReplaySettings(Table):
    faults: FaultSettings = FaultSettings()
    stress: StressSettings = StressSettings()
    load: LoadSettings = LoadSettings()
    scores: ScoreSettings = ScoreSettings()
