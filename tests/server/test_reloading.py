"""Edits of the configuration while `serve` runs."""

import gc
import threading
import time
import weakref
from contextlib import contextmanager

import httpx
import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.access.policy import AccessPolicy
from shadowloop.server.access.tokens import read_tokens
from shadowloop.server.app import serve
from shadowloop.server.app.reloading import LiveConfig
from shadowloop.server.config import watch as watching
from shadowloop.server.config.watch import ConfigWatch
from shadowloop.server.pipeline.warehouse import Warehouse
from tests.support import otlp
from tests.support.chats import says
from tests.support.processes import eventually
from tests.support.workspace import NO_DEFAULTS

WHOLE = """\
[agents.support]
read_tools = ["get_*"]

[store]
keep = "30d"

[privacy]
emails = true
phones = true
"""


class Editor:
    """Edits a file under a `LiveConfig`, with a clock of its own."""

    def __init__(self, workspace, text):
        workspace.configure(text)
        self.now_s, self.file = 0, workspace.config_file
        self.watch = ConfigWatch(self.file, lambda: self.now_s)
        self.live = LiveConfig(workspace.warehouse)

    def wait(self, seconds):
        for _ in range(seconds + 1):
            self.live.reload(self.watch)
            self.now_s += 1
        return self.live.newest.config

    def save(self, text, seconds=1):
        self.file.write_text(text)
        return self.wait(seconds)


def test_no_part_of_a_file_weakens_masks_or_retention_while_it_is_being_saved(workspace):
    editor = Editor(workspace, WHOLE)
    for length in range(len(WHOLE)):
        config = editor.save(WHOLE[:length], 25)
        assert (config.privacy.emails, config.privacy.phones) == (True, True)
        assert config.store.keep.days == 30


@pytest.mark.parametrize(
    ("old", "new", "seconds"),
    [
        ("get_*", "find_*", 1),
        ("phones = true", "phones = false", 1),
        ("30d", "90d", 1),
        ("30d", "3d", 30),
        ("emails = true\n", "", 30),
    ],
)
def test_an_edit_waits_only_as_long_as_its_risk_asks(workspace, old, new, seconds):
    editor = Editor(workspace, WHOLE)
    before = editor.live.newest.config
    assert editor.save(WHOLE.replace(old, new), seconds - 1) is before
    assert editor.wait(0) != before


def test_a_file_that_lost_its_end_waits_ten_seconds(workspace):
    editor = Editor(workspace, "[agents.a]\n[agents.b]\n")
    assert list(editor.save("[agents.a]\n", 9).agents) == ["a", "b"]
    assert list(editor.wait(0).agents) == ["a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[agents.a\n", "line 1"),
        ("[agents.a]\nread_tool = []", '"agents.a": unknown key "read_tool"'),
        ('[agents.a.candidates.b]\nmodel = "m"\nbase_url = "hunter2"', "agents.a.candidates.b"),
        ('[agents.a]\ncomparator = "absent:same"', "absent:same"),
        (" \n", "it is empty"),
        (None, "No such file"),
    ],
)
def test_a_bad_edit_is_refused_until_it_is_undone(workspace, text, cause):
    editor = Editor(workspace, WHOLE)
    before = editor.live.newest
    editor.file.unlink() if text is None else editor.file.write_text(text)
    editor.wait(60)
    assert cause in editor.live.notice
    assert "hunter2" not in editor.live.notice
    editor.save(WHOLE)
    assert (editor.live.newest, editor.live.notice) == (before, None)


def test_a_file_is_found_after_the_start_and_behind_a_swapped_symlink(workspace):
    editor = Editor(workspace, "")
    folder = workspace.folder
    editor.file.unlink()
    editor.watch = ConfigWatch(editor.file, lambda: editor.now_s)
    editor.file.symlink_to(f"..data/{editor.file.name}")
    for name in ("first", "second"):
        (folder / name).mkdir()
        (folder / name / editor.file.name).write_text(f"[agents.{name}]")
        (folder / "..data_tmp").symlink_to(name)
        (folder / "..data_tmp").replace(folder / "..data")
        assert list(editor.wait(1).agents) == [name]


def test_an_edit_of_a_module_that_a_comparator_imports_gives_new_tables(workspace, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "correct horse")
    (workspace.folder / "shop_rules").mkdir()
    helper = workspace.folder / "shop_rules" / "limits.py"
    helper.write_text("SAME = False")
    (workspace.folder / "shop_same.py").write_text(
        "from shop_rules import limits\ndef same(tool, one, other): return limits.SAME"
    )
    editor = Editor(workspace, '[agents.a]\ncomparator = "shop_same:same"')
    key = editor.live.newest.key

    helper.write_text("import os\nraise ValueError(os.environ['SHOP_TOKEN'])")
    editor.wait(1)
    assert editor.live.problem.endswith("ValueError: $SHOP_TOKEN (limits.py, line 2)")

    helper.write_text("SAME = True")
    assert editor.wait(1).agent("a").loaded_comparator.is_same("pay", 1, 2) is True
    assert editor.live.newest.key != key


def test_a_token_can_have_a_name():
    one, other = "a" * 16, "b" * 16
    tokens = read_tokens({"SHADOWLOOP_READ_TOKENS": f"ana@shop.example:{one}, {other}"})
    assert (tokens.read, tokens.names) == ([one, other], {one: "ana@shop.example"})
    for bad in (f":{one}", f"ana:{one} bo:{one}", f"{one}:ana"):
        with pytest.raises(InputError) as refusal:
            read_tokens({"SHADOWLOOP_READ_TOKENS": bad})
        assert one not in str(refusal.value)


TOKEN = "t" * 16


@contextmanager
def serving(workspace):
    access = AccessPolicy(tokens=read_tokens({"SHADOWLOOP_READ_TOKENS": f"ana:{TOKEN}"}))
    watch = ConfigWatch(workspace.config_file)
    with (
        serve.run_server(workspace.warehouse, 0, access=access, watch=watch) as url,
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}) as client,
    ):
        yield client


def test_serve_follows_edits_and_keeps_the_calls_in_flight(workspace, models, monkeypatch):
    monkeypatch.setattr(watching, "SETTLE_S", 0.1)
    monkeypatch.setenv("SHADOWLOOP_MASK_KEY", "k" * 32)
    made, asked, may_answer = [], [], threading.Event()

    def tracked(*arguments):
        made.append(weakref.ref(warehouse := Warehouse(*arguments)))
        return warehouse

    def answer(body):
        asked.append(body["model"])
        assert body["model"] != "slow" or may_answer.wait(60)
        return says("Goodbye.")

    def table(name):
        return f'[agents.support.candidates.{name}]\nmodel = "{name}"\nbase_url = "{models.url}"\n'

    def send(number, text):
        step = otlp.chat([otlp.text("user", text)], otlp.text("assistant", "Hello."))
        now_s = time.time() - otlp.START_NS / 1e9
        spans = (
            otlp.span(
                1, None, now_s, now_s + 0.002, otlp.agent("support", "v1"), trace=f"{number:032x}"
            ),
            otlp.span(2, 1, now_s, now_s + 0.001, step, trace=f"{number:032x}"),
        )
        client.post("/v1/traces", json=otlp.request(*spans)).raise_for_status()

    def events(name):
        query = (
            f"SELECT event FROM candidate_history WHERE candidate = '{name}' ORDER BY changed_at"
        )
        return [event for (event,) in workspace.rows(query)]

    monkeypatch.setattr("shadowloop.server.app.reloading.Warehouse", tracked)
    monkeypatch.setattr("shadowloop.server.gate.rollout.recorder._PAUSE_S", 0.1)
    models.answer, save = answer, workspace.config_file.write_text
    with serving(workspace) as client:
        save(first := NO_DEFAULTS + table("slow"))
        eventually(lambda: events("slow") == ["added", "verdict"])
        send(1, "Hi")
        eventually(lambda: asked == ["slow"])

        save(first + table("new") + 'api_key_env = "NOT_SET"')
        eventually(lambda: "NOT_SET" in client.get("/healthz").raise_for_status().text)
        assert all("NOT_SET" in client.get(page).text for page in ("/alerts", "/none"))
        assert "config_last_reload_successful 0" in client.get("/metrics").text

        save(first + table("new") + "[privacy]\nemails = true")
        eventually(lambda: events("new"))
        assert client.get("/healthz").text == "ok\n"
        send(2, "I am ana@example.org")
        eventually(lambda: asked == ["slow", "new"])
        may_answer.set()
        eventually(lambda: workspace.value("SELECT count(*) FROM comparisons") == 3)
        assert asked == ["slow", "new", "slow"]
        assert "ana@example.org" not in str(models.requests)

        pairs = "SELECT reference_run_id AS reference, candidate_run_id AS candidate, step FROM comparisons WHERE candidate = 'new'"
        [pair] = workspace.dicts(pairs)
        del client.headers["Authorization"]
        client.post("/sign-in", data={"token": TOKEN})
        client.post(
            "/api/v1/compare/review", json={**pair, "verdict": "both_fine"}
        ).raise_for_status()
        assert workspace.value("SELECT reviewer FROM reviews") == "ana"
        assert "Reviewed by ana" in client.get("/compare", params=pair).text

        save(first.replace('"slow"', '"other"') + table("new") + "[privacy]\nemails = true")
        eventually(lambda: events("slow") == ["added", "verdict", "redefined", "verdict"])
        page = client.get("/rollout", params={"agent": "support", "candidate": "slow"})
        assert "An edit of model started a new test." in page.text

        def alive():
            gc.collect()
            return [warehouse() is not None for warehouse in made]

        # The assembler keeps the first, since the tables' key stays the same.
        eventually(lambda: alive() == [True, False, False, True])
