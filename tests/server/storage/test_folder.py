import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.storage.store import Store


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    "place",
    [
        "",
        "s3:bucket/runs",
        "s3//bucket/runs",
        '"s3://bucket/runs"',
        "s3a://bucket/runs",
        "arn:aws:s3:::bucket/runs",
        "https://127.0.0.1/bucket",
        "s3://127.0.0.1:9000/bucket",
        "s3://bucket/runs?region=eu-west-1",
        "s3://key:sesame@bucket/runs",
    ],
)
def test_a_mistyped_address_makes_no_store(place, tmp_path):
    with pytest.raises(InputError, match="s3://bucket/prefix") as raised:
        Store.create(place)

    assert "sesame" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(tmp_path):
    assert Store.create("~/runs").root == tmp_path / "home" / "runs"
