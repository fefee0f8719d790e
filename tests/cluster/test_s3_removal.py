import pytest

from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.erasure import erase
from shadowloop.collector.server import collector
from shadowloop.store.folder import Store
from tests.support.crashes import CONFIG, USERS, check_removal, check_rewriting, erasing, expiring
from tests.support.processes import eventually
from tests.support.removal import files_in, holding, populate


class Buckets:
    """Each store is opened as on a machine of its own. A dead process's leases have run out."""

    def __init__(self, s3, folder, monkeypatch):
        self._s3, self._folder, self._monkeypatch = s3, folder, monkeypatch
        self._opened, self._contents = 0, {}
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)

    def open(self, place):
        self._opened += 1
        self._monkeypatch.setenv("SHADOWLOOP_CACHE", str(self._folder / f"cache-{self._opened}"))
        return Store.create(place)

    def new(self, files=None):
        place = self._s3.new_place()
        for name, content in (files or {}).items():
            self._s3.client.put_object(
                Bucket=self._s3.bucket, Key=_prefix(place) + name, Body=content
            )
        return self.open(place)

    def files(self, store):
        client, bucket, prefix = self._s3.client, self._s3.bucket, _prefix(store.place)
        files = {}
        for each in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
            name, etag = each["Key"].removeprefix(prefix), each["ETag"]
            if not name.startswith("locks/"):
                if etag not in self._contents:
                    got = client.get_object(Bucket=bucket, Key=each["Key"])
                    self._contents[etag] = got["Body"].read()
                files[name] = self._contents[etag]
        return files


def _prefix(place):
    return place.rpartition("/")[2] + "/"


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
