"""The Helm chart, rendered by the real Helm."""

import json
import subprocess

import yaml

from tests.support.services import ROOT, installed

CHART = ROOT / "helm"
RELEASE, NAMESPACE = "shadowloop", "agents"
# Each supported set of values, as the example files that it is made of.
SETS = {
    "default": (),
    "one-pod": ("one-pod",),
    "split": ("split",),
    "cloud": ("cloud",),
    "run-mode": ("split", "run-mode"),
}


def helm(*arguments, examples=(), values=None):
    files = [f"--values={CHART / 'examples' / name}.yaml" for name in examples]
    return subprocess.run(
        [installed("kubernetes") / "bin" / "helm", *arguments, *files, "--values=-"],
        input=json.dumps(values or {}, ensure_ascii=False),
        capture_output=True,
        text=True,
        timeout=120,
    )


class Rendered:
    def __init__(self, *examples, values=None, release=RELEASE):
        done = helm("template", release, CHART, "-n", NAMESPACE, examples=examples, values=values)
        assert done.returncode == 0, done.stderr
        self.text = done.stdout
        self.objects = [
            manifest for manifest in yaml.load_all(self.text, yaml.CSafeLoader) if manifest
        ]

    def all(self, kind):
        return {
            manifest["metadata"]["name"]: manifest
            for manifest in self.objects
            if manifest["kind"] == kind
        }

    def one(self, kind):
        [found] = self.all(kind).values()
        return found

    def pods(self):
        """Each deployment's pod template, by its component."""
        templates = [
            deployment["spec"]["template"] for deployment in self.all("Deployment").values()
        ]
        return {
            template["metadata"]["labels"]["app.kubernetes.io/component"]: template
            for template in templates
        }

    def selected(self, labels):
        """The components whose pods have these labels."""
        pods = self.pods().items()
        return [name for name, pod in pods if labels.items() <= pod["metadata"]["labels"].items()]
