"""The table of the assertions that read what an agent said and passed to its tools."""

from shadowloop.records.config import Agent
from shadowloop.rules.assertions.bad_arguments import BadArgumentsCheck
from shadowloop.rules.assertions.check import Check
from shadowloop.rules.assertions.false_success import FalseSuccessCheck
from shadowloop.rules.assertions.lost_fact import LostFactCheck
from shadowloop.rules.assertions.personal_data import PersonalDataCheck
from shadowloop.rules.assertions.promise import PromiseCheck
from shadowloop.rules.assertions.repeated_write import RepeatedWriteCheck
from shadowloop.rules.assertions.unknown_identifier import UnknownIdentifierCheck


def content_checks(agent: Agent) -> list[Check]:
    rules = agent.assertions
    table = (
        (rules.false_success, FalseSuccessCheck),
        (rules.unknown_identifier, UnknownIdentifierCheck),
        (rules.lost_fact, LostFactCheck),
        (rules.repeated_write, RepeatedWriteCheck),
        (rules.personal_data, PersonalDataCheck),
        (rules.bad_arguments, BadArgumentsCheck),
    )
    return [*map(PromiseCheck, rules.promise), *(check(agent) for is_on, check in table if is_on)]
