"""The lab's node: a machine to run commands on, and a cluster of one."""

import json

from tests.e2e.harness.shell import LAB, run
from tests.e2e.harness.waiting import eventually

NAME = "gpu-node"
PLAIN_RUNTIME = {"ENABLE_CDI": "true", "NVIDIA_RUNTIME": "", "DEFAULT_RUNTIME": "runc"}


class Node:
    def __init__(self, state):
        self.state = state
        self._runtime = PLAIN_RUNTIME

    def _lab(self, verb, *arguments, **options):
        return run(LAB / "node", verb, self.state, *arguments, **options)

    def up(self):
        self._lab("up", env=self._runtime)

    def down(self):
        self._lab("down")

    def load(self, archive):
        self._lab("load", archive)

    def restart(self, component):
        self._lab("restart", component)

    def use_runtime(self, *, cdi=True, nvidia="", default="runc"):
        """Configure containerd. `nvidia` is the program of a second handler with that name."""
        wanted = {"ENABLE_CDI": str(cdi).lower(), "NVIDIA_RUNTIME": str(nvidia), "DEFAULT_RUNTIME": default}
        if wanted != self._runtime:
            self._runtime = wanted
            self._lab("runtime", env=wanted)
            # To list what runs, the kubelet must have dialled the new containerd.
            running = f"/api/v1/nodes/{NAME}/proxy/runningpods/"
            eventually("the kubelet to reach containerd", lambda: self.kubectl("get", "--raw", running))

    def run(self, *command, stdin=""):
        return self._lab("exec", *command, stdin=stdin)

    def sh(self, script):
        return self.run("bash", "-euc", script)

    def glob(self, pattern):
        return sorted(self.sh(f"compgen -G '{pattern}' || true").split())

    def write(self, path, text):
        self.run("install", "-D", "-m", "644", "/dev/stdin", path, stdin=text)

    def kubectl(self, *arguments, stdin=""):
        return self.run("kubectl", *arguments, stdin=stdin)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def create(self, manifest):
        options = ("--validate=false", "--filename=-", "--output=json")
        return json.loads(self.kubectl("create", *options, stdin=json.dumps(manifest)))

    def allocatable(self, resource="nvidia.com/gpu"):
        return int(self.get("node", NAME)["status"]["allocatable"].get(resource, 0))

    def await_allocatable(self, count, resource="nvidia.com/gpu"):
        eventually(f"{count} of {resource}", lambda: self.allocatable(resource), lambda seen: seen == count)

    def await_capacity(self, count, resource="nvidia.com/gpu"):
        eventually(
            f"a capacity of {count} of {resource}",
            lambda: self.get("node", NAME)["status"]["capacity"].get(resource),
            lambda seen: seen == str(count),
        )

    def log(self, component):
        return (self.state / "log" / component).read_text()
