"""This module controls the lab's node, which is both a machine to run commands on and a one-node cluster."""

import atexit
import json
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

from tests.e2e.harness.shell import LAB, CommandError, run
from tests.e2e.harness.waiting import eventually

NAME = "gpu-node"
# The key says how the runtime can tell the agent that a container is about to start.
RUNTIMES = {
    "nri": {"containerd": "2"},
    "hook": {"containerd": "1.7", "cdi": True},
    "neither": {"containerd": "1.7"},
}


def _runtime_settings(containerd="2", cdi=None, nri=None, nvidia="", default="runc"):
    switch = {None: "", True: "true", False: "false"}
    return {
        "CONTAINERD": containerd,
        "ENABLE_CDI": switch[cdi],
        "ENABLE_NRI": switch[nri],
        "NVIDIA_RUNTIME": str(nvidia),
        "DEFAULT_RUNTIME": default,
    }


@cache
def images(*options):
    """Return an archive from build-images. It is built once, for all nodes of this run."""
    scratch = tempfile.mkdtemp(prefix="lab-images-")
    atexit.register(shutil.rmtree, scratch)
    archive = Path(scratch, "images.tar")
    run(LAB / "build-images", *options, archive)
    return archive


@contextmanager
def running_node(gates=()):
    """Yield a new node that has the images of this checkout."""
    # Below pytest's own directory, the paths of sockets would get too long.
    scratch = Path(tempfile.mkdtemp(prefix="lab-", dir="/tmp"))
    node = Node(scratch / "node")
    try:
        with ThreadPoolExecutor() as pool:
            archive = pool.submit(images)
            node.up(gates)
        node.load(archive.result())
        yield node
    finally:
        if node.state.exists():
            node.down()
        shutil.rmtree(scratch)


@contextmanager
def pods_held_back(state):
    """Let a kubelet that starts in the block learn of its pods only after it.

    It admits them as soon as it can, and a busy machine decides whether a plugin has registered by then.
    """
    (held := state / "held/pods").touch()
    try:
        yield
    finally:
        held.unlink()


class Node:
    name = NAME
    address = "192.0.2.1"

    def __init__(self, state):
        self.state = state
        self._runtime = _runtime_settings()
        self._proxy = None

    @property
    def files(self):
        """Return a directory that shows the node's files with no command: the root of its first process."""
        launcher = (self.state / "pid").read_text().strip()
        first = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()[0]
        return Path(f"/proc/{first}/root")

    def _lab(self, verb, *arguments, **options):
        return run(LAB / "node", verb, self.state, *arguments, **options)

    def up(self, gates=()):
        chosen = {"FEATURE_GATES": ",".join(f"{gate}=true" for gate in gates)} if gates else {}
        self._lab("up", env=self._runtime | chosen)

    def down(self):
        self._lab("down")
        if self._proxy:  # It has ended with the node.
            self._proxy.communicate()

    def load(self, archive):
        self._lab("load", archive)

    def restart(self, component):
        self._lab("restart", component)

    @contextmanager
    def without(self, component):
        self._lab("stop", component)
        try:
            yield
        finally:
            self._lab("start", component)

    @contextmanager
    def kubelet_restarting(self):
        """Restart the kubelet, and let it learn of its pods only after the block."""
        with pods_held_back(self.state):
            self.restart("kubelet")
            yield

    def use_runtime(self, *, containerd="2", cdi=None, nri=None, nvidia="", default="runc"):
        """Configure containerd "2" or "1.7". Left at None, CDI and NRI are on in 2 and off in 1.7.

        `nvidia` is the program of a second handler with that name. The release can change only with no pods.
        """
        wanted = _runtime_settings(containerd, cdi, nri, nvidia, default)
        if containerd != self._runtime["CONTAINERD"]:
            # 1.7 cannot talk to the shims of 2, and a sandbox can outlive its pod for a moment.
            listing = ("ctr", "-n", "k8s.io", "tasks", "ls", "--quiet")
            eventually("every container to end", lambda: self.run(*listing), lambda seen: not seen)
        if wanted != self._runtime:
            self._runtime = wanted
            self._lab("runtime", env=wanted)
            # To list what runs, the kubelet must have dialled the new containerd.
            running = f"/api/v1/nodes/{self.name}/proxy/runningpods/"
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

    def read(self, path):
        """GET a path from the API server. Starting kubectl for each poll would take a fifth of the CPU."""
        if self._proxy is None:
            command = [
                LAB / "node",
                "exec",
                self.state,
                "kubectl",
                "proxy",
                f"--unix-socket={self.state}/api",
            ]
            self._proxy = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            self._proxy.stdout.readline()  # It prints a line once it listens.
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(f"{self.state}/api")
            connection.request("GET", path)
            body = (response := connection.getresponse()).read()
        if response.status != 200:
            raise CommandError(f"GET {path} gave {response.status}: {body}")
        return json.loads(body)

    def itself(self):
        """Return the Node object."""
        return self.read(f"/api/v1/nodes/{self.name}")

    def pods(self, namespace="default"):
        return self.read(f"/api/v1/namespaces/{namespace}/pods")["items"]

    def slices(self):
        return self.read("/apis/resource.k8s.io/v1/resourceslices")["items"]

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def create(self, manifest):
        options = ("--validate=false", "--filename=-", "--output=json")
        return json.loads(self.kubectl("create", *options, stdin=json.dumps(manifest)))

    def labels(self):
        return self.itself()["metadata"]["labels"]

    def label(self, *changes):
        """Change the Node's labels. Each change is `key=value`, or `key-` to remove the label."""
        self.kubectl("label", "--overwrite", "node", self.name, *changes)

    def await_label(self, key, value):
        eventually(f"the label {key}={value}", self.labels, lambda seen: seen.get(key) == value)

    def taints(self):
        return [taint["key"] for taint in self.itself()["spec"].get("taints", ())]

    def await_condition(self, reason, kind="GPUReady"):
        def read():
            conditions = self.itself()["status"]["conditions"]
            return next((each for each in conditions if each["type"] == kind), {})

        return eventually(f"{kind} to say {reason}", read, lambda seen: seen.get("reason") == reason)

    def forget(self):
        """Remove what agents and tests have put on the Node, and delete its Events."""
        node = self.itself()

        def foreign(key):
            return not key.partition("/")[0].endswith("kubernetes.io")

        metadata = {
            part: dict.fromkeys(filter(foreign, node["metadata"].get(part, ())))
            for part in ("labels", "annotations")
        }
        conditions = [
            {"type": each["type"], "$patch": "delete"}
            for each in node["status"]["conditions"]
            if not each["reason"].startswith("Kubelet")
        ]
        taints = [taint for taint in node["spec"].get("taints", ()) if not foreign(taint["key"])]
        for options, patch in (
            ((), {"metadata": metadata, "spec": {"taints": taints}}),
            (("--subresource=status",), {"status": {"conditions": conditions}}),
        ):
            self.kubectl("patch", "node", self.name, *options, "--patch", json.dumps(patch))
        self.kubectl("delete", "--raw", "/api/v1/namespaces/default/events")

    def allocatable(self, resource="nvidia.com/gpu"):
        return int(self.itself()["status"]["allocatable"].get(resource, 0))

    def await_allocatable(self, count, resource="nvidia.com/gpu"):
        eventually(f"{count} of {resource}", lambda: self.allocatable(resource), lambda seen: seen == count)

    def await_capacity(self, count, resource="nvidia.com/gpu"):
        eventually(
            f"a capacity of {count} of {resource}",
            lambda: self.itself()["status"]["capacity"].get(resource),
            lambda seen: seen == str(count),
        )

    def log(self, component):
        return (self.state / "log" / component).read_text()
