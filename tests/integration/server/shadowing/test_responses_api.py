"""History that the provider keeps, candidates on the Responses API, and chosen model calls."""

import pytest

import shadowloop as sl
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, result, says, schema, usage, user
from tests.support.loops import scripted
from tests.support.workspace import NO_DEFAULTS

ASK = calls(("get_order", {"id": "A1"}), usage=usage(40))
TOOL = {"type": "function", **schema("get_order", "id")["function"]}
OUTPUT = {"type": "function_call_output", "call_id": "call_0", "output": "shipped"}


@pytest.fixture
def mirror(recording, models):
    def mirror(settings=""):
        workspace = recording.store()
        workspace.configure(
            NO_DEFAULTS
            + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 1\n{settings}'
        )
        models.requests.clear()
        models.answer = lambda body: ASK
        backfill(workspace.warehouse, "support", "mini")
        return models.requests

    return mirror


@pytest.mark.parametrize("kept_by", ["previous_response_id", "conversation"])
def test_kept_history_is_rebuilt_across_runs(recording, models, mirror, kept_by):
    models.answer_in_turn(ASK, says("Shipped.", usage=usage(60)), says("Bye.", usage=usage(70)))
    create = sl.model(models.openai().responses.create)
    kept = {"conversation": {"id": "conv_1"}} if kept_by == "conversation" else {}

    def respond(items, instructions):
        reply = create(model="live", instructions=instructions, input=items, tools=[TOOL], **kept)
        if kept_by == "previous_response_id":
            kept[kept_by] = reply.id

    turn = sl.agent(lambda *steps: [respond(*step) for step in steps], name="support")
    turn(("Where is A1?", "Be brief."), ([OUTPUT], "Be brief."))
    mirror('api = "chat"')
    models.answer = lambda body: says("Bye.", usage=usage(70))
    turn(("Thanks.", "Be kind."))

    [request] = mirror('api = "chat"')
    assert request == {
        "model": "m",
        "store": False,
        "tools": [schema("get_order", "id")],
        "messages": [
            {"role": "system", "content": "Be kind."},
            user("Where is A1?"),
            calls(("get_order", {"id": "A1"})),
            result("shipped"),
            says("Shipped."),
            user("Thanks."),
        ],
    }
    assert recording.rows("SELECT result, count(*) FROM shadow_steps GROUP BY 1") == [
        ("answered", 3)
    ]


@pytest.mark.parametrize(
    "kept", [{"previous_response_id": "resp_old"}, {"conversation": "conv_old"}]
)
def test_history_from_before_the_recording_is_not_guessed_at(recording, models, mirror, kept):
    models.answer = lambda body: says("Yes.", usage=usage(900))
    create = sl.model(models.openai().responses.create)

    @sl.agent(name="support")
    def handle():
        first = create(model="live", input="And that one?", **kept)
        later = kept if "conversation" in kept else {"previous_response_id": first.id}
        create(model="live", input="Sure?", **later)

    handle()
    assert mirror() == []
    assert recording.rows("SELECT reason, count(*) FROM shadow_steps GROUP BY 1") == [
        ("the provider keeps the history, and its start is not in the store", 2)
    ]


def test_a_candidate_on_the_responses_api_is_asked_a_chat_step_in_its_own_words(recording, mirror):
    image = {"type": "image_url", "image_url": {"url": "https://shop.example/a.png"}}
    shape = {"name": "reply", "schema": {"type": "object"}}
    sl.agent(scripted(ASK), name="support")(
        messages=[user([{"type": "text", "text": "this"}, image]), ASK, result("shipped")],
        tools=[schema("get_order", "id")],
        tool_choice={"type": "function", "function": {"name": "get_order"}},
        response_format={"type": "json_schema", "json_schema": shape},
        max_tokens=50,
        reasoning_effort="low",
        seed=1,
    )

    parts = [
        {"type": "input_text", "text": "this"},
        {"type": "input_image", "image_url": "https://shop.example/a.png", "detail": "auto"},
    ]
    call = {"call_id": "call_0", "name": "get_order", "arguments": '{"id": "A1"}'}
    assert mirror('api = "responses"') == [
        {
            "model": "m",
            "store": False,
            "input": [user(parts), {"type": "function_call", **call}, OUTPUT],
            "tools": [{**TOOL, "strict": False}],
            "tool_choice": {"type": "function", "name": "get_order"},
            "text": {"format": {"type": "json_schema", **shape}},
            "max_output_tokens": 50,
            "reasoning": {"effort": "low"},
        }
    ]
    assert recording.rows("SELECT kind FROM comparisons") == [("same",)]
    assert recording.rows("SELECT input_tokens FROM runs WHERE source = 'shadow'") == [(40,)]


@pytest.mark.parametrize(
    ("setting", "asked", "notes"),
    [
        ('only_nodes = ["plan*"]', ["plan"], 0),
        ('only_models = ["small"]', ["route"], 0),
        ('only_nodes = ["misspelt"]', [], 1),
    ],
)
def test_a_candidate_can_be_limited_to_some_model_calls(
    recording, models, mirror, setting, asked, notes
):
    create = models.openai().chat.completions.create

    @sl.agent(name="support")
    def handle():
        sl.model(create)(model="small", messages=[user("route")])
        sl.model(create, node="planner")(model="large", messages=[user("plan")])

    handle()
    assert [request["messages"][0]["content"] for request in mirror(setting)] == asked
    assert mirror(setting) == []
    assert len(recording.workspace.report()["notes"]) == notes
