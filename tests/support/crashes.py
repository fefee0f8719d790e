"""Removals that are killed before each change that they make, on either kind of store.

A `places` object has `new(files)`, which makes a store of these files, and `files(store)`.
"""

import os
import random
from collections import Counter

from shadowloop.server.config.root import parse_config
from shadowloop.server.facts.fact import Fact
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention import expiry
from shadowloop.server.retention.erasure import erase
from shadowloop.server.retention.remover import finish_removals, open_remover
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter, rewriting
from shadowloop.server.storage.store import Store
from tests.support.removal import Watched, figures, files_in, holding, populate
from tests.support.workspace import unchecked

CONFIG = parse_config({"store": {"keep": "30d"}})
OTHER_CONFIG = parse_config({"agents": {"support": {"handoff_tools": ["escalate"]}}})
USERS = {"alice": "user-alice", "bob": "user-bob", "carol": "user-carol"}


class Folders:
    def __init__(self, root):
        self._root, self._made = root, 0

    def new(self, files=None):
        self._made += 1
        store = Store.create(self._root / f"store-{self._made}")
        for name, content in (files or {}).items():
            (store.root / name).parent.mkdir(parents=True, exist_ok=True)
            (store.root / name).write_bytes(content)
        return store

    def files(self, store):
        return files_in(store.root)


def erasing(warehouse):
    erase(warehouse, users=["user-alice"])


def expiring(warehouse):
    with open_remover(warehouse) as remover:
        expiry.expire(warehouse, remover, trust_clock=True)
    expiry.compact(warehouse)


def check_removal(places, remove, restarts):
    """Alice goes. A reader is run before each change, and a restart from some of those moments.

    SHADOWLOOP_TEST_EVERY_CRASH asks for a restart from them all, which takes a minute.
    """
    store, never = places.new(), Warehouse(places.new(), CONFIG)
    populate(never, {chat: USERS[chat] for chat in ("bob", "carol")})
    populate(Warehouse(store, CONFIG), USERS, lambda chat: 31 if chat == "alice" else 0)
    figures(Warehouse(store, OTHER_CONFIG))
    expected, crashes = figures(never), []
    assert holding(places.files(store), "alice")

    def pause():
        for config in (CONFIG, OTHER_CONFIG):
            rows = unchecked(Warehouse(store, config)).look_up("runs", "agent", ["support"])
            runs = Counter(row["conversation_id"] for row in rows)
            assert runs in ({"alice": 3, "bob": 3, "carol": 3}, {"bob": 3, "carol": 3})
        if (files := places.files(store)) not in crashes:
            crashes.append(files)

    remove(Warehouse(Store(Watched(store.backend, pause)), CONFIG))

    assert len(crashes) > 10
    assert holding(places.files(store), "alice") == []
    assert figures(Warehouse(store, CONFIG)) == figures(Warehouse(store, OTHER_CONFIG)) == expected
    if not os.environ.get("SHADOWLOOP_TEST_EVERY_CRASH"):
        crashes = [crashes[len(crashes) * (part + 1) // (restarts + 1)] for part in range(restarts)]
    for files in crashes:
        restarted = Warehouse(places.new(files), CONFIG)
        if remove is erasing and "removals/order.json" in files:
            finish_removals(restarted)  # once it is written down, it need not be asked for again
        else:
            remove(restarted)
        assert holding(places.files(restarted.store), "alice") == []
        assert figures(restarted) == expected
        assert not restarted.missing()
        assert spent_today(restarted) == 0.75


def spent_today(warehouse):
    charges = unchecked(warehouse).look_up("charges", "candidate", ["v2"])
    return sum(charge["charged_usd"] for charge in charges)


def check_rewriting(places, seed, steps):
    """Random commits, merges and removals, beside a reader that is always partway through."""
    chance, store = random.Random(seed), places.new()
    kept, going, crashes = Counter(), Counter(), []
    reader = FactReader(store)
    unfinished = None

    def read_all(reader):
        return (fact for _, facts in reader.new_files({}, reader.watermarks()) for fact in facts)

    def check(facts, kept, going):
        seen = Counter((fact.trace_id, fact.body) for fact in facts)
        assert kept <= seen <= kept + going

    def pause():
        nonlocal unfinished
        if unfinished:
            first, rest, were_kept, were_going = unfinished
            check([*first, *rest], were_kept & kept, (were_kept - kept) + were_going)
        rest = read_all(reader)
        unfinished = [*filter(None, [next(rest, None)])], rest, +kept, +going
        crashes.append((places.files(store), +kept, +going, reader.watermarks()))

    watched = Store(Watched(store.backend, pause))
    with FactWriter(watched) as one, FactWriter(watched) as other:
        for step in range(steps):
            writer, trace = chance.choice([one, other]), chance.choice("abc")
            action = chance.choice(["commit", "commit", "commit", "tidy", "gather", "remove"])
            if action == "commit":
                facts = [
                    Fact("span", trace_id, trace_id, step, [b"%d" % step])
                    for trace_id in {trace, "c"}
                ]
                going.update((fact.trace_id, fact.body) for fact in facts)
                writer.commit(facts)
                kept += going
            elif action == "tidy":
                writer.tidy()
            elif action == "gather":
                with rewriting(watched, writer.name) as files:
                    files.merge_small(2**20)
            else:
                going.update(row for row in kept if row[0] == trace)
                kept -= going
                for name in (one.name, other.name):
                    with rewriting(watched, name) as files:
                        files.remove([trace], [], 0, later_too=True)
            going.clear()

    check(read_all(reader), kept, Counter())
    for files, were_kept, were_going, marks in crashes:
        restarted = places.new(files)
        with FactWriter(restarted) as writer:
            writer.commit([Fact("span", "new", "new", 0, [b""])])
        after = FactReader(restarted)
        check(read_all(after), were_kept + Counter([("new", b"")]), were_going)
        assert after.watermarks()[writer.name] == marks.get(writer.name, 0) + 1
        assert after.missing(after.watermarks()) == []
