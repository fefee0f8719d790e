"""Servers that are slow to start. tests/support/scheduling.py says which files share them."""

import pytest

from tests.support.kafka import Kafka
from tests.support.s3 import S3


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server
