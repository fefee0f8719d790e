"""Span attribute names: the OpenTelemetry GenAI conventions, then our own."""

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
AGENT_NAME = "gen_ai.agent.name"
AGENT_VERSION = "gen_ai.agent.version"
CONVERSATION = "gen_ai.conversation.id"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_STREAM = "gen_ai.request.stream"
RESPONSE_MODEL = "gen_ai.response.model"
RESPONSE_ID = "gen_ai.response.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHE_READ_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
OUTPUT_TYPE = "gen_ai.output.type"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_NAME = "gen_ai.tool.name"
TOOL_CALL_ID = "gen_ai.tool.call.id"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"
ERROR_TYPE = "error.type"

MODEL_OPERATIONS = ("chat", "generate_content", "text_completion")

# The conventions' name for each OpenAI chat parameter that has one.
REQUEST_PARAMETERS = {
    "temperature": "gen_ai.request.temperature",
    "top_p": "gen_ai.request.top_p",
    "max_tokens": "gen_ai.request.max_tokens",
    "seed": "gen_ai.request.seed",
    "stop": "gen_ai.request.stop_sequences",
    "frequency_penalty": "gen_ai.request.frequency_penalty",
    "presence_penalty": "gen_ai.request.presence_penalty",
    "reasoning_effort": "gen_ai.request.reasoning.level",
}

# Where a span or a resource names its user: in OpenTelemetry's conventions, then in others'.
USERS = (
    *("user.id", "user.email", "user.hash", "enduser.id", "enduser.pseudo.id"),
    *("langfuse.user.id", "traceloop.association.properties.user_id"),
    *("ai.telemetry.metadata.userId", "langsmith.metadata.user_id", "langsmith.metadata.userId"),
    *("langfuse.trace.metadata.user_id", "langfuse.observation.metadata.user_id"),
    "langfuse.observation.metadata.langfuse_user_id",
    *("mlflow.traceTag.user", "mlflow.traceTag.user_id"),
)
USER_LABELS = ("user", "user_id", "user.id", "enduser.id")

# These are shadowloop's own attributes.
RUN_SPAN = "shadowloop.run.span_id"
ATTACHED = "shadowloop.run.attached"
STEP = "shadowloop.step"
STEP_COUNT = "shadowloop.run.steps"
STATUS = "shadowloop.status"
CASE = "shadowloop.case"
TRIAL = "shadowloop.trial"
SUCCESS = "shadowloop.success"
LABELS = "shadowloop.labels"
CONTEXT = "shadowloop.context"
LIMITS = "shadowloop.breaker.limits"
TRIP = "shadowloop.breaker.trip"
PERSONAL_LOG = "shadowloop.personal_data"
"""The name of the event that stands for a log record with personal data."""

WARNINGS = "shadowloop.breaker.warnings"
BLOCKED = "shadowloop.breaker.blocked"
EFFECT = "shadowloop.tool.effect"
RESULT_TYPE = "shadowloop.tool.result_type"
FAULT = "shadowloop.tool.fault"
DECLARED_EFFECTS = "shadowloop.tool.effects"
READ_ONLY_HINTS = "shadowloop.tool.read_only_hints"
PARAMETERS = "shadowloop.request.parameters"
API = "shadowloop.request.api"
EXTRAS = "shadowloop.request.extras"
UNRECORDED = "shadowloop.request.unrecorded"
PREVIOUS_RESPONSE = "shadowloop.request.previous_response_id"
PROVIDER_CONVERSATION = "shadowloop.request.conversation"
USAGE_DETAILS = "shadowloop.usage.details"
"""`Usage.details`, as a JSON object."""

SIDE_CALLS = "shadowloop.usage.side_calls"
"""`Usage.side_calls`, as a JSON list."""

SERVICE_TIER = "shadowloop.usage.service_tier"
SPEED = "shadowloop.usage.speed"
INFERENCE_GEO = "shadowloop.usage.inference_geo"
STATED_COST = "shadowloop.usage.stated_cost_usd"
"""What a gateway billed for the call, or 0 for an answer from a local cache.

It takes precedence over list prices, so a tool's own estimate does not belong here.
"""

ESTIMATED_COST = "shadowloop.usage.estimated_cost_usd"
"""The cost that another tool worked out. It is used only where no price is known."""

NODE = "shadowloop.node"
CUT = "shadowloop.content.cut"
IMPORTED_AGENT = "shadowloop.import.agent"
# This is set on the resource of spans that came through a receiver, and not through `import`.
SENT_LIVE = "shadowloop.sent_live"

# The span of `sl.decision`, and its attributes that other spans do not have.
DECISION_SPAN = "shadowloop.decision"
CORRECTION = "shadowloop.decision.correction"
TIMES = "shadowloop.decision.times"

# The same for `sl.feedback`.
FEEDBACK_SPAN = "shadowloop.feedback"
FEEDBACK_RUN = "shadowloop.feedback.run_id"
FEEDBACK_COMMENT = "shadowloop.feedback.comment"

# The type given to a tool definition of which only the name was recorded.
UNDEFINED_TOOL = "shadowloop.undefined"

# The id of a trace that was made in a shadow begins with this. It is not live traffic.
SHADOW_TRACES = "5ad0e100b5ad0e10"
