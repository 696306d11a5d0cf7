"""The chart's objects, with no cluster."""

import json

import yaml

from tests.e2e.harness.release import NAME, NAMESPACE
from tests.e2e.harness.shell import CHART, run


def rendered(tools, **values):
    """By kind, and for a ConfigMap by what follows the release's name."""
    command = (tools / "helm", "template", NAME, CHART, f"--namespace={NAMESPACE}", "--values=-")
    objects = filter(None, yaml.safe_load_all(run(*command, stdin=json.dumps(values))))
    return {each["kind"] + each["metadata"]["name"].removeprefix(NAME): each for each in objects}
