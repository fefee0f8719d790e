import pytest

from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.erasure import erase
from shadowloop.collector.server import collector
from tests.support.crashes import CONFIG, USERS, check_removal, check_rewriting, erasing, expiring
from tests.support.processes import eventually
from tests.support.removal import files_in, holding, populate
from tests.support.s3 import Buckets


@pytest.fixture
def buckets(s3, tmp_path, monkeypatch):
    return Buckets(s3, tmp_path, monkeypatch)


@pytest.mark.parametrize("remove", [erasing, expiring])
def test_a_removal_that_is_killed_is_finished_on_another_machine(buckets, remove):
    check_removal(buckets, remove, restarts=1)


def test_objects_are_rewritten_safely_beside_readers_and_crashes(buckets):
    check_rewriting(buckets, seed=0, steps=10)


def test_a_server_on_another_machine_answers_and_drops_its_copies(buckets):
    served = Derived(buckets.new(), CONFIG)
    populate(served, USERS)
    assert holding(files_in(served.store.root), "alice")
    asking = Derived(buckets.open(served.store.place), CONFIG)

    with collector(served, 0, roles=frozenset({"assemble"})):
        eventually(lambda: "locks/assembler" in str(asking.store.shelf.listing("locks")))
        assert erase(asking, users=["user-alice"]).runs == 2

        assert holding(buckets.files(asking.store), "alice") == []
        assert holding(files_in(asking.store.root), "alice") == []
    assert holding(files_in(served.store.root), "alice") == []
