import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.messages import ToolRequest
from shadowloop.records.runs import OperatorAction
from shadowloop.server.analytics.comparing.alignment import align, call_entry
from shadowloop.server.analytics.links import link
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.outcomes import Outcome
from tests.server.gate.test_shadows import both_modes, configure
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, user
from tests.support.pages import MARKUP, fits_a_phone, launched, served, tab
from tests.support.shadowed import OTHER_WRITE, READ, WRITE, Answer, Turn, add_conversations

NAMES = {"agent": "support", "candidate": "v2"}
PAIR = "SELECT reference_run_id AS reference, candidate_run_id AS candidate FROM comparisons"


@pytest.fixture(scope="module")
def browser(chromium):
    with launched(chromium) as browser:
        yield browser


def refund(amount):
    return "refund", {"order": "A1", "amount": amount}


def test_the_pairs_that_broke_an_assertion_include_its_step_though_that_is_the_same(workspace):
    workspace.configure(
        '[agents.support]\nread_tools = ["get_*"]\n'
        '[[agents.support.assertions.order]]\nfirst = "get_user"\nthen = "get_card"'
    )
    tools = {2: "get_order", 3: "get_card"}
    prompt = [otlp.text("user", "hello")]
    workspace.add_spans(
        otlp.span(1, None, 0, 9, otlp.agent()),
        *(otlp.span(n, 1, n, n + 1, otlp.chat(prompt, otlp.asks(tools[n], {}))) for n in tools),
    )
    whose = {"candidate": "v2", "definition": "only", "worker": "test", "result": "answered"}
    outcomes = [
        Outcome(
            run_id=workspace.value("SELECT run_id FROM runs"),
            step_id=f"{number:016x}",
            started_ns=otlp.START_NS,
            ended_ns=otlp.START_NS,
            requests=(ToolRequest(None, tool, "{}"),),
            **whose,
        )
        for number, tool in tools.items()
    ]
    workspace.commit([outcome.as_fact(otlp.TRACE, None) for outcome in outcomes])
    with served(workspace.warehouse) as client:
        found = client.get("/api/v1/rollout", params=NAMES | {"show": "broke_assertion"}).json()
    assert (2, "same") in [(pair["step"], pair["kind"]) for pair in found["pairs"]["pairs"]]


def test_a_rollout_leads_from_its_verdict_to_the_argument_that_differs(workspace, browser):
    workspace.add_transcripts(
        *(transcript(refund(5), case=100 + n, trial=0) for n in range(40)),
        *(transcript(refund(5 if n % 4 else 6), case=100 + n, trial=1) for n in range(40)),
        *(transcript(refund(9 if n < 30 else 5), case=100 + n, version="v2") for n in range(40)),
    )
    workspace.configure('[agents.support]\nread_tools = ["get_*"]')
    with served(workspace.warehouse) as client, tab(browser, client) as page:
        found = client.get("/api/v1/rollout", params=NAMES).json()
        missed = found["trends"][0]
        # In the last eight cases, it differs from two of the reference's sixteen trials.
        assert [group["candidate"]["rate"] for group in missed["groups"]] == [1, 1, 1, 0.75, 2 / 16]
        assert {group["noise_floor"]["rate"] for group in missed["groups"]} == {0.25}

        page.goto(link("/rollout", **NAMES))
        assert page.locator("h1").text_content().startswith(f"{found['ruling']['verdict']}: v2")
        assert page.locator(".found").inner_text() == "30 pairs in 30 conversations."
        page.get_by_role("link", name="Older").click()
        assert page.locator(".pairs tbody tr").count() == 5
        page.locator(".limits").get_by_role("link", name="25.0%").first.click()
        assert page.locator(".found").inner_text().startswith("10 pairs")
        page.locator(".trend a").nth(3).click()
        assert page.locator(".found").inner_text().startswith("6 pairs")

        page.locator(".pairs a").first.click()
        assert page.locator(".gathered mark").all_inner_texts() == ["5", "9"]
        page.get_by_label("Note").fill("nine is the price")
        page.get_by_role("button", name="Candidate is right").click()
        assert page.locator("[aria-pressed]").inner_text() == "Candidate is right"
        assert fits_a_phone(page)
    assert workspace.rows("SELECT verdict, note, is_blind FROM reviews") == [
        ("candidate", "nine is the price", False)
    ]


@both_modes
def test_the_queue_hides_the_side_and_records_the_one_chosen(workspace, mode):
    configure(workspace, mode, control=True)
    other = Answer((OTHER_WRITE,))
    add_conversations(workspace, [[Turn((WRITE,), other, other)]] * 8, mode)
    pages, after = set(), ""
    with served(workspace.warehouse) as client:
        for _ in range(8):
            pair = client.get("/api/v1/review", params=NAMES | {"after": after}).json()["pair"]
            page = client.get("/review", params=NAMES | {"after": after}).text
            pages.add(re.sub(r"\b[0-9a-f]{32}\b|\d left", "", page))  # the ticket; the user's words
            [row], after = pair["rows"], pair["ticket"]
            choice = "a" if "elsewhere" in row["left"]["arguments"][0]["value"] else "b"
            answer = client.post("/api/v1/review", json=NAMES | {"ticket": after, "choice": choice})
            assert answer.json() == {"recorded": True}
        assert client.get("/api/v1/review", params=NAMES).json() == {"waiting": 0, "pair": None}

    first, *others = pages
    swapped = first.replace("elsewhere", "@").replace("4111 Elm Street&#34;", "elsewhere&#34;")
    assert others == [swapped.replace("@", "4111 Elm Street")]
    assert workspace.rows(
        "SELECT candidate, verdict, is_blind, count(*) FROM reviews GROUP BY ALL ORDER BY ALL"
    ) == [("v2", "candidate", True, 8)]


def test_markup_in_every_field_stays_text(workspace, browser):
    def run(version, value):
        chosen = calls((MARKUP, {MARKUP: value}), content=MARKUP)
        system = {"role": "system", "content": MARKUP}
        messages = [system, user(MARKUP), chosen, result(MARKUP), says(MARKUP * 9)]
        return {"agent": MARKUP, "case": MARKUP, "version": version, "messages": messages}

    workspace.add_transcripts(run(MARKUP, MARKUP), run(f"{MARKUP}2", f"{MARKUP}2"))
    with served(workspace.warehouse) as client, tab(browser, client) as page:

        def check():
            assert MARKUP in page.locator("main").inner_text()
            assert page.locator("img, script, style").count() == 0
            assert fits_a_phone(page)

        page.goto("/rollout")
        for target in (".verdict a", ".verdict .button"):
            check()
            page.locator(target).click()
        check()
        page.get_by_label("Note").fill(MARKUP)
        page.get_by_label("Note").press("Enter")
        assert workspace.value("SELECT count(*) FROM reviews") == 0
        page.get_by_role("button", name="Both wrong").click()
        assert page.locator("h1").inner_text() == "Nothing to review"
        check()
        page.get_by_role("link", name="See the verdict").click()
        page.locator(".pairs a").first.click()
        check()
        assert page.get_by_label("Note").input_value() == MARKUP


def test_the_pages_are_usable_empty_and_bad_requests_say_what_is_wrong(workspace):
    ids = {"reference": "a", "candidate": "b"}
    review = ids | {"verdict": "candidate"}
    with served(workspace.warehouse) as client:
        for answer, status, words in [
            (client.get("/rollouts"), 200, "No candidates yet"),
            (client.get("/rollout", params=NAMES), 200, "hold"),
            (client.get("/review", params=NAMES), 200, "Nothing to review"),
            (client.get("/compare"), 200, "Compare two runs"),
            (client.get("/compare", params=ids), 404, "the store lacks the run"),
            (client.get("/api/v1/rollout", params=NAMES | {"page": 0}), 400, "page"),
            (client.post("/review", data=NAMES | {"ticket": "t", "choice": "c"}), 400, "choice"),
            (client.post("/review", data=NAMES | {"ticket": "t", "choice": "a"}), 404, "queue"),
            (client.post("/api/v1/compare/review", json=review), 400, "no pair has"),
            (client.post("/compare/review", data=review | {"note": "x" * 2001}), 400, "2000"),
            (client.post("/compare/review", data=review | {"note": "x" * 70_000}), 413, "larger"),
        ]:
            assert (answer.status_code, words in answer.text) == (status, True), answer.text


def test_500_steps_fold_around_the_one_that_differs(workspace, browser):
    workspace.add_transcripts(
        transcript(*map(refund, range(500)), case=1),
        transcript(*(refund(-1 if n == 250 else n) for n in range(500)), case=1, version="v2"),
    )
    with served(workspace.warehouse) as client, tab(browser, client) as page:
        page.goto(link("/compare", **workspace.dicts(PAIR)[0]))

        assert page.locator("mark:visible").all_inner_texts()[:4] == ["250", "-1"] * 2
        assert page.locator(".entry.call").count() == 1002
        assert page.evaluate("document.documentElement.scrollHeight") < 1500


def test_a_shadow_is_set_beside_an_operator_without_giving_either_away(workspace):
    configure(workspace, "step")
    add_conversations(
        workspace, [[Turn((READ,), Answer((READ,))), Turn((), Answer((WRITE,)))]], "step"
    )
    workspace.commit(
        [OperatorDecision("support", "chat-0-0", (OperatorAction("refund", '{"to":1}'),)).as_fact()]
    )
    with served(workspace.warehouse) as client:
        names = NAMES | {"reference": "human"}
        [row] = client.get("/api/v1/review", params=names).json()["pair"]["rows"]
        [ids] = workspace.dicts(f"{PAIR} WHERE reference = 'human'")
        named = client.get("/api/v1/compare", params=ids).json()

    assert row["left"] | {"arguments": None} == row["right"] | {"arguments": None}
    assert (named["candidate"]["steps"], named["differences"][0]["change"]) == (2, "arguments")


MOVES = st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), max_size=12)


@given(MOVES, MOVES)
def test_alignment_keeps_every_call_in_order_and_marks_those_that_differ(left, right):
    agent = AgentConfig()
    sides = (
        [call_entry(tool, f'{{"n":{n}}}', agent) for tool, n in side] for side in (left, right)
    )
    rows = align(*sides, agent)

    def call(entry):
        return entry and (entry.tool, int(entry.arguments[0].value))

    assert [call(row.left) for row in rows if row.left] == left
    assert [call(row.right) for row in rows if row.right] == right
    assert all((row.change is None) == (call(row.left) == call(row.right)) for row in rows)
