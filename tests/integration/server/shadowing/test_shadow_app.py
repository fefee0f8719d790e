"""`shadow_app` beside live traffic: turns are played in other processes, or not at all."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import psutil
import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.app.background import listen, serve_http
from shadowloop.server.candidates.turns import turn_request_for
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import transcript
from tests.support.processes import eventually

SHOP = """
    import json, os, queue, subprocess, sys, threading, urllib.request
    from pathlib import Path
    import shadowloop as sl

    LEDGER = Path(__file__).with_name("ledger.txt")

    @sl.tool(stand_in="noted")
    def refund(who):
        with LEDGER.open("a") as ledger:
            print(who, file=ledger)
        return "refunded"

    def consumer():
        jobs, results = queue.Queue(), queue.Queue()
        def consume():
            for who in iter(jobs.get, None):
                try:
                    results.put(refund(who))
                except BaseException as error:
                    results.put(repr(error))
        threading.Thread(target=consume, daemon=True).start()
        return lambda who: (jobs.put(who), results.get())[1]

    older, started = consumer(), []

    def newer(who):
        started[:] = started or [consumer()]
        return started[0](who)

    def post(request):
        url, body = request
        return urllib.request.urlopen(url, json.dumps(body).encode()).status

    def post_by_subprocess(url):
        code = f"import urllib.request; urllib.request.urlopen({url!r}, b'{{}}')"
        return subprocess.run([sys.executable, "-c", code]).returncode

    def post_for_ever(request):
        while True:
            post(request)

    def entry(turn):
        name, argument = turn.context
        return str(globals()[name](argument))

    def write(who):
        LEDGER.write_text(who)

    variable = os.environ.get
"""


QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}


def play(url, *context, token="right", **keys):
    candidate, config = Candidate(url=url, **keys), Config()
    turn = {"history": [], "message": "Hi.", "context": context, "instructions": None}
    turn_request = turn_request_for(
        candidate, config.agent("a"), config, (), recorded=[], live_ids=[], effects={}, **turn
    )
    headers = {"Authorization": f"Bearer {token}"}
    answer = httpx.post(url, json=turn_request.model_dump(mode="json"), headers=headers, timeout=60)
    return answer.raise_for_status().json()


def findings(played):
    return [(finding["rule"], finding["detail"]) for finding in played["play"]["findings"]]


@contextmanager
def served(entry, **options):
    with listen(0) as listener, serve_http(sl.shadow_app(entry, **options), listener) as url:
        yield url


@pytest.fixture
def shop(run_mode):
    return run_mode.load("shop", SHOP)


def test_shadow_and_live_work_never_share_a_consumer_thread(shop):
    with served(shop.entry) as url:
        by_older = [play(url, "older", "shadow")["reply"] for _ in range(3)]
        by_newer = play(url, "newer", "shadow")["reply"]
        live = [shop.newer("live") for _ in range(3)]
        written = play(url, "write", "shadow")

    assert shop.LEDGER.read_text().split() == ["live"] * 3
    assert (by_older, by_newer, live) == (["noted"] * 3, "noted", ["refunded"] * 3)
    assert findings(written) == [("blocked_write", str(shop.LEDGER))]


def test_with_no_allow_list_a_worker_can_ask_any_model_and_do_nothing_else(shop, models, hook):
    other = hook.root.removeprefix("http://")
    with served(shop.entry) as url:
        before = play(url, "post", [f"{hook.root}/refunds", {"amount": 30}])
        asked = play(url, "post", [f"{hook.url}/chat/completions", QUESTION])
        after = play(url, "post", [f"{hook.root}/refunds", {"amount": 30}])
        by_subprocess = play(url, "post_by_subprocess", f"{hook.root}/refunds")
        opened = play(url, "post", [f"{hook.root}/api/conversations", {"customer": 7}])
        tokenized = play(url, "post", [f"{hook.root}/cards/tokenize", {"card": 7}])
        to_an_agent = play(url, "post", [f"{hook.root}/api/chat", QUESTION])
        to_itself = play(url, "post", [f"{url}/v1/chat/completions", QUESTION])
        looping = play(url, "post_for_ever", [f"{models.url}/messages", QUESTION], max_steps=3)

    assert hook.requests == [QUESTION]
    assert (asked["reply"], findings(asked)) == ("200", [])
    assert findings(before) == [("blocked_connection", other)]
    assert findings(after) == [("blocked_connection", "POST /refunds at a model's address")]
    assert findings(by_subprocess) == [("blocked_connection", other)]
    for refused in (opened, tokenized, to_an_agent, to_itself):
        assert [rule for rule, _ in findings(refused)] == ["blocked_connection"]
    assert findings(looping) == [("max_steps", "step 4 began (limit 3)")]
    assert len(models.requests) == 3


def test_allow_and_env_are_all_that_a_worker_gets(shop, models, hook, monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "given")
    with served(shop.entry, allow=[hook.root], env=["SEARCH_KEY"]) as url:
        searched = play(url, "post", [f"{hook.root}/search", {}])
        asked = play(url, "post", [f"{models.url}/chat/completions", QUESTION])
        keys = [play(url, "variable", name)["reply"] for name in ("SEARCH_KEY", "OPENAI_API_KEY")]

    assert (searched["reply"], keys, models.requests) == ("200", ["given", "None"], [])
    assert findings(asked) == [("blocked_connection", models.root.removeprefix("http://"))]


def test_an_entry_that_no_import_creates_is_refused_and_fails_no_turn(shop, workspace):
    workspace.add_transcripts(transcript())

    with served(partial(shop.entry)) as url:
        workspace.configure(f'[agents.support.candidates.v2]\nurl = "{url}"')
        with pytest.raises(InputError, match=r"plays no turns: .*at the top level of a module"):
            backfill(workspace.warehouse, "support", "v2")
        posted = play(url, "older", "shadow")

    assert workspace.rows("FROM shadow_steps") == []
    assert (posted["result"], shop.LEDGER.exists()) == ("skipped", False)


SCRIPT = """
    import os, socket, sys
    import uvicorn
    import shadowloop as sl

    def greeter(word):
        def entry(turn):
            if turn.context:
                (turn.scratch / "notes").touch()
                while True:
                    pass
            return f"{word} from {__name__}"
        return entry

    apps = [sl.shadow_app(greeter(word), token=os.environ["TOKEN"]) for word in ("Hi", "Bye")]
    uvicorn.run(apps[1], fd=int(sys.argv[1]), lifespan="off", interface="asgi3")
"""


def test_a_closure_in_a_script_is_played_and_nothing_outlasts_a_kill(
    run_mode, monkeypatch, tmp_path
):
    run_mode.write("script", SCRIPT)
    monkeypatch.setenv("TOKEN", "right")
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    with listen(0) as listener, ThreadPoolExecutor(1) as thread:
        command = [sys.executable, "script.py", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as service:
            try:
                reply = play(url)["reply"]
                thread.submit(play, url, "hang")
                eventually(lambda: list(scratch.rglob("notes")))
                children = psutil.Process(service.pid).children(recursive=True)
            finally:
                service.kill()

    assert reply == "Bye from __mp_main__"
    eventually(lambda: not any(map(is_alive, children)))
    assert list(scratch.iterdir()) == []


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
