"""The `[store]` table, and the fixed limits on what the server accepts."""

import re
from datetime import timedelta

from pydantic import Field, field_validator

from shadowloop.records.settings import read_duration
from shadowloop.records.tables import ConfigTable

_MIN_KEEP, _MAX_KEEP = timedelta(hours=1), timedelta(days=36_500)
# "84m", meant as months and read as minutes, would empty the store.
_MONTHS_OR_YEARS = re.compile(r"[\d.\s]+(m|mo\w*|y\w*)\s*", re.IGNORECASE)
# So would "1.095d", where the point separates thousands.
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}[.,]\d{3}\D*")
_ADVICE = 'write an hour or more with its unit, as in "12h", "30d" or "26w"'


class StoreSettings(ConfigTable):
    """The `[store]` table."""

    keep: timedelta | None = None
    """How long to keep conversations, as a duration of at least an hour: "12h", "30d" or "26w".

    Without it, nothing expires.
    """

    max_spans_per_second: int = Field(default=100_000, ge=1)
    """The most spans that each process accepts in a second. Senders past it are told to retry."""

    @field_validator("keep", mode="before")
    @classmethod
    def _parse_keep(cls, value: object) -> timedelta:
        if _MONTHS_OR_YEARS.fullmatch(str(value)):
            raise ValueError(f"{_ADVICE}, and months or years as days")
        if _THOUSANDS.fullmatch(str(value)):
            raise ValueError(f"{_ADVICE}, and thousands with no point or comma")
        length = read_duration(value) if isinstance(value, str) else None
        if length is None or not _MIN_KEEP <= length <= _MAX_KEEP:
            raise ValueError(_ADVICE)
        return length


MIB = 2**20

MAX_REQUEST_BYTES = 64 * MIB
"""The size limit of a request, after decompression."""

MAX_REQUEST_SPANS = 50_000
MAX_REQUEST_JSON_VALUES = 2_000_000
MAX_SPAN_BYTES = 32 * MIB
MAX_SPAN_FIELDS = 1_000_000
MAX_ENVELOPE_BYTES = 256 * 2**10
"""The size limit of a resource together with its instrumentation scope."""

MAX_DECIDED_BYTES = 16 * MIB
"""The size limit of all the operators' actions in one request."""

MAX_BYTES_IN_FLIGHT = 96 * MIB

MAX_DOCUMENT_BYTES = 256 * MIB
"""The size limit of a line, a JSON document or a CSV file that `import` reads."""

MAX_DOCUMENT_JSON_VALUES = 20_000_000
MAX_CONFIG_BYTES = MIB

MAX_OF_A_TRACE = {"span": 50_000, "log": 200_000}
MAX_MESSAGES = 50_000
"""The most messages in one transcript."""

MAX_CONVERSATION_TRACES = 1_000
MAX_AGENTS = 1_000
LONGEST_AGENT_NAME = 200

OTHER = "(other)"
"""The name that replaces all names past a cardinality limit."""

# These reasons in the `rejections` table count runs, and those runs are still kept.
TOO_MANY_TRACES = (
    f"in no conversation, as theirs had reached the limit of {MAX_CONVERSATION_TRACES:,} traces; "
    "give each chat its own conversation id"
)
TOO_MANY_AGENTS = (
    f'under the agent "{OTHER}", past the limit of {MAX_AGENTS:,} agents or of '
    f"{LONGEST_AGENT_NAME} characters in a name; keep ids out of agents' names, or give an agent "
    "a table in the configuration"
)
