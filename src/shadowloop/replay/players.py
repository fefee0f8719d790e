"""Who plays a candidate's turns."""

from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Config
from shadowloop.replay.model_loop import ModelLoop
from shadowloop.replay.scenarios import Player
from shadowloop.shadow.hosts import Hosts
from shadowloop.shadow.service import Service


def player_for(candidate: Candidate, config: Config) -> Player:
    """Raises `InputError` for a candidate that cannot be run as configured."""
    if candidate.model:
        return ModelLoop(candidate, config)
    return Hosts(candidate) if candidate.entry else Service(candidate)
