"""How much shadowloop takes. `docs/limits.md` says what happens past each figure."""

MIB = 2**20

MOST_REQUEST_BYTES = 64 * MIB  # decompressed
MOST_REQUEST_SPANS = 50_000
MOST_REQUEST_JSON_VALUES = 2_000_000
MOST_SPAN_BYTES = 32 * MIB
MOST_SPAN_FIELDS = 1_000_000
MOST_ENVELOPE_BYTES = 256 * 2**10  # a resource with a scope
MOST_DECIDED_BYTES = 16 * MIB  # the actions of operators in one request
MOST_BYTES_IN_FLIGHT = 96 * MIB

MOST_DOCUMENT_BYTES = 256 * MIB  # a line, a JSON document or a CSV file that `import` reads
MOST_DOCUMENT_JSON_VALUES = 20_000_000
MOST_CONFIG_BYTES = MIB

MOST_OF_A_TRACE = {"span": 50_000, "log": 200_000}
MOST_MESSAGES = 50_000  # in a transcript
MOST_CONVERSATION_TRACES = 1_000
MOST_AGENTS = 1_000
LONGEST_AGENT_NAME = 200

OTHER = "(other)"  # stands for the names that are past a limit

# Reasons in the `rejections` table whose figure is of runs, all of which are kept.
CROWDED_CONVERSATION = (
    f"in no conversation, as theirs had reached the limit of {MOST_CONVERSATION_TRACES:,} traces; "
    "give each chat its own conversation id"
)
CROWDED_AGENTS = (
    f'under the agent "{OTHER}", past the limit of {MOST_AGENTS:,} agents or of '
    f"{LONGEST_AGENT_NAME} characters in a name; keep ids out of agents' names, or give an agent "
    "a table in the configuration"
)
