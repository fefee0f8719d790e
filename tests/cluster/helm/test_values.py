"""What the values make of the chart, and which of them it refuses."""

import json
import subprocess
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
import yaml

from shadowloop.records.kafka import KafkaSettings
from tests.support.chart import CHART, Rendered, helm
from tests.support.pods import Pod
from tests.support.prometheus import program
from tests.support.services import ROOT

METADATA = ["169.254.169.254", "169.254.170.2", "169.254.170.23", "100.100.100.200"]
METADATA += ["168.63.129.16", "fd00:ec2::254", "fd20:ce::254"]


@pytest.fixture(scope="module")
def split():
    return Rendered("split")


def refusal(values, *examples):
    done = helm("template", "x", CHART, examples=examples, values=values)
    assert done.returncode == 1, done.stdout
    return done.stderr


def nested(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


def fenced(*blocks):
    return {"networkPolicy": {"models": [{"cidr": cidr, "ports": [443]} for cidr in blocks]}}


def secrets_of(pod):
    sources = [variable.get("valueFrom") for variable in pod["spec"]["containers"][0]["env"]]
    return {"{name}/{key}".format(**source["secretKeyRef"]) for source in sources if source}


def test_no_values_give_one_pod_and_a_volume_that_outlasts_the_release():
    rendered = Rendered()

    spec = rendered.one("Deployment")["spec"]
    assert (spec["replicas"], spec["strategy"]) == (1, {"type": "Recreate"})
    assert spec["template"]["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    claim = rendered.one("PersistentVolumeClaim")["metadata"]
    assert claim["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert {manifest["apiVersion"] for manifest in rendered.objects} == {"v1", "apps/v1"}


def test_a_misspelt_key_fails_wherever_it_is():
    def misspell(values, found):
        for key, value in list(values.items()):
            # An empty table, or one of labels, takes any key.
            if isinstance(value, dict) and value and key not in {"labels", *passed_on}:
                misspell(value, found)
        found.append(f"typo{len(found)}x")
        values[found[-1]] = 1
        return found

    passed_on = {"seccompProfile", "capabilities"}  # the API server checks these
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    typos = misspell(values, [])

    said = refusal(values)

    assert len(typos) > 25
    assert [typo for typo in typos if typo not in said] == []


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("split", True, "split needs s3.store"),
        ("s3.endpoint", "http://s3", "need s3.store"),
        ("s3.store", "bucket/prefix", "s3://"),
        ("kafka.brokers", ["kafka"], "brokers"),
        ("kafka.tls.enabled", True, "need kafka.brokers"),
        ("kafka.tls.caSecret", "ca", "need kafka.tls.enabled"),
        ("kafka.sasl.mechanism", "PLAIN", "both mechanism and existingSecret"),
        ("kafka.deadLetterTopic", "otlp_spans", "must differ"),
        ("kafka.shadowGroup", "shadowloop", "must differ"),
        ("roles.shadow.autoscaling.enabled", True, "needs split and kafka.brokers"),
        ("roles.ingest.autoscaling", {"enabled": True, "minReplicas": 9}, "above maxReplicas"),
        ("roles.web.pod.image", "other", "roles.web.pod needs split"),
        ("roles.shadow.env.OPENAI_API_KEY", "sk-1", "looks like a secret"),
        ("roles.web.env.SHADOWLOOP_STORE", "/elsewhere", "is already set"),
        ("roles.web.secretEnv.PAGER_URL", {"name": "pager"}, "key"),
        ("ingress.enabled", True, "needs ingress.host"),
        ("prometheusRule", {"enabled": True, "groups": ["agents"]}, "there is no group agents"),
        ("argoRollouts", {"enabled": True, "namespace": "shop"}, "argoRollouts.tokenSecret"),
        ("flagger.enabled", True, "needs flagger.deployment"),
    ],
)
def test_values_that_cannot_work_fail_with_the_reason(path, value, reason):
    assert reason in refusal(nested(path, value))


def test_a_fence_must_leave_a_way_to_kafka_and_to_the_store():
    said = refusal({"networkPolicy": {"kafka": [], "s3": []}}, "split")

    assert "networkPolicy.kafka must say" in said
    assert "networkPolicy.s3 must say" in said


def test_flagger_is_not_given_a_url_without_its_token():
    assert "set flagger.token" in refusal({"tokens": {"existingSecret": "mine"}}, "one-pod")


def test_each_role_gets_only_its_own_secrets(split):
    store = {"shadowloop-s3/AWS_ACCESS_KEY_ID", "shadowloop-s3/AWS_SECRET_ACCESS_KEY"}

    assert {name: secrets_of(pod) ^ store for name, pod in split.pods().items()} == {
        "ingest": {"shadowloop-tokens/send", "shadowloop-tokens/metrics", "shadowloop-mask/key"},
        "assemble": {"shadowloop-tokens/metrics"},
        "shadow": {"shadowloop-tokens/metrics", "shadowloop-mask/key", "models/api-key"},
        "web": {"shadowloop-tokens/read", "shadowloop-tokens/gate", "alertmanager/url"},
    }
    assert split.all("Secret") == {}


def test_a_role_s_settings_are_laid_over_the_shared_ones_for_that_role_alone():
    own = {"containerSecurityContext": {"readOnlyRootFilesystem": False}}
    pods = Rendered("cloud", values=nested("roles.ingest.pod", own)).pods()

    ingest, web = (pods[name]["spec"]["containers"][0] for name in ("ingest", "web"))
    assert ingest["resources"]["requests"] == {"cpu": 1, "memory": "1Gi"}
    assert web["resources"]["requests"] == {"cpu": "500m", "memory": "1Gi"}
    assert [pod["securityContext"]["readOnlyRootFilesystem"] for pod in (ingest, web)] == [
        False,
        True,
    ]


def test_services_budgets_and_the_fence_select_their_own_pods(split):
    services = {name: service["spec"]["selector"] for name, service in split.all("Service").items()}
    budgets = split.all("PodDisruptionBudget").values()

    assert split.selected(services["shadowloop"]) == ["web"]
    assert split.selected(services["shadowloop-ingest"]) == ["ingest"]
    assert [split.selected(budget["spec"]["selector"]["matchLabels"]) for budget in budgets] == [
        ["ingest"],
        ["shadow"],
        ["web"],
    ]
    fence = split.one("NetworkPolicy")["spec"]
    assert split.selected(fence["podSelector"]["matchLabels"]) == ["shadow"]
    assert [[port["port"] for port in rule["ports"]] for rule in fence["egress"]] == [
        [53, 53],
        [9092],
        [8333],
        [8000],
    ]


def test_a_block_opens_all_of_itself_but_the_metadata_addresses():
    around = [ip_network(address) for address in METADATA[:5]]
    blocks = {str(network.supernet(new_prefix=bits)) for network in around for bits in range(22)}
    blocks = [*sorted(blocks), "169.254.20.10/32", "169.254.172.0/22", "::/0", "2001:db8::/32"]

    rules = Rendered("split", values=fenced(*blocks, "public")).one("NetworkPolicy")["spec"]
    *given, public = [rule["to"][0]["ipBlock"] for rule in rules["egress"][3:]]

    def opens(block, address):
        holds = [address in ip_network(cidr) for cidr in [block["cidr"], *block.get("except", [])]]
        return holds[0] and not any(holds[1:])

    assert [block["cidr"] for block in given] == blocks
    for block in given:
        whole = ip_network(block["cidr"])
        assert opens(block, whole[-1])
        for cut in map(ip_network, block.get("except", [])):
            assert cut.subnet_of(whole) and cut != whole
    for block in [*given, public]:
        assert not any(opens(block, ip_address(address)) for address in METADATA), block
    assert opens(public, ip_address("203.0.113.7"))
    assert not opens(public, ip_address("10.96.0.1"))


@pytest.mark.parametrize(
    "block", ["169.254.169.254/32", "169.254.168.0/22", "fd00::/8", "2000::/0"]
)
def test_a_block_that_is_a_metadata_address_is_refused(block):
    assert "metadata address" in refusal(fenced(block), "split")


def test_keda_watches_the_groups_that_the_pods_join_with_their_credentials():
    rendered = Rendered("cloud", values={"kafka": {"tls": {"clientSecret": "client"}}})

    for role, prefix in ("ingest", "SHADOWLOOP_KAFKA_"), ("shadow", "SHADOWLOOP_KAFKA_SHADOW_"):
        scaled = rendered.all("ScaledObject")[f"shadowloop-{role}"]["spec"]
        deployment = rendered.all("Deployment")[scaled["scaleTargetRef"]["name"]]["spec"]
        [container] = deployment["template"]["spec"]["containers"]
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        [trigger] = scaled["triggers"]
        watched = trigger["metadata"]
        keys = rendered.all("TriggerAuthentication")[trigger["authenticationRef"]["name"]]["spec"]

        assert f"--role={role}" in container["args"]
        assert "replicas" not in deployment
        assert watched["topic"] == env[f"{prefix}TOPIC"]
        assert watched["consumerGroup"] == env[f"{prefix}GROUP"]
        assert watched["bootstrapServers"] == env["SHADOWLOOP_KAFKA_BROKERS"]
        assert (watched["tls"], watched["sasl"]) == ("enable", "scram_sha512")
        assert env["SHADOWLOOP_KAFKA_SECURITY"] == "sasl_ssl"
        assert {one["parameter"]: (one["name"], one["key"]) for one in keys["secretTargetRef"]} == {
            "username": ("kafka-user", "username"),
            "password": ("kafka-user", "password"),
            "ca": ("kafka-ca", "ca.crt"),
            "cert": ("client", "tls.crt"),
            "key": ("client", "tls.key"),
        }


def test_the_cloud_example_s_variables_are_read_as_it_means_them(tmp_path):
    rendered = Rendered("cloud")
    secrets = {
        "shadowloop-tokens": {"send": "s", "metrics": "m"},
        "kafka-ca": {"ca.crt": "the authority"},
        "kafka-user": {"username": "loop", "password": "pass"},
    }
    ingest, assemble = (Pod(rendered, name, tmp_path, secrets) for name in ("ingest", "assemble"))

    kafka = KafkaSettings.from_environment(ingest.environment)

    assert (kafka.security, kafka.sasl_mechanism) == ("sasl_ssl", "SCRAM-SHA-512")
    assert (kafka.username, kafka.password) == ("loop", "pass")
    assert Path(kafka.ca_file).read_text() == "the authority"
    assert KafkaSettings.from_environment(assemble.environment) is None
    assert assemble.environment["SHADOWLOOP_CLUSTER"] == "tcp://scheduler.dask.svc:8786"
    assert "SHADOWLOOP_CLUSTER" not in ingest.environment


def test_the_rules_and_dashboards_are_those_of_the_repository(tmp_path):
    source = yaml.safe_load((ROOT / "dashboards/prometheus/rules.yml").read_text())
    groups = [group["name"] for group in source["groups"]]
    rendered = Rendered("one-pod", values=nested("prometheusRule.groups", groups))

    rules = rendered.one("PrometheusRule")["spec"]
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    subprocess.run([program("promtool"), "check", "rules", tmp_path / "rules.yml"], check=True)
    assert rules == source
    assert {
        name: text
        for config_map in rendered.all("ConfigMap").values()
        if "grafana_dashboard" in config_map["metadata"]["labels"]
        for name, text in config_map["data"].items()
    } == {
        f"shadowloop-{path.name}": path.read_text()
        for path in (ROOT / "dashboards/grafana").iterdir()
    }


def test_the_configuration_arrives_as_it_was_written():
    text = '  # é {{ .Values }}\r\nprompt = """\n\t<a href=\'x\'>\\n $(HOME) 😀 \n---\n"""\n\n'

    assert Rendered(values={"config": text}).one("ConfigMap")["data"] == {"shadowloop.toml": text}
