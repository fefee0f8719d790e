"""A real Kubernetes API server on loopback. It has no nodes, so no pod runs."""

import json
import ssl
import subprocess

import httpx

from tests.support.services import Daemon, free_port, installed

TOKEN = "not-a-secret"


class Kubernetes:
    """`options` lead Helm here, and to no other cluster."""

    def __init__(self, folder):
        self._folder, self._bin = folder, installed("kubernetes") / "bin"
        data, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, key = free_port(), folder / "accounts.key"
        self._url, self._authority = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{TOKEN},tests,1,system:masters\n")
        etcd = [
            self._bin / "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={data}",
            f"--advertise-client-urls={data}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
        ]
        server = [
            self._bin / "kube-apiserver",
            f"--etcd-servers={data}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--service-account-issuer=https://127.0.0.1",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--disable-admission-plugins=ServiceAccount",  # a dry run creates no account
        ]
        self._etcd = Daemon(etcd, folder / "etcd.log")
        self._server = Daemon(server, folder / "apiserver.log")
        cluster = {"server": self._url, "certificate-authority": str(self._authority)}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": TOKEN}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        (folder / "kubeconfig").write_text(json.dumps(settings))
        self.options = [f"--kubeconfig={folder / 'kubeconfig'}"]

    def __enter__(self):
        self._etcd.start()
        try:
            self._server.start()
            self._server.wait_until(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._etcd.kill()

    def _is_ready(self):
        try:
            return httpx.get(
                f"{self._url}/readyz",
                headers={"Authorization": f"Bearer {TOKEN}"},
                verify=ssl.create_default_context(cafile=self._authority),
                trust_env=False,
            ).is_success
        except (OSError, httpx.TransportError):
            return False

    def kubectl(self, *arguments, text=None):
        cache = f"--cache-dir={self._folder / 'kubectl'}"
        return subprocess.run(
            [self._bin / "kubectl", *self.options, cache, *arguments],
            input=text,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def create(self, *objects):
        done = self.kubectl("create", "-f-", text="\n".join(map(json.dumps, objects)))
        assert done.returncode == 0, done.stderr

    def get(self, namespace, kind, name):
        done = self.kubectl("get", "-n", namespace, kind, name, "-o=json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def objections(self, text):
        """What the server has against these objects, its warnings included. It keeps none."""
        done = self.kubectl("create", "-f-", "--dry-run=server", "--validate=strict", text=text)
        assert done.stderr or done.returncode == 0
        return done.stderr


def restricted_namespace(name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def custom_resource(api_version, kind, spec):
    """A definition that knows only the fields of `spec`: types, in dicts and lists of one."""
    group, version = api_version.split("/")
    plural = kind.lower().replace("canary", "canarie") + "s"
    schema = {"openAPIV3Schema": _schema({"spec": spec})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _schema(shape):
    if isinstance(shape, dict):
        return {"type": "object", "properties": {key: _schema(shape[key]) for key in shape}}
    if isinstance(shape, list):
        return {"type": "array", "items": _schema(shape[0])}
    if shape is dict:
        return {"type": "object", "additionalProperties": {"type": "string"}}
    return {"type": {str: "string", int: "integer"}[shape]}
