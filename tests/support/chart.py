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
        self.objects = [each for each in yaml.load_all(self.text, yaml.CSafeLoader) if each]

    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def one(self, kind):
        [found] = self.all(kind).values()
        return found

    def pods(self):
        """Each deployment's pod template, by its component."""
        templates = [each["spec"]["template"] for each in self.all("Deployment").values()]
        return {
            each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in templates
        }

    def selected(self, labels):
        """The components whose pods have these labels."""
        pods = self.pods().items()
        return [name for name, pod in pods if labels.items() <= pod["metadata"]["labels"].items()]
