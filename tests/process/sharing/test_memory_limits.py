"""Memory limits on containers' cgroups. A process with simulated CUDA stands for each container."""

import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack
from itertools import count
from uuid import uuid4

import anyio
import pytest

from agent.model import memory_limits
from agent.model.devices import Gpu
from agent.model.memory_limits import LABEL
from agent.model.mps import Limits
from agent.sim.hardware.defects import MEMORY_BYTES
from agent.sim.host import cgroups
from agent.sim.nvml.memory_limits import NO_LIMIT
from tests.process.dra.conftest import make_rig  # noqa: F401
from tests.process.dra.rig import ALONE, ALPHA
from tests.process.sharing.support import SHARED, eventually, finds, renamed, sharing
from tests.process.sharing.test_mps_clients import told
from tests.process.stand_in_runtime import containerd

NEW, OLD, GIB = "615.71.09", "580.65.06", 2**30
# For each line, it takes that many sixteenths of the GPU, and prints how many it got and how many it sees.
PROGRAM = f"""
import ctypes, sys
cuda, word = None, ctypes.c_uint64()
for line in sys.stdin:
    if not cuda:
        cuda = ctypes.CDLL(sys.argv[1])
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(word), 0), cuda.cuCtxSetCurrent(word)
    part = ctypes.c_size_t({MEMORY_BYTES // 16})
    got = sum(not cuda.cuMemAlloc_v2(ctypes.byref(word), part) for _ in range(int(line)))
    cuda.cuMemGetInfo_v2(ctypes.byref(ctypes.c_uint64()), ctypes.byref(word))
    print(got, word.value // part.value, flush=True)
"""


class Containers:
    """Acts as the runtime: it makes a container's cgroup, and runs the hooks of its CDI devices."""

    def __init__(self, node, stack):
        self._node, self._stack, self._serial = node, stack, count()

    async def create(
        self, cdi_names, pod, name="main", *, uid=None, controllers="misc", below="", by_nri=False
    ):
        """Return the container's process, and what its hooks said if one has failed."""
        node, cuda = self._node, self._node.path(f"{self._node.library_dir}/libcuda.so.1")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = self._stack.enter_context(subprocess.Popen([sys.executable, "-c", PROGRAM, cuda], **pipes))  # noqa: ASYNC220
        self._stack.callback(process.kill)
        cgroups.add_process(node.root, process.pid, f"/kubepods{below}/{next(self._serial)}", controllers)
        specs = [json.loads(path.read_text()) for path in node.path("/run/cdi").iterdir()]
        edits = []
        for spec in specs:
            own = [it for it in spec["devices"] if f"{spec['kind']}={it['name']}" in cdi_names]
            edits += [it["containerEdits"] for it in (own if by_nri else [spec, *own]) if own]
        hooks = [hook for each in edits for hook in each.get("hooks", ())]
        names = {
            "sandbox-namespace": "default",
            "sandbox-name": pod,
            "sandbox-uid": uid,
            "container-name": name,
        }
        config = {
            "root": {"path": "rootfs"},
            "mounts": [],
            "linux": {"devices": [it for each in edits for it in each.get("deviceNodes", ())]},
            "process": {},
            "hooks": {"createRuntime": hooks},
        }
        config["annotations"] = {f"io.kubernetes.cri.{key}": value for key, value in names.items()}
        node.write({f"/bundles/{process.pid}/config.json": json.dumps(config)})
        state = node.path(f"/bundles/{process.pid}/state.json")
        state.write_text(json.dumps({"pid": process.pid, "bundle": f"/bundles/{process.pid}"}))
        for hook in hooks:
            with state.open() as stdin:
                done = await anyio.run_process([*map(node.path, hook["args"][:2])], stdin=stdin, check=False)
            if done.returncode:
                process.kill()
                return None, done.stderr.decode()
        return process, None

    async def start(self, *arguments, **options):
        process, refusal = await self.create(*arguments, **options)
        assert refusal is None
        return process

    def of(self, admission):
        return {
            "cdi_names": [it.name for it in admission.grant.cdi_devices],
            "pod": admission.pod,
            "uid": admission.uid,
        }


def take(container, sixteenths):
    print(sixteenths, file=container.stdin, flush=True)
    return tuple(map(int, container.stdout.readline().split()))


def limits(node):
    entries = node.gpus[0].memory_limits.values()
    return sorted((soft, hard / GIB) for soft, hard, _ in entries if hard != NO_LIMIT)


@pytest.fixture
def driver():
    return NEW


@pytest.fixture
def gpus():
    return 1


@pytest.fixture
def node(make_node, gpus, driver):
    return make_node(gpus=gpus, driver=driver)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
async def containers(node, stack):
    async with containerd(node.root, enableCDI=True):
        yield Containers(node, stack)


async def test_the_greedy_replica_fails_and_the_other_is_untouched(
    node, kubelet, api, configs, start, containers
):
    configs.put(default=renamed(4, limitMemory=True))
    agent = await start()
    await kubelet.offered(4, SHARED)
    await api.labelled({LABEL: "true"})
    one, three = await kubelet.admit(1, SHARED, pod="greedy"), await kubelet.admit(3, SHARED)
    # The driver would accept a limit on a cgroup with neither controller, and charge an ancestor instead.
    assert "cannot be limited" in (await containers.create(**containers.of(one), controllers=""))[1]
    greedy = await containers.start(**containers.of(one))
    other = await containers.start(**containers.of(three), controllers="dmem")
    assert (take(greedy, 16), take(other, 12)) == ((4, 4), (12, 12))
    assert limits(node) == [(0, 10), (0, 30)]
    await agent.metrics(
        lambda it: sorted(it.values("gpu_agent_pod_memory_limit_bytes")) == [10 * GIB, 30 * GIB]
    )

    # A container that restarts while the agent is away waits for the next one.
    await agent.stop(signal.SIGKILL)
    greedy.kill()
    greedy.wait()
    async with anyio.create_task_group() as tasks:

        async def restart():
            assert take(await containers.start(**containers.of(one)), 16) == (4, 4)

        tasks.start_soon(restart)
        agent = await start()
    report = await agent.status(
        lambda it: [h.get("memory_enforced_by") for h in it["holders"]].count("driver") == 2
    )
    assert {h["memory_limit_mib"] for h in report["holders"] if "ids" in h} == {10240, 30720}
    other.kill()
    await eventually(lambda: limits(node) == [(0, 10)])

    node.fail("nvmlDeviceSetMemoryLimits", "NO_PERMISSION")
    _, refusal = await containers.create(**containers.of(three))
    assert "cannot be limited" in refusal
    assert "Insufficient Permissions" in refusal
    await told(api, "MemoryLimitFailed", three.pod, "Insufficient Permissions")

    configs.put(default=renamed(8, limitMemory=True))
    await finds(agent, "handover", "pod default/greedy")


async def test_a_limit_lasts_as_long_as_its_container_and_no_longer(
    node, kubelet, configs, start, containers
):
    configs.put(default=renamed(4, limitMemory=True))
    agent = await start()
    await kubelet.offered(4, SHARED)
    admitted = await kubelet.admit(1, SHARED)
    limited = await containers.start(**containers.of(admitted))

    # An ancestor has a limit of the same amount. With NRI, the only hook is that of the limit.
    second = await kubelet.admit(1, SHARED, pod="nested")
    nested = await containers.start(**containers.of(second), below="/0", by_nri=True)
    assert limits(node) == [(0, 10), (0, 10)]

    # The agent was the GPU's only user.
    await agent.stop(signal.SIGKILL)
    await eventually(lambda: not node.clients(0))
    assert take(limited, 16) == (4, 4)

    # The runtime removes the cgroups before the agent can clear their limits.
    for container in (limited, nested):
        container.kill()
        container.wait()
    shutil.rmtree(node.path("/sys/fs/cgroup/kubepods/0"))
    kubelet.end(admitted)
    kubelet.end(second)
    configs.put(default="")
    await start()
    await kubelet.offered(1)
    await eventually(lambda: not node.state.is_persistent(node.gpus[0]))
    await eventually(lambda: limits(node) == [(0, 10)])  # The agent's own cgroup has inherited the other.
    whole = await containers.start(**containers.of(await kubelet.admit(1)))
    await eventually(lambda: not limits(node))
    assert take(whole, 16) == (16, 16)


@pytest.mark.parametrize("gpus", [2])
async def test_no_container_starts_without_its_limit_whatever_is_lost(
    node, kubelet, api, configs, start, containers
):
    node.fail("nvmlDeviceGetMemoryLimits", "UNKNOWN")
    configs.put(default=sharing(4, limitMemory=True, devices=[0]))
    agent = await start()
    ids = sorted(await kubelet.offered(5), key=lambda id_: "::" in id_)
    older = await kubelet.admit(1, ids=ids[-1:])
    older.grant.annotations.clear()  # the next checkpoint has it as an earlier release answered
    whole, limited = [await kubelet.admit(1, ids=[id_]) for id_ in ids[:2]]
    assert take(await containers.start(**containers.of(whole)), 0) == (0, 16)
    limited = containers.of(limited)
    assert "cannot be limited" in (await containers.create(**limited))[1]
    node.clear_faults()
    assert take(await containers.start(**limited), 0) == (0, 4)

    # The rule and its record go, a stored process ID passes to a thread, and the driver cannot limit.
    await agent.stop(signal.SIGKILL)
    node.path("/var/lib/gpu-node-agent/roles.json").unlink()
    configs.put(default="")
    stored = node.path("/run/gpu-node-agent/memory-limits.json")
    thread = await anyio.to_thread.run_sync(threading.get_native_id)
    stored.write_text(re.sub(r'"pid": ?\d+', f'"pid": {thread}', stored.read_text()))
    node.fail("nvmlDeviceGetMemoryLimits", "FUNCTION_NOT_FOUND")
    agent = await start()
    await finds(agent, "handover")
    assert "Function Not Found" in (await containers.create(**limited))[1]
    node.clear_faults()
    assert take(await containers.start(**limited), 16) == (4, 4)
    assert f'"pid":{thread},' not in stored.read_text().replace(" ", "")
    assert "cannot tell its amount" in (await containers.create(**containers.of(older)))[1]


@pytest.mark.parametrize("driver", [OLD])
async def test_a_limit_that_only_a_variable_of_mps_holds_is_not_called_enforced(
    node, kubelet, api, configs, start
):
    configs.put(default=sharing(4, "mps", block={"failRequestsGreaterThanOne": False}))
    agent = await start()
    await kubelet.offered(4)
    for held, pod, by in ((4, "all", "mps"), (1, "one", "none")):
        admitted = await kubelet.admit(held, pod=pod)
        wanted = [(f"pod default/{pod}", by)]
        await agent.status(
            lambda it, wanted=wanted: (
                [(h["holder"], h["memory_enforced_by"]) for h in it["holders"] if h.get("pod")] == wanted
            )
        )
        if pod == "all":
            kubelet.end(admitted)
    await told(api, "MemoryNotEnforced", "one", "only in a variable")
    assert [it["involvedObject"]["name"] for it in api.events if it["reason"] == "MemoryNotEnforced"] == [
        "one"
    ]


@pytest.mark.parametrize(
    ("daemon", "client", "has_namespaces", "is_enforced"),
    [
        ((None, None), (20, 10), False, False),
        ((10, 20), (10, 10), False, False),
        ((20, 10), (20, 10), False, True),
        ((None, None), (5, 10), True, True),
        ((None, None), (20, 10), True, False),
        ((None, None), (None, 10), True, False),
    ],
)
def test_mps_enforces_what_its_daemon_or_a_namespace_carries(daemon, client, has_namespaces, is_enforced):
    amount = memory_limits.Amount(Gpu("b", 1, 1, ""), 10, "a,b", Limits(100, client[0], client[1:]))
    carried = Limits(100, daemon[0], daemon[1:])
    assert memory_limits.mps_enforces(amount, carried, has_namespaces=has_namespaces) == is_enforced


@pytest.mark.parametrize(("driver", "is_asked"), [(NEW, False), (OLD, True)])
async def test_with_no_limit_a_greedy_replica_starves_the_other(
    node, kubelet, api, configs, start, containers, is_asked, gpu_agent
):
    configs.put(default=renamed(2, limitMemory=is_asked))
    agent = await start()
    await kubelet.offered(2, SHARED)
    admitted = [await kubelet.admit(1, SHARED, pod=name) for name in ("greedy", "other")]
    greedy, other = [await containers.start(**containers.of(each)) for each in admitted]
    assert (take(greedy, 16), take(other, 1)) == ((16, 16), (0, 16))
    if is_asked:
        await finds(agent, "memory-not-enforced", "driver 615")
        await told(api, "MemoryNotEnforced", "greedy", "20480 MiB of GPU 0 are counted")
        assert (
            "20480 MiB, only counted"
            in gpu_agent("status", f"--url={await agent.url()}", env={"COLUMNS": "200"}).stdout
        )
        assert LABEL not in api.node["metadata"]["labels"]


async def test_a_claim_gets_exactly_its_amount_however_many_containers_use_it(make_rig, stack):  # noqa: F811
    rig = await make_rig(gpus=1, driver=NEW, gates=ALPHA)
    containers = Containers(rig.node, stack)
    async with containerd(rig.node.root, enableCDI=True):
        await rig.start(ALONE, "--set=dra.shareMemory=true")
        await rig.api.until(
            lambda: (
                rig.api.dra.devices.get(rig.names[0], {}).get("attributes", {}).get("memoryLimits")
                == {"bool": True}
            )
        )

        async def claim(amount):
            prepared = await rig.prepared(rig.names[0], consumes={"memory": amount})
            return list(prepared.answer.devices[0].cdi_device_ids)

        half, quarter, eighth = await claim("20Gi"), await claim("10Gi"), await claim("5Gi")
        assert take(await containers.start(quarter + eighth, "two-claims"), 16) == (6, 6)
        first = await containers.start(half, "shared")
        assert take(first, 5) == (5, 8)
        second = await containers.start(half, "shared", "sidecar")
        assert (take(second, 16), take(first, 16)) == ((3, 3), (0, 5))
        _, refusal = await containers.create(half, "third")
        assert "already use all of its claim's memory" in refusal
        second.kill()
        await eventually(lambda: limits(rig.node) == [(0, 15), (0, 20)])

        # Two requests of one claim. The kubelet may remember the name without a share for both.
        results = [
            {
                "device": rig.names[0],
                "request": name,
                "consumedCapacity": {"memory": size},
                "shareID": str(uuid4()),
            }
            for name, size in (("big", "4Gi"), ("small", "1Gi"))
        ]
        big, small = (list(it.cdi_device_ids) for it in (await rig.prepared(*results)).answer.devices)
        assert half[0].endswith(rig.names[0])
        for names in (big, small, [big[0].removesuffix(f"-{results[0]['shareID']}")]):
            await containers.start(names, "requests")
        assert [gib for _, gib in limits(rig.node)] == [1, 4, 5, 15, 20]


@pytest.mark.parametrize("gpus", [2])
async def test_a_limited_container_waits_out_another_gpus_reset(
    node, kubelet, api, configs, start, containers
):
    configs.put(default=renamed(4, limitMemory=True, devices=[1]))
    agent = await start("--set=driver.timeout=1", "--set=validator.enabled=false")
    await kubelet.offered(4, SHARED)
    node.hang(0, "gpuSimResetGpu")  # the reset lasts 6 s
    api.set_annotations({"gpu-node-agent/reset": "0"})
    await eventually(lambda: any("GPU 0: reset" in line for line in agent.lines) and not node.clients(1))
    admitted = await kubelet.admit(1, SHARED)  # GPU 1 is still on offer
    _, refusal = await containers.create(**containers.of(admitted))
    assert refusal is None


@pytest.mark.parametrize("gpus", [2])
async def test_another_gpus_reset_costs_a_limited_gpu_no_persistence_mode(
    node, kubelet, api, configs, start, containers
):
    with node._store.edit() as state:
        state.gpu(1).persistence = True  # as `nvidia-smi -pm 1` does at boot
    configs.put(default=renamed(4, limitMemory=True, devices=[1]))
    agent = await start("--set=driver.timeout=1", "--set=validator.enabled=false")
    await kubelet.offered(4, SHARED)
    await containers.start(**containers.of(await kubelet.admit(1, SHARED)))
    node.hang(0, "gpuSimResetGpu")
    api.set_annotations({"gpu-node-agent/reset": "0"})
    await eventually(lambda: any("GPU 0: reset" in line for line in agent.lines) and not node.clients(1))
    await containers.create(**containers.of(await kubelet.admit(1, SHARED)))
    await agent.logged(code="repair-failed")
    # With such an entry, the mode would be turned off after the last container.
    assert "persistence-on" not in node.path("/run/gpu-node-agent/journal.json").read_text()
    assert node.gpus[1].persistence
