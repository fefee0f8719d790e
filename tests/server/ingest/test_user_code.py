"""The user's comparator, and tolerances, as the views show them."""

import sys

import pytest

from shadowloop.records.errors import InputError
from tests.support.chats import transcript

KINDS = "SELECT kind FROM comparisons ORDER BY case_id"
ALWAYS, NEVER = "def same(*_): return 1", "def same(*_): return 0"


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def add_pairs(workspace, *pairs):
    workspace.add_transcripts(
        *(
            transcript(call, case=str(case), version=version)
            for case, pair in enumerate(pairs)
            for version, call in zip(("v1", "v2"), pair, strict=True)
        )
    )


def use(workspace, source, file="mine.py", name="mine:same", more=""):
    path = workspace.folder / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    workspace.configure(f'[agents.support]\ncomparator = "{name}"\n{more}')


def refund(amount, **more):
    return "refund", {"amount": amount, **more}


def test_an_annotation_may_name_what_is_not_imported(workspace):
    add_pairs(workspace, (refund(1), refund(2)))
    header = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    use(workspace, f"{header}def same(*_: Unknown): return 1")
    assert workspace.rows(KINDS) == [("same",)]


def test_a_tolerance_changes_the_views_with_no_new_import(workspace):
    add_pairs(workspace, (refund(100), refund(100.01)), (refund(100), refund(102)))
    assert workspace.rows(KINDS) == [("arguments",), ("arguments",)]
    workspace.configure("[agents.support]\ntolerances = { refund.amount = 0.01 }")
    assert workspace.rows(KINDS) == [("same",), ("arguments",)]
    workspace.configure('[agents.support]\ntolerances = { "*.amount" = "2%" }')
    assert workspace.rows(KINDS) == [("same",), ("same",)]


def test_the_comparator_is_asked_only_about_one_tools_unequal_calls(workspace):
    add_pairs(
        workspace,
        (refund(1, note="a"), refund(5, note="b")),
        (refund(2), refund(2)),
        (refund(2), refund(3)),
        (refund(2), ("pay", {"amount": 2})),
    )
    use(
        workspace,
        "def same(*given):\n    print(given, file=open('asked', 'a'), flush=True)\n    return True",
        more='ignore_arguments = ["*.note"]\ntolerances = { "*.amount" = 1 }',
    )
    assert workspace.rows(KINDS) == [("same",), ("same",), ("same",), ("tool",)]
    asked = (workspace.folder / "asked").read_text()
    assert set(asked.splitlines()) == {"('refund', {'amount': 1}, {'amount': 5})"}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("mine.py", "mine:same"),
        ("shop/mine.py", "shop.mine:same"),
        ("shop/__init__.py", "shop:same"),
        ("code.py", "code:same"),
    ],
)
def test_editing_the_comparator_changes_the_views_with_no_new_import(workspace, file, name):
    add_pairs(workspace, (refund(1), refund(5)))
    use(workspace, ALWAYS, file, name)
    assert workspace.rows(KINDS) == [("same",)]
    use(workspace, NEVER, file, name)
    assert workspace.rows(KINDS) == [("arguments",)]


def test_a_comparator_may_import_its_neighbours(workspace):
    add_pairs(workspace, (refund(1), refund(5)))
    use(workspace, ALWAYS, "shop/base.py", "shop.base:same")
    use(workspace, "from .base import same", "shop/mine.py", "shop.mine:same")
    assert workspace.rows(KINDS) == [("same",)]


def test_editing_an_installed_comparator_changes_the_judgement(workspace):
    sys.path.append(str(workspace.folder / "site"))
    use(workspace, ALWAYS, "site/installed.py", "installed:same")
    before = workspace.warehouse.key
    use(workspace, NEVER, "site/installed.py", "installed:same")
    assert workspace.warehouse.key != before


@pytest.mark.parametrize("failure", ["KeyError('x')", "SystemExit(0)"])
def test_a_comparator_that_raises_hides_nothing_and_is_said_once(workspace, caplog, failure):
    add_pairs(workspace, (refund(1), refund(5)), (refund(1), refund(6)))
    use(workspace, f"def same(*_): raise {failure}")
    assert workspace.rows(KINDS) == [("arguments",), ("arguments",)]
    assert caplog.text.count(f"mine:same raised {failure.partition('(')[0]} on refund, at") == 1


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        (ALWAYS, "absent:same", "No module named 'absent'"),
        (ALWAYS, "mine:other", "no attribute 'other'"),
        ("def same(:", "mine:same", "SyntaxError.*line 1"),
        ("raise SystemExit(0)", "mine:same", "SystemExit"),
        ("same = 3", "mine:same", "not a plain function"),
        ("async def same(a, b, c): return False", "mine:same", "not a plain function"),
        ("def same(a, b): return True", "mine:same", "tool, reference_arguments"),
    ],
)
def test_a_comparator_that_cannot_be_used_is_refused_at_once(workspace, source, name, cause):
    with pytest.raises(InputError, match=f'the comparator "{name}" .*{cause}'):
        use(workspace, source, name=name)
