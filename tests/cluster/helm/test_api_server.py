"""What a real API server says of the chart."""

import json

import pytest

from tests.support.chart import CHART, NAMESPACE, SETS, Rendered, helm
from tests.support.kubernetes import Kubernetes, custom_resource, restricted_namespace

KEY = {"name": str, "key": str}
SCALE_DOWN = {
    "stabilizationWindowSeconds": int,
    "policies": [{"type": str, "value": int, "periodSeconds": int}],
}
RULE = {"record": str, "alert": str, "expr": str, "for": str, "labels": dict, "annotations": dict}
WEB = {
    **dict.fromkeys(["method", "url", "jsonPath"], str),
    "headers": [{"key": str, "value": str}],
    "jsonBody": {"metadata": dict},
    "timeoutSeconds": int,
}
METRIC = {
    **dict.fromkeys(["name", "interval", "successCondition", "failureCondition"], str),
    **dict.fromkeys(["count", "inconclusiveLimit"], int),
    **dict.fromkeys(["consecutiveSuccessLimit", "consecutiveErrorLimit"], int),
    "provider": {"web": WEB},
}
# The operators' fields that the chart uses. Check one against its operator's own CRD to add it.
OPERATORS = {
    ("keda.sh/v1alpha1", "ScaledObject"): {
        "scaleTargetRef": {"name": str},
        "minReplicaCount": int,
        "maxReplicaCount": int,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": {"scaleDown": SCALE_DOWN}}},
        "triggers": [{"type": str, "metadata": dict, "authenticationRef": {"name": str}}],
    },
    ("keda.sh/v1alpha1", "TriggerAuthentication"): {"secretTargetRef": [{"parameter": str, **KEY}]},
    ("monitoring.coreos.com/v1", "ServiceMonitor"): {
        "selector": {"matchLabels": dict},
        "endpoints": [
            {
                **dict.fromkeys(["port", "path", "interval"], str),
                "authorization": {"type": str, "credentials": KEY},
                "relabelings": [{"action": str, "targetLabel": str, "replacement": str}],
            }
        ],
    },
    ("monitoring.coreos.com/v1", "PrometheusRule"): {"groups": [{"name": str, "rules": [RULE]}]},
    ("argoproj.io/v1alpha1", "AnalysisTemplate"): {
        "args": [{"name": str, "value": str, "valueFrom": {"secretKeyRef": KEY}}],
        "metrics": [METRIC],
    },
    ("flagger.app/v1beta1", "Canary"): {
        "targetRef": {"apiVersion": str, "kind": str, "name": str},
        "service": {"port": int},
        "analysis": {
            "interval": str,
            **dict.fromkeys(["threshold", "stepWeight", "maxWeight"], int),
            "webhooks": [{"name": str, "type": str, "url": str, "timeout": str, "metadata": dict}],
        },
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Kubernetes(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.create(
            *map(restricted_namespace, (NAMESPACE, "shop", "installed")),
            *(custom_resource(*names, spec) for names, spec in OPERATORS.items()),
        )
        assert (
            cluster.kubectl("wait", "--for=condition=Established", "crd", "--all").returncode == 0
        )
        yield cluster


def with_pods(rendered):
    """Pod Security only warns of a deployment, so its pod is offered too."""
    documents = [rendered.text]
    for name, template in rendered.pods().items():
        metadata = {**template["metadata"], "name": name, "namespace": NAMESPACE}
        documents.append(
            json.dumps({"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata})
        )
    return "\n---\n".join(documents)


def test_every_example_is_in_a_supported_set():
    examples = {path.stem for path in (CHART / "examples").iterdir()}

    assert examples == {name for names in SETS.values() for name in names}


@pytest.mark.parametrize("name", SETS)
def test_each_set_is_accepted_strictly_in_a_restricted_namespace(cluster, name):
    assert cluster.objections(with_pods(Rendered(*SETS[name]))) == ""


def test_the_keys_that_no_example_sets_are_accepted_under_the_longest_name(cluster):
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    blocks = ["0.0.0.0/0", "169.254.0.0/16", "100.64.0.0/10", "::/0", "2001:db8::/32"]
    values = {
        "image": {"digest": "sha256:" + "0" * 64},
        "listenAddress": "::",
        "tokens": {"rotating": ["send", "metrics"]},
        "s3": {"caSecret": "s3-ca"},
        "kafka": {"tls": {"clientSecret": "kafka-client"}},
        "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
        "dashboards": {"enabled": True, "annotations": {"folder": "Agents"}},
        "disruptionBudget": {"maxUnavailable": "25%"},
        "networkPolicy": {"other": [{"cidr": cidr, "ports": [443]} for cidr in blocks]},
        "roles": {"shadow": {"env": {"DEBUG": "1"}, "autoscaling": {"lag": 2_000_000}}},
        "pod": {
            "labels": {"team": "1"},
            "annotations": {"owner": "true"},
            "nodeSelector": {"pool": "agents"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
            "topologySpreadConstraints": [{**spread, "labelSelector": {"matchLabels": {"a": "b"}}}],
            "securityContext": {"runAsUser": 1_000_680_000},
            "volumes": [{"name": "code", "configMap": {"name": "code"}}],
            "volumeMounts": [{"name": "code", "mountPath": "/code"}],
        },
    }

    assert cluster.objections(with_pods(Rendered("cloud", values=values, release="r" * 53))) == ""


def test_the_server_does_object_to_a_misspelt_field_and_to_a_root_user(cluster):
    rendered = Rendered("split", values={"pod": {"securityContext": {"runAsUser": 0}}})
    text = with_pods(rendered).replace("livenessProbe", "lifeProbe", 1)

    objections = cluster.objections(text.replace("minReplicaCount", "minReplicas"))

    assert 'unknown field "spec.template.spec.containers[0].lifeProbe"' in objections
    assert 'unknown field "spec.minReplicas"' in objections
    assert 'is forbidden: violates PodSecurity "restricted:latest"' in objections


def test_an_upgrade_keeps_the_tokens_and_a_new_configuration_rolls_no_pod(cluster):
    def install(*examples, **values):
        command = ["upgrade", "--install", "x", CHART, "-n", "installed", *cluster.options]
        done = helm(*command, examples=examples, values=values)
        assert done.returncode == 0, done.stderr
        return done.stdout, cluster.get("installed", "secret", "x-shadowloop-tokens")["data"]

    def generation():
        return cluster.get("installed", "deployment", "x-shadowloop")["metadata"]["generation"]

    notes, tokens = install()
    assert len(set(tokens.values())) == 4
    assert "http://x-shadowloop-ingest.installed.svc.cluster.local:4318" in notes

    assert install()[1] == tokens
    assert generation() == 1
    assert install(config="[agents.support]\n")[1] == tokens
    assert generation() == 1
    configured = cluster.get("installed", "configmap", "x-shadowloop")["data"]
    assert configured["shadowloop.toml"].strip() == "[agents.support]"

    # The volume's claim is kept, although the split has no use for it.
    install("split", tokens={"existingSecret": ""})
    assert cluster.get("installed", "secret", "x-shadowloop-tokens")["data"] == tokens
    assert "deletionTimestamp" not in cluster.get("installed", "pvc", "x-shadowloop")["metadata"]
