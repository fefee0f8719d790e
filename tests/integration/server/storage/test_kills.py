"""Each kind of work is killed between two changes to the store, with and without a power cut.

By default at a few of these moments. SHADOWLOOP_TEST_EVERY_CRASH asks for them all.
"""

import os
import shutil
from collections import Counter

import pytest

from shadowloop.server.candidates import budget
from shadowloop.server.config.file import load_config
from shadowloop.server.pipeline.assembler import Assembler, rebuild
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.expiry import compact
from shadowloop.server.retention.remover import finish_removals
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store
from tests.support.chats import says, transcript, usage, user
from tests.support.crashes import CONFIG, erasing, expiring, spent_today
from tests.support.kills import Killer
from tests.support.removal import (
    assemble,
    facts_of,
    figures,
    files_in,
    holding,
    populate,
    turn_spans,
)
from tests.support.workspace import NO_DEFAULTS, unchecked

pytestmark = pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="needs Linux")
EVERY_CRASH = bool(os.environ.get("SHADOWLOOP_TEST_EVERY_CRASH"))


@pytest.fixture(scope="module")
def killer():
    with Killer(__name__) as killer:
        yield killer


@pytest.fixture
def crashes(killer, tmp_path_factory):
    def crashes(scenario, start, *, samples=1, before=lambda: None):
        """Yields each different folder that is left, and what had been acknowledged."""

        def killed_at(moment):
            before()
            folder = shutil.copytree(start, tmp_path_factory.mktemp("kill") / "disk")
            return killer.run(scenario, folder, moment)

        last, seen = killed_at(None).moment, set()
        assert last > 10
        some = [last * (number + 1) // (samples + 1) for number in range(samples)]
        for moment in range(last + 1) if EVERY_CRASH else some:
            ending = killed_at(moment)
            assert ending.was_killed or EVERY_CRASH  # threads may make a moment fewer
            for left in ending.left if EVERY_CRASH or samples > 1 else ending.left[1:2]:
                if (state := (outline(left), len(ending.acknowledged))) not in seen:
                    seen.add(state)
                    print(scenario.__name__, moment, "of", last, left.name)
                    yield left, ending.acknowledged
            shutil.rmtree(ending.left[0].parent)

    return crashes


def outline(folder):
    """Its files' names and sizes. Nobody reads what is in a draft."""
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    return frozenset(
        (name.parent, "draft")
        if name.name.startswith(".")
        else (name, (folder / name).is_file() and (folder / name).stat().st_size)
        for name in names
        if "locks" not in name.parts and "/." not in str(name.parent)
    )


def derived_in(folder, config=CONFIG):
    return Warehouse(Store.create(folder / "store"), config)


def litter(folder):
    """A budget's note has one name for its draft, which the next claim uses."""
    return [path.name for path in folder.rglob(".*") if path.parent.name != "budgets"]


def writing(folder, acknowledge):
    store = Store.create(folder / "store")
    with FactWriter(store) as one, FactWriter(store) as other:
        for writer, chat in zip((one, one, other, one), "abcd", strict=True):
            writer.commit(facts_of(*turn_spans(chat)))
            acknowledge(chat)
            writer.tidy()


def test_the_writer_and_its_compaction(crashes, tmp_path):
    for left, acknowledged in crashes(writing, tmp_path, samples=12):
        store = Store.create(left / "store")
        with FactWriter(store) as writer:
            writer.commit(facts_of(*turn_spans("new")))

        reader = FactReader(store)
        files = reader.new_files({}, reader.watermarks())
        spans = Counter(fact.group for _, facts in files for fact in facts)
        assert {*acknowledged, "new"} <= spans.keys()
        assert set(spans.values()) == {3}
        assert reader.missing(reader.watermarks()) == litter(left) == []


def assembling(folder, acknowledge):
    warehouse = derived_in(folder)
    with Assembler(warehouse) as assembler:
        for commit in (1, 2):
            assembler.assemble({"w0": commit})
        assembler.tidy(idle=True, grace_s=0)
    rebuild(warehouse)


def test_the_assembler_its_compaction_and_a_rebuild(crashes, workspace):
    *early, root = turn_spans("a")
    workspace.commit(facts_of(*early, *turn_spans("b")))
    workspace.commit(facts_of(root, *turn_spans("b", 1)))
    expected = figures(derived_in(workspace.folder))
    shutil.rmtree(workspace.store.root / "derived")
    assert len(expected["runs"]) == 3

    for left, _ in crashes(assembling, workspace.folder):
        warehouse = derived_in(left)
        assert figures(warehouse) == expected
        with Assembler(warehouse) as assembler:
            assembler.drop_unused_tables()
            assembler.tidy(idle=True, grace_s=0)
        assert figures(warehouse) == expected
        assert litter(left) == []


def erasing_alice(folder, acknowledge):
    erasing(derived_in(folder))
    acknowledge("gone")


def expiring_alice(folder, acknowledge):
    expiring(derived_in(folder))
    acknowledge("gone")


@pytest.mark.parametrize("remove", [erasing_alice, expiring_alice])
def test_a_removal(crashes, tmp_path, remove):
    never = derived_in(tmp_path / "never")
    populate(never, {"bob": "user-bob"})
    users = {"alice": "user-alice", "bob": "user-bob"}
    populate(derived_in(tmp_path / "start"), users, lambda chat: 31 * (chat == "alice"))
    expected = figures(never)

    for left, acknowledged in crashes(remove, tmp_path / "start"):
        if remove is erasing_alice and (left / "store/removals/order.json").exists():
            finish_removals(
                derived_in(left)
            )  # once it is written down, it need not be asked for again
        elif not acknowledged:
            remove(left, lambda _: None)
        assert holding(files_in(left), "alice") == litter(left) == []
        warehouse = derived_in(left)
        assert figures(warehouse) == expected
        assert (warehouse.missing(), spent_today(warehouse)) == ([], 0.5)


def shadowing(folder, acknowledge):
    backfill(derived_in(folder, load_config(folder / "settings.toml")), "support", "mini")


@pytest.mark.parametrize(("affordable", "answered"), [(4, {3}), (2, {1, 2})])
def test_the_shadow_worker(crashes, workspace, models, monkeypatch, affordable, answered):
    # Each of three steps costs $0.25. A crash may waste one call, and hide none.
    workspace.configure(
        NO_DEFAULTS
        + f'[agents.support.candidates.mini]\nmodel = "gpt-4o"\nbase_url = "{models.url}"\n'
        f"concurrency = 1\nbudget_usd_per_day = {0.25 * affordable + 0.1}"
    )
    messages = [user("x"), says("y", usage=usage(100_000))]
    workspace.add_transcripts(*(transcript(case=case, messages=messages) for case in "abc"))
    assemble(workspace.warehouse)
    models.answer = lambda body: says("ok", usage=usage(100_000, 0))
    monkeypatch.setattr(budget, "_MAX_MISSED_RENEWALS", 0)

    for left, _ in crashes(shadowing, workspace.folder, before=models.requests.clear):
        asked_before = len(models.requests)
        shadowing(left, None)

        assert len(models.requests) <= affordable
        del models.requests[asked_before:]
        warehouse = derived_in(left, workspace.warehouse.config)
        runs = unchecked(warehouse).look_up("runs", "source", ["shadow"])
        assert len({run["case_id"] for run in runs}) == len(runs)
        assert len(runs) in answered
        compact(warehouse)
        assert litter(left) == []
