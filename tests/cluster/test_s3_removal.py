import pytest
from botocore.exceptions import ClientError

from shadowloop.server.app.serve import run_server
from shadowloop.server.pipeline.assembler import look_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.erasure import erase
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
    served = Warehouse(buckets.new(), CONFIG)
    populate(served, USERS)
    assert holding(files_in(served.store.root), "alice")
    asking = Warehouse(buckets.open(served.store.place), CONFIG)

    with run_server(served, 0, roles=frozenset({"assemble"})):
        eventually(lambda: "locks/assembler" in str(asking.store.backend.listing("locks")))
        assert erase(asking, users=["user-alice"]).runs == 2

        assert holding(buckets.files(asking.store), "alice") == []
        assert holding(files_in(asking.store.root), "alice") == []
    assert holding(files_in(served.store.root), "alice") == []


def test_erasure_deletes_a_buckets_old_versions_or_says_that_it_cannot(s3, buckets):
    client, bucket = s3.client, "versioned"
    client.create_bucket(Bucket=bucket)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    for body in (b"first", b"second"):
        client.put_object(Bucket=bucket, Key="store/not-ours", Body=body)
    warehouse = Warehouse(buckets.open(f"s3://{bucket}/store"), CONFIG)
    populate(warehouse, USERS)

    def versions():
        return {
            f"{version['VersionId']}/{version['Key']}": client.get_object(
                Bucket=bucket, Key=version["Key"], VersionId=version["VersionId"]
            )["Body"].read()
            for version in client.list_object_versions(Bucket=bucket, Prefix="store/")["Versions"]
            if "/locks/" not in version["Key"]
        }

    def deny(model, **_):
        if model.name in ("GetBucketVersioning", "ListObjectVersions"):
            raise ClientError({"Error": {"Code": "AccessDenied", "Message": "no"}}, model.name)

    events = warehouse.store.backend._bucket._client.meta.events
    events.register("before-call.s3", deny)
    [doubt] = erase(warehouse, users=["user-alice"]).doubts
    assert "s3:ListBucketVersions" in doubt
    assert holding(versions(), "alice")

    events.unregister("before-call.s3", deny)
    assert erase(warehouse, users=["user-alice"]).doubts == []
    left = versions()
    assert holding(left, "alice") == []
    assert {b"first", b"second"} <= set(left.values())
    assert len(look_up(warehouse, "runs", "agent", ["support"])) == 6

    unversioned = buckets.new().backend
    unversioned._bucket._client.meta.events.register("before-call.s3", deny)
    unversioned.delete_old_versions("facts")  # It needs neither permission.
