import gzip
import json

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.ingest.importer import import_files
from tests.support import otlp
from tests.support.chats import says, transcript, user

RUNS = [
    transcript(("refund", {"note": "é"}), case=case, trial=0, success=True) for case in ("1", "2")
]
LINES = [json.dumps(run) for run in RUNS]
CLEAN = "\n".join(LINES) + "\n"


def save(workspace, content, name="runs.jsonl"):
    path = workspace.folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "windows.jsonl"),
        ("\n\n".join(["", *LINES, "  "]), "gaps.jsonl"),
        (
            "\n".join(json.dumps(run, sort_keys=True, ensure_ascii=False) for run in RUNS),
            "sorted.jsonl",
        ),
        (json.dumps(RUNS), "list.json"),
        (json.dumps(RUNS, indent=2), "indented.json"),
        ("[" + ",\n".join(LINES) + "]", "rows.json"),
        (gzip.compress(CLEAN.encode()), "RUNS.JSONL.GZ"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_another_way_of_saving_a_file_holds_the_same_runs(workspace, content, name):
    import_files(workspace.store, [save(workspace, CLEAN)])
    files = sorted(workspace.facts.iterdir())

    [again] = import_files(workspace.store, [save(workspace, content, name)])

    assert (again.transcripts, again.known_transcripts) == (0, 2)
    assert sorted(workspace.facts.iterdir()) == files


def test_values_as_people_type_them(workspace):
    messages = [
        {"Role": "User", "Content": "cut \ud83d", "timestamp": "2026-01-31 12:00:00"},
        says("x", timestamp=1769860802500),
    ]
    workspace.add_transcripts(
        {"Messages": messages, "Case": 17, "trial": "2", "success": "TRUE", "version": ""}
    )

    assert workspace.rows(
        "SELECT agent, version, case_id, trial, success, duration_s FROM runs"
    ) == [("default", None, "17", 2, True, 2.5)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"agent": "a"}', '"messages" is missing'),
        ('{"messages": [', "not valid JSON at its end"),
        ('{"trial": NaN}', "not valid JSON at column 11, before 'NaN}'"),
        ("17", "Input should be an object"),
        ('{"messages": [{"content": "x"}]}', r'"messages\[0\].role" is missing'),
        ('{"messages": [{"role": "bot"}]}', r"messages\[0\].role.*'assistant'.*found 'bot'"),
        (
            '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}',
            r"tool_calls\[0\].function. is missing",
        ),
        (
            '{"messages": [{"role": "user", "timestamp": "01/02/2024"}]}',
            "timestamp.*found '01/02/2024'",
        ),
        ('{"messages": [], "success": 0.5}', '"success": .*boolean'),
        ('{"messages": [], "x": ' + "[" * 300 + "]" * 300 + "}", "nested more than 250 deep"),
        (json.dumps(otlp.request(otlp.span(0, 0, 0, 1))), "span id must be 8 bytes"),
        ('{"messages": "é"}'.encode("latin-1"), "not UTF-8"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_named_and_nothing_is_imported(workspace, line, cause):
    good = save(workspace, CLEAN, "good.jsonl")
    line = line if isinstance(line, bytes) else line.encode()
    bad = save(
        workspace, f"{LINES[0]}\n\n".encode() + line + f"\n{LINES[1]}\n".encode(), "bad.jsonl"
    )

    with pytest.raises(InputError, match=f"bad.jsonl line 3: .*{cause}"):
        import_files(workspace.store, [good, bad])

    assert list(workspace.facts.iterdir()) == []


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (gzip.compress(CLEAN.encode())[:-20], "cut.gz", "ended before"),
        (CLEAN, "plain.gz", "Not a gzipped file"),
        ("\n", "empty.jsonl", "holds no transcripts"),
    ],
    ids=["cut", "plain", "empty"],
)
def test_a_broken_file_is_named(workspace, content, name, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        import_files(workspace.store, [save(workspace, content, name)])


def test_the_agent_option_names_only_runs_that_have_no_agent(workspace):
    spans = otlp.request(otlp.span(1, 0, 0, 1, otlp.chat()))
    path = workspace.write(RUNS[0], {"messages": [user("x")]}, spans)

    import_files(workspace.store, [path], agent="given")

    assert workspace.rows("SELECT agent, count(*) FROM runs GROUP BY 1 ORDER BY 1") == [
        ("given", 2),
        ("support", 1),
    ]
