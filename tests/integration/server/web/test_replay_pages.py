import json
import re

import pytest

from shadowloop.server.scores.query import read_scores
from shadowloop.server.web.pages import render_replay
from tests.support.chats import transcript
from tests.support.pages import MARKUP, fits_a_phone, launched, served, tab
from tests.support.replayed import CASES, THRESHOLDS, replayed

PUBLIC = (
    f"[agents.support.replay.scores.benchmarks.{json.dumps(MARKUP)}]\nscores = {{ dear = 91 }}\n"
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    workspace, replay_id, settings = replayed(tmp_path_factory.mktemp("replayed"), MARKUP)
    workspace.configure(f"{settings}{THRESHOLDS}accuracy = 0.9\n{PUBLIC}")
    return workspace, replay_id


@pytest.fixture(scope="module")
def client(stored):
    with served(stored[0].warehouse) as client:
        yield client


@pytest.fixture(scope="module")
def browser(chromium, stored):  # a replay cannot be played inside the event loop of Playwright
    with launched(chromium) as browser:
        yield browser


def test_the_answer_leads_to_the_trials_and_those_to_a_run(browser, client):
    with tab(browser, client) as page:
        page.goto("/replays")
        assert page.inner_text(".replay-summary h3") == "Fail: cheap and dear miss a threshold"
        page.click(".listed a")
        page.click("text=accuracy is 50.0%")
        assert page.inner_text("h1") == f"8 trials in the replay of {MARKUP}"
        page.select_option("[name=result]", "failed")
        with page.expect_navigation():
            page.click("form button")
        assert page.locator(".trials a").all_inner_texts() == ["case-A0"] * 2 + ["case-A1"] * 2
        assert page.locator("img, script").count() == 0 and fits_a_phone(page)
        page.click(".trials a")
        assert "refund" in page.inner_text("#unmet")


@pytest.mark.parametrize("where", ["page", "report", "file"])
def test_the_front_is_drawn_to_scale_beside_the_public_score(browser, client, stored, where):
    workspace, replay_id = stored
    with tab(browser, client) as page:
        if where == "file":
            page.set_content(render_replay(read_scores(workspace.warehouse)))
        else:
            page.goto(f"/replays/{replay_id}" if where == "page" else "/report")

        assert "cheap and dear miss a threshold" in page.inner_text(".replay-summary")
        ranking = page.locator(".ranking").first
        assert ranking.locator("th").last.inner_text() == f"{MARKUP} (public)"
        assert ranking.locator("td:last-child").all_inner_texts() == ["-", "-", "91"]
        chart = page.locator(".front svg").first
        good, cheap, dear = (_centre(circle) for circle in chart.locator("circle").all())
        zero, four = (_centre(chart.get_by_text(label, exact=True))[0] for label in ("$0", "$0.04"))
        costs = [0.04 * (x - zero) / (four - zero) for x, _ in (good, cheap, dear)]
        assert costs == pytest.approx([0.04, 0.0035, 0.07], abs=0.0003)
        lines = [_centre(line)[1] for line in chart.locator("line").all()]
        assert (good[1], cheap[1]) == pytest.approx((lines[-1], (lines[0] + lines[-1]) / 2), abs=1)
        steps = chart.locator(".steps").get_attribute("d")
        assert re.findall(r"[ V]([\d.]+)", steps) == ["100.0", "0.0"]
        assert (page.locator("a").count() == 0) == (where == "file")
        assert page.locator("img, script").count() == 0 and fits_a_phone(page)


def _centre(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_each_figure_links_to_the_trials_that_give_it(browser, client, stored):
    with tab(browser, client) as page:
        page.goto(f"/replays/{stored[1]}")
        accuracies = page.locator(".ranking td:nth-child(4) a").all()
        shown = [(cell.inner_text(), cell.get_attribute("href")) for cell in accuracies]
        failing = page.locator(".failing td:nth-child(4) a").first.get_attribute("href")
        turn = page.locator('svg[aria-label="Accuracy by turn"] a').nth(1).get_attribute("href")

    def results(address):
        return [trial["result"] for trial in client.get(f"/api/v1{address}").json()["trials"]]

    assert [text for text, _ in shown] == ["100.0%", "50.0%", "50.0%", *["100.0%"] * 3]
    for text, address in shown[:4]:
        found = results(address)
        assert f"{found.count('passed') / len(found):.1%}" == text
    assert results(failing) == ["failed"] * 2
    assert turn.endswith("min_turn=2&max_turn=2") and len(results(turn)) == 8


def test_the_api_pages_through_trials_and_explains_a_mistake(client, stored):
    path = f"/api/v1/replays/{stored[1]}"
    pages = [client.get(f"{path}/trials?limit=20&page={number}").json() for number in (1, 2)]

    assert [page["next_page"] for page in pages] == [2, None]
    assert len({t["run_id"] for page in pages for t in page["trials"]}) == len(CASES) * 3 * 2
    assert client.get(f"{path}/trials?criterion=writes").json()["total"] == 8
    assert client.get(path).json()["status"] == "fail"
    assert client.get(f"{path}/trials?result=maybe").status_code == 400
    assert client.get("/api/v1/replays/nothing").status_code == 404
    assert "shadowloop replay" in client.get("/replays?agent=other").text


def test_the_report_has_the_replay_in_the_section_of_an_agent_with_live_runs(client, stored):
    stored[0].add_transcripts(transcript())

    report = client.get("/report").text

    assert (report.count("<section"), report.count("cheap and dear miss a threshold")) == (1, 1)
    assert "Versions side by side" in report and "Accuracy against cost" in report
