"""A candidate: a model that is asked each step, or a whole agent that is given each turn."""

from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import orjson
from pydantic import Field, JsonValue, field_validator, model_validator

from shadowloop.records.config_table import Address, FunctionName
from shadowloop.records.endpoints import OF_THE_QUESTION, EndpointKeys
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import Judge
from shadowloop.records.runs import Mode
from shadowloop.records.samples import SampleKeys

AS_RECORDED = "as recorded"  # the control's model: whichever each step used

_FOR_AGENTS = {"revision", "live_reads", "stand_ins", "max_steps", "max_cost_usd"}
# The keys that only some kinds of candidate take, by the key that gives the kind.
_KEYS = {
    "model": {"base_url", "api", "api_key_env", "system_prompt", "parameters", "drop_parameters"}
    | {"only_nodes", "only_models", "retries"},
    "entry": {"python", "allow", "env", "unconfined"} | _FOR_AGENTS,
    "url": {"api_key_env"} | _FOR_AGENTS,
}
_DECIDING = set(_KEYS).union(*_KEYS.values()) - {"api_key_env", "retries", "unconfined"}
_OF_THE_ENDPOINT = {"base_url", "api", "api_key_env", "concurrency", "timeout_s", "retries"}


class Candidate(SampleKeys, EndpointKeys):
    system_prompt: str | None = None
    only_nodes: tuple[str, ...] = ()
    only_models: tuple[str, ...] = ()
    draws: int = Field(default=5, ge=1, le=10)

    entry: FunctionName | None = None
    url: Address | None = None
    python: str | None = None
    allow: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    unconfined: bool = False
    revision: str | None = None
    live_reads: tuple[str, ...] = ()
    stand_ins: dict[str, JsonValue] = {}
    max_steps: int = Field(default=100, ge=1)
    max_cost_usd: float = Field(default=2.0, gt=0)

    folder: Path = Field(default=Path(), exclude=True)  # where the entry's module is looked for
    code: str = Field(default="", exclude=True)  # a digest of that module, if it was found

    @model_validator(mode="before")
    @classmethod
    def _a_turn_is_heavier_than_a_step(cls, table: object) -> object:
        if isinstance(table, dict) and table.keys() & {"entry", "url"}:
            return {"concurrency": 4, "timeout_s": 120, **table}
        return table

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        kinds = [kind for kind in _KEYS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError('give one of "model" (step mode), "entry" or "url" (run mode)')
        foreign = self.model_fields_set & set().union(*_KEYS.values()) - _KEYS[kinds[0]]
        if foreign:
            raise ValueError(f'"{min(foreign)}" does not go with "{kinds[0]}"')
        return self

    @field_validator("parameters")
    @classmethod
    def _not_the_question(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in OF_THE_QUESTION:
            if name in parameters:
                raise ValueError(f'"{name}" is set by the mirror and cannot be a parameter')
        return parameters

    @field_validator("allow")
    @classmethod
    def _hosts_and_ports(cls, allow: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_host_and_port(each.strip()) for each in allow)

    @property
    def mode(self) -> Mode:
        return "step" if self.model else "run"

    @property
    def default_control(self) -> "Candidate | None":
        """Each step's recorded model, asked at this candidate's endpoint. Run mode has none."""
        return Candidate(**self._recorded_model_keys()) if self.mode == "step" else None

    @property
    def default_judge(self) -> Judge | None:
        """The model of the default control, as a judge that spends this candidate's budget."""
        if self.mode == "run":
            return None
        return Judge(**self._recorded_model_keys(), budget_usd_per_day=self.budget_usd_per_day)

    def _recorded_model_keys(self) -> dict[str, Any]:
        # Any other dropped parameter is one that the candidate's own model refuses.
        dropped = ("store",) if "store" in self.drop_parameters else ()
        endpoint = self.model_dump(include=_OF_THE_ENDPOINT)
        return {"model": AS_RECORDED, "drop_parameters": dropped, **endpoint}

    @property
    def definition(self) -> str:
        """A digest of what decides the answers. Editing any of it starts a new test.

        It ends with that of the entry's code. Where the code is not at hand, it is a prefix.
        """
        # Less the defaults, so that a key which a later release adds restarts nobody's test.
        chosen = self.model_dump(include=_DECIDING, exclude_defaults=True)
        return derive_id(orjson.dumps(chosen, option=orjson.OPT_SORT_KEYS)) + self.code[:8]


def _host_and_port(written: str) -> str:
    address = urlsplit(written if "://" in written else f"//{written}")
    host, port = address.hostname, address.port or {"http": 80, "https": 443}.get(address.scheme)
    if not host or not port or not written.isprintable() or set(host) & set("* "):
        raise ValueError(
            f'write one host and its port, as in "api.openai.com:443", not "{written}"'
        )
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
