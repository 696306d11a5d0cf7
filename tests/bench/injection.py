"""Measure what a GPU adds to a container's start in the real containerd, by our CDI spec and the toolkit's.

The driver's files are real. Both specs have the same GPU, and a container with none is the baseline.
"""

import json
from itertools import count
from statistics import median

import anyio
import grpc

from agent.injection.cdi import FILE_NAME
from tests.bench import peers
from tests.bench.client import dial, timed
from tests.bench.result import Result
from tests.e2e.harness.node import RUNTIMES, running_node
from tests.e2e.harness.release import Release
from tests.e2e.harness.shell import LAB, run
from tests.e2e.harness.simulator import Simulator
from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import Workload

ROUNDS = 30
TRIGGERS = {"nri": "NRI", "hook": "the hook"}
# This hook covers a file in the container's own /proc, which only a real kernel module makes.
ONE_HOOK_LESS = "--disable-hook=disable-device-node-modification"

wire = grpc.protos("tests/bench/containers.proto")


async def measure():
    for runtime, trigger in TRIGGERS.items():
        (bare, *sides), counts = await anyio.to_thread.run_sync(_starts, runtime)
        ours, mounts_alone, *theirs = ([each - median(bare) for each in side] for side in sides)
        yield Result(
            f"A container's start with no GPU, containerd {RUNTIMES[runtime]['containerd']}", bare, "ms"
        )
        name = f"What injection adds to a container's start, by {trigger}"
        yield Result(name, ours, "ms", 0.5 if theirs else None, *theirs)
        yield Result(f"What our mounts alone add, in the run with {trigger}", mounts_alone, "ms")
    yield Result("Mounts in the spec", [counts[0]], "", None, *([each] for each in counts[1:]))


def _starts(runtime):
    """Return each device's milliseconds, and each side's number of mounts.

    The devices are: none, ours, one with only our mounts, and the toolkit's.
    """
    run(LAB / "install-tools")
    with running_node() as node:
        node.use_runtime(**RUNTIMES[runtime])
        Simulator(node).create("--gpus=2", real="ubuntu")
        agent = Release(node).install()
        node.await_allocatable(2)
        Workload.start(node, gpus=1).delete()  # The agent's start-up work is then over.
        specs = [json.loads(node.run("cat", f"/var/run/cdi/{FILE_NAME}"))]
        specs += [_toolkits_spec(node)] if peers.FOLDER else []
        ours, *theirs = (f"{spec['kind']}=0" for spec in specs)
        devices = [None, ours, _mounts_of(node, specs[0]), *theirs]
        finished = agent.logs().count("Finished a container's root")
        # The kubelet would remove containers that it does not know.
        with node.without("kubelet"), dial(node.files / "run/containerd/containerd.sock") as channel:
            sandbox, times = Sandbox(channel), [[] for _ in devices]
            for _ in range(ROUNDS):
                for device, samples in zip(devices, times, strict=True):
                    samples.append(sandbox.time_start(device))
        log = eventually("the kubelet to serve logs again", agent.logs)
        assert log.count("Finished a container's root") == finished + ROUNDS
    return times, [len(spec["containerEdits"]["mounts"]) for spec in specs]


def _mounts_of(node, spec):
    device = {"name": "0", "containerEdits": {"mounts": spec["containerEdits"]["mounts"]}}
    bare = {"cdiVersion": spec["cdiVersion"], "kind": "bench.test/mounts", "devices": [device]}
    node.write("/var/run/cdi/mounts.json", json.dumps(bare))
    return f"{bare['kind']}=0"


def _toolkits_spec(node):
    hook = f"--nvidia-cdi-hook-path={peers.FOLDER / 'nvidia-cdi-hook'}"
    spec = node.run(
        peers.FOLDER / "nvidia-ctk", "--quiet", "cdi", "generate", "--format=json", hook, ONE_HOOK_LESS
    )
    node.write("/var/run/cdi/nvidia.json", spec)
    return json.loads(spec)


class Sandbox:
    def __init__(self, channel):
        self._channel, self._numbers = channel, count()
        self._config = {
            "metadata": {"name": "bench", "uid": "bench", "namespace": "default"},
            "hostname": "bench",
        }
        self._id = self._call("RunPodSandbox", wire.RunPodSandbox(sandbox=self._config)).id

    def time_start(self, device):
        config = {
            "metadata": {"name": f"container-{next(self._numbers)}"},
            "image": {"name": "localhost/workload:lab"},
            "cdi_devices": [{"name": device}] if device else [],
        }
        request, made = wire.CreateContainer(sandbox_id=self._id, config=config, sandbox=self._config), []

        def start():
            made.append(self._call("CreateContainer", request))
            self._call("StartContainer", *made)

        milliseconds = timed(start)
        self._call("RemoveContainer", *made)
        return milliseconds

    def _call(self, name, request):
        method = self._channel.unary_unary(f"/runtime.v1.RuntimeService/{name}", None, wire.Id.FromString)
        return method(request.SerializeToString())
