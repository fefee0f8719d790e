"""A candidate that the options of `shadow` describe, and that no configuration has.

Its answers are stored under its name like any other's, which is all that the gate and the pages
need. The same options give the same name, so the same command goes on where it stopped. Its table
is kept in `candidates/`, so that the name alone does too.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import orjson
from pydantic import ValidationError

from shadowloop.formats.values import leaves
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, listed
from shadowloop.records.prices import table_name
from shadowloop.records.tables import explain
from shadowloop.server.analytics.notes import no_such_agent, usual_model
from shadowloop.server.analytics.queries import Queries, Row, rows, with_tables, with_views
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.providers import OPENAI, default_provider
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.shadowing.experiments import CONTROL
from shadowloop.server.storage.state_files import read_state, write_state

_SQL = Queries("shadowloop.server.shadowing")
_RESERVED_NAMES = (CONTROL, "human", "unversioned")
_MAX_NAME_LENGTH = 60


class AdHocCandidate(NamedTuple):
    """A candidate's name, and a warehouse whose configuration has it."""

    name: str
    warehouse: Warehouse
    table: Mapping[str, Any]
    """The keys of its table. It is empty if the configuration's file has the candidate."""


def only_agent(warehouse: Warehouse) -> str:
    """Return the store's one agent. Raises `InputError` if it has none, or several."""
    known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
    agents: list[str] = sorted({row["agent"] for row in known})
    if len(agents) != 1:
        found = f"has the agents {listed(agents[:20])}" if agents else "has no finished runs yet"
        raise InputError(f"the store {found}; name one with --agent")
    return agents[0]


def add_candidate(
    warehouse: Warehouse,
    agent: str,
    table: Mapping[str, Any],
    *,
    name: str | None,
    prompt_name: str | None,
) -> AdHocCandidate:
    """Return the candidate that has these keys of a candidate's table.

    Args:
        name: Its name. The default is made of its model's name and `prompt_name`.
        prompt_name: A word for its prompt, if it has one of its own.
    """
    stored = with_tables(
        warehouse,
        ["pair_summaries", "conversations"],
        lambda tables: _SQL.rows(tables, "names", agent=agent),
    )
    if not stored:
        known = with_views(warehouse, lambda connection: rows(connection, "known_versions"))
        raise InputError(no_such_agent(agent, known))
    if not table.keys() & {"model", "base_url"}:
        table = {**table, **_recorded_provider(warehouse, agent, table.get("api"))}
    try:
        candidate = Candidate.model_validate(table)
    except ValidationError as error:
        raise InputError(f"the options describe no candidate: {explain(error)}") from None

    def is_free(name: str) -> bool:
        return _is_free(name, candidate, stored, warehouse.config.agent(agent).candidates)

    if name is None:
        words = [table.get("model", "").rpartition("/")[2], prompt_name]
        name = re.sub(r"[^\w.]+", "-", "-".join(filter(None, words)))[:_MAX_NAME_LENGTH].strip("-")
        name = name if is_free(name) else f"{name}-{candidate.definition[:6]}".lstrip("-")
    if not is_free(name):
        raise InputError(
            f'"{name}" already names a version of "{agent}", or a candidate with other settings; '
            "give another name with --candidate, or none"
        )
    configured = warehouse.config.agent(agent).candidates.get(name)
    if configured:  # Its table was kept, and may since have got a key, a sample or a budget.
        given = table.keys() & {"api_key_env", "budget_usd_per_day", "discard_varying_prompts"}
        candidate = configured.model_copy(update={key: table[key] for key in given})
    known_to = with_candidate(warehouse, agent, name, candidate)
    return AdHocCandidate(name, known_to, {} if configured else table)


def save_table(agent: str, candidate: AdHocCandidate) -> None:
    """Store a candidate's table for `load_table`. One that may hold a secret is stored empty."""
    table, mask = candidate.table, masker_for(candidate.warehouse.config.privacy).text
    texts = [str(value) for _, value in leaves(orjson.dumps(table).decode())]
    address = urlsplit(table.get("base_url", ""))
    has_secret = address.query or address.username or any(mask(text) != text for text in texts)
    content = orjson.dumps({} if has_secret else table)
    write_state(candidate.warehouse.store.backend, _file(agent, candidate.name), content)


def load_table(
    warehouse: Warehouse, agent: str, name: str, settings: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Return the table that `shadow` last used under this name, with `settings`, or else None."""
    again = "Run `shadow` with the options that first described it."
    table: dict[str, Any] | None = read_state(
        warehouse.store.backend, _file(agent, name), orjson.loads, again
    )
    if table is None:
        return None
    if not table:
        raise InputError(f'"{name}" was not stored, since it may hold a secret. {again}')
    # Whoever can write to the store must not choose which variable is sent to which address.
    if "api_key_env" in table and "api_key_env" not in settings:
        raise InputError(f'"{name}" was tried with a key of its own, so give --api-key-env again')
    return {**table, **settings}


def _file(agent: str, name: str) -> str:
    return f"candidates/{derive_id(agent, name)}.json"


def with_candidate(warehouse: Warehouse, agent: str, name: str, candidate: Candidate) -> Warehouse:
    """Return the same tables, under a configuration in which the options set this candidate."""
    config, settings = warehouse.config, warehouse.config.agent(agent)
    candidate = candidate.model_copy(update={"is_from_options": True})
    settings = settings.model_copy(update={"candidates": {**settings.candidates, name: candidate}})
    config = config.model_copy(update={"agents": {**config.agents, agent: settings}})
    return Warehouse(warehouse.store, config, warehouse.cluster)


def _recorded_provider(warehouse: Warehouse, agent: str, api: str | None) -> dict[str, str]:
    """Return the address of the provider whose model the reference asks most, unless OpenAI's."""
    if (model := usual_model(warehouse, agent)) is None:
        raise InputError(f'the model of "{agent}" was not recorded; give one with --model')
    provider = default_provider(api, model)
    return {} if provider is OPENAI else {"base_url": provider.url}


def _is_free(
    name: str, candidate: Candidate, stored: list[Row], configured: Mapping[str, Candidate]
) -> bool:
    """Return whether the gate would take this name to mean this candidate, and no other."""
    if name in configured:
        return configured[name].definition == candidate.definition
    newest = next(
        (row["definition"] for row in stored if row["name"] == name), candidate.definition
    )
    return bool(name) and name not in _RESERVED_NAMES and newest == candidate.definition


def as_toml(agent: str, name: str, table: Mapping[str, Any]) -> str:
    """Return a candidate's table as the configuration's file would have it."""
    lines = (f"{key} = {_toml_value(value)}" for key, value in table.items())
    return "\n".join((table_name("agents", agent, "candidates", name), *lines))


def _toml_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_toml_value, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml_value(item)}' for key, item in value.items())} }}"
    # JSON's escapes are also TOML's. What a terminal would not show as it is gets one too.
    written = orjson.dumps(value).decode()
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in written)
