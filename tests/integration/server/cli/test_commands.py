import contextlib
import csv
import io
import json
import re
import socket
import sys

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shadowloop.server.cli import results
from shadowloop.server.cli.main import app
from tests.support.chats import calls, transcript
from tests.support.processes import Serve, eventually, shadowloop, sql
from tests.support.workspace import NO_DEFAULTS


def test_import_shadow_and_report_from_the_default_places(workspace, models, tmp_path):
    workspace.write(*(transcript(("refund", {"n": n}), case=n, agent=None) for n in range(4)))
    (tmp_path / "shadowloop.toml").write_text(
        NO_DEFAULTS + f'[agents.shop.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    models.answer = lambda body: calls(("refund", {"n": 0}))

    imported = shadowloop("import", "runs.jsonl", "--agent", "shop")
    shadowed = shadowloop("shadow", "--agent", "shop", "--candidate", "mini", "--all")

    assert (imported.stdout, imported.stderr) == ("", "runs.jsonl: 4 runs imported\n")
    assert "8 steps answered, 0 failed, 0 not mirrored" in shadowed.stderr
    assert "mini differs from v1 on 87.5% of 8 steps" in shadowloop("report").stdout
    assert (
        json.loads(shadowloop("report", "--json", "--since", "1h").stdout)["agents"][0][
            "divergence"
        ][0]["diverged"]
        == 7
    )
    assert "shop: 8 of 8 steps can be mirrored" in shadowloop("doctor").stdout
    assert sql(
        ".shadowloop", "SELECT sum(steps) AS steps, 1.5 AS x, 'nan'::DOUBLE AS y FROM runs"
    ) == [{"steps": 16, "x": 1.5, "y": None}]


def test_users_text_stays_text_in_a_spreadsheet_and_a_terminal(workspace):
    case = '=HYPERLINK("x")\x1b[2J[bold]'
    workspace.add_transcripts(
        transcript(case=case), transcript(("[/red]", {}), case=case, version="v2")
    )
    query = "SELECT case_id, -1 AS n, NULL AS nothing FROM runs LIMIT 1"

    as_csv = shadowloop("sql", query, "--format", "csv", *workspace.options).stdout
    assert list(csv.reader(io.StringIO(as_csv))) == [
        ["case_id", "n", "nothing"],
        [f"'{case}", "-1", ""],
    ]
    for command in (["sql", query], ["report"]):
        assert '=HYPERLINK("x")\\x1b[2J[bold]' in shadowloop(*command, *workspace.options).stdout


@example("a\n=1")
@given(st.text("=+-@\uff1d;,\t\r\n\"' \x1b\x9ba1", min_size=1, max_size=6))
def test_no_cell_or_header_is_a_formula_and_json_has_no_raw_control_character(text):
    table = pa.table({text: [text], "listed": [[text]], "number": [-1.5]})
    with contextlib.redirect_stdout(io.StringIO()) as written:
        results.print_csv(table)
    header, row = csv.reader(io.StringIO(written.getvalue(), newline=""))
    assert (row[0].replace("'", ""), row[2]) == (text.replace("'", ""), "-1.5")
    for cell in (*header, *row[:2]):
        for part in re.split("[;\t\r\n]", cell):
            assert not part.lstrip().startswith(tuple("=+-@\uff1d"))

    with contextlib.redirect_stdout(io.StringIO()) as written:
        results.print_json(table)
    assert json.loads(written.getvalue())[0][text] == text
    assert written.getvalue().replace("\n", "").isprintable()


def test_no_command_passes_a_recorded_escape_code_to_the_terminal(workspace, capsys, monkeypatch):
    code = "\x1b[2J\x9b"
    named = {"agent": code, "case": code, "model": code, "labels": {code: code}}
    workspace.add_transcripts(
        transcript(*[(code, {code: code})] * 6, **named), transcript(**named, version=code)
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for command in (
        ["report"],
        ["report", "--loops", "--by", f"label:{code}"],
        ["gate", "--agent", code, "--candidate", code],
        ["drift"],
        ["doctor"],
        ["erase", "--conversation", code, "--dry-run"],
        ["suite", "--agent", code, "--json"],
        ["sql", "FROM tool_calls", "--format", "csv"],
    ):
        app([*command, *map(str, workspace.options)], standalone_mode=False)
        printed = capsys.readouterr().out
        assert "[2J" in printed and "\x1b[2J" not in printed and "\x9b" not in printed, command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "--store", "absent"], "there is no store at absent"),
        (
            ["import", "absent.jsonl"],
            "absent.jsonl: No such file or directory\nNothing was imported.",
        ),
        (
            ["report", "--store", "store", "--html", "absent/report.html"],
            "absent/report.html: No such file",
        ),
        (["report", "--store", "store", "--json", "--html", "x"], "not both"),
        (["sql", "SELECT step FROM runs", "--store", "store"], '"steps"'),
        (["sql", "SELECT 'infinity'::TIMESTAMP", "--store", "store"], "cast it to TEXT"),
        (["shadow", "--agent", "a"], "--candidate"),
    ],
    ids=range(7),
)
def test_a_mistake_exits_2_with_its_cause(workspace, arguments, message):
    done = shadowloop(*arguments, status=2)

    assert message in done.stderr
    assert done.stdout == ""


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            f"cannot listen on port {port}" in shadowloop("serve", "--port", port, status=2).stderr
        )


def test_serve_says_that_it_has_no_configuration_and_then_that_one_was_written(tmp_path):
    file = tmp_path / "shadowloop.toml"
    with Serve(tmp_path / "store") as server:
        assert f"there is no {file}" in server.log
        assert "Applied the configuration" not in server.log

        file.write_text("[agents.support]\n")

        eventually(lambda: f"Applied the configuration in {file.name}" in server.log)
    assert server.log.count("Applied the configuration") == 1
