"""A real S3 server (SeaweedFS) on loopback."""

import json
import os
import uuid
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from shadowloop.server.storage.store import Store
from tests.support.services import Daemon, free_port, installed

KEY, SECRET, REGION = "shadowloop-test", "not-a-secret", "us-east-1"
PORTS = [
    f"{server}.{kind}"
    for server in ("master", "volume", "filer", "s3")
    for kind in ("port", "port.grpc")
]


class S3:
    """`environment` holds the variables that lead boto3 here, and to nowhere else."""

    bucket = "shadowloop"

    def __init__(self, folder):
        ports = {name: free_port() for name in PORTS}
        self.port = ports["s3.port"]
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.client = boto3.Session(KEY, SECRET, region_name=REGION).client(
            "s3", endpoint_url=self.url, config=Config(retries={"max_attempts": 0}, proxies={})
        )
        user = {
            "name": "tests",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [
            installed("s3") / "bin" / "weed",
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
            "-s3",
            f"-s3.config={folder / 'users.json'}",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        one_volume = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        self._daemon = Daemon(command, folder / "weed.log", one_volume)
        self._ports = ports.values()

    def __enter__(self):
        self._daemon.start()
        self._daemon.wait_until(self._takes_writes)
        return self

    def __exit__(self, *_):
        self._daemon.kill()
        self.client.close()
        for port in self._ports:
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket.unlink()

    def _takes_writes(self):
        try:
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket=self.bucket)
            for _ in range(2):  # the first may slip in before a warm-up of 15 seconds
                self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
        except (BotoCoreError, ClientError):
            return False
        return True

    def new_place(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex[:12]}"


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
        for stored in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
            name, etag = stored["Key"].removeprefix(prefix), stored["ETag"]
            if not name.startswith("locks/"):
                if etag not in self._contents:
                    got = client.get_object(Bucket=bucket, Key=stored["Key"])
                    self._contents[etag] = got["Body"].read()
                files[name] = self._contents[etag]
        return files


def _prefix(place):
    return place.rpartition("/")[2] + "/"
