"""One bad GPU, query or worker takes down only itself."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import pytest

from agent.driver.scanner import Scanner
from agent.host.tree import Host
from agent.model.claims import gpu_name
from agent.nvml.process import NvmlError, Worker, Workers
from agent.nvml.query import BUILT_IN_QUERIES
from agent.nvml.session import Session, StartError
from agent.settings.core import DriverSettings
from agent.sim.demo.process import AgentProcess
from agent.sim.host import cgroups
from agent.sim.kubelet import GPU, StandInKubelet
from agent.sim.store import StateStore
from tests.process.test_queries import first_gpu

HANG_SECONDS = 2


@asynccontextmanager
async def serving(node, hang_seconds=20):
    env = {"GPU_AGENT_DRIVER__TIMEOUT": str(hang_seconds), "GPU_AGENT_HEALTH__ENABLED": "false"}
    env["GPU_AGENT_VALIDATOR__CUDA"] = "false"  # its child would be counted as a worker
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        await kubelet.offered(len(node.gpus))
        yield kubelet, agent


@pytest.fixture
async def scan():
    """Each call is one of the agent's periodic looks at the node, without the wait between them."""
    surveyors = {}

    async def look(node):
        scanner = surveyors.setdefault(node, Scanner(Host(node.root)))
        return await scanner.scan(DriverSettings(prepare_node=False, timeout=HANG_SECONDS))

    yield look
    for scanner in surveyors.values():
        await scanner.close()


def faults(snapshot):
    return [(finding.code, finding.device) for finding in snapshot.findings]


def processes():
    """The state and the parent of each, zombies included."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            found[int(path.parent.name)] = state, int(parent)
    return found


def workers(agent):
    return [pid for pid, (_, parent) in processes().items() if parent == agent.process.pid]


async def until(condition):
    with anyio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.05)


def prompt_a_look(node):
    """The agent watches this directory, so a test need not wait for its next periodic look."""
    os.utime(node.path("/dev"))


@pytest.mark.parametrize(
    ("fault", "code"),
    [("lose_gpu", "gpu-failed"), ("hang", "gpu-unresponsive"), ("crash", "gpu-unresponsive")],
)
async def test_a_bad_gpu_is_withheld_alone_and_comes_back(node, fault, code):
    uuids = [gpu.uuid for gpu in node.gpus]
    async with serving(node, HANG_SECONDS) as (kubelet, agent):
        getattr(node, fault)(1)
        prompt_a_look(node)
        assert await kubelet.offered(3) == [uuids[0], *uuids[2:]]
        assert [(f["code"], f["device"]) for f in (await agent.status())["findings"]] == [(code, uuids[1])]
        assert uuids[1] not in (await kubelet.admit(3)).ids
        node.clear_faults()
        prompt_a_look(node)
        await kubelet.offered(4)
        await until(lambda: len(workers(agent)) == 1)
        for sent in kubelet.resources[GPU].lists:
            assert {device.id for device in sent.devices if device.health != "Healthy"} <= {uuids[1]}


async def test_a_killed_worker_is_replaced_and_the_kubelet_sees_nothing(node):
    async with serving(node) as (kubelet, agent):
        lists = list(kubelet.resources[GPU].lists)
        [worker] = workers(agent)
        os.kill(worker, signal.SIGKILL)
        await until(lambda: set(node.clients()) - {worker})
        node.lose_gpu(0)  # the next list, which shows that there was none in between
        prompt_a_look(node)
        await kubelet.offered(3)
        assert kubelet.resources[GPU].lists[:-1] == lists
        assert len(kubelet.registrations) == 1


@asynccontextmanager
async def session_on(node):
    pool = Workers()
    nvml, cuda = (node.path(node.library_dir / name) for name in ("libnvidia-ml.so.1", "libcuda.so.1"))
    try:
        yield Session(pool, nvml, cuda, seconds=600), pool
    finally:
        await pool.end_all(5)


async def test_a_worker_that_is_killed_while_it_starts_is_started_again(node):
    node.hang(None, "nvmlInit")
    async with session_on(node) as (session, pool):
        count = asyncio.create_task(session.count())
        await until(pool.alive)
        pool.alive()[0].process.kill()
        node.clear_faults()
        assert await count == 4


async def test_a_question_ends_at_once_when_the_driver_is_dropped_and_blames_no_gpu(node):
    node.hang(0)
    async with session_on(node) as (session, _):
        await session.count()
        question = asyncio.create_task(session.ask_about(0, BUILT_IN_QUERIES["gpu"]))
        await anyio.wait_all_tasks_blocked()
        session.close()
        with anyio.fail_after(30), pytest.raises(StartError):
            await question


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
async def test_a_hung_worker_ends_with_the_agent(node, sent):
    node.hang(0)
    async with AgentProcess(node.root, env={"GPU_AGENT_DRIVER__TIMEOUT": "600"}) as agent:
        await until(node.clients)
        [worker] = node.clients()
        assert await agent.stop(sent) == (0 if sent == signal.SIGTERM else -sent)
        await until(lambda: processes().get(worker, "Z")[0] == "Z")


async def test_no_worker_is_left_once_the_driver_is_gone(node):
    async with serving(node) as (kubelet, agent):
        node.remove_libraries()
        await kubelet.offered(0)
        await until(lambda: not workers(agent))


async def test_unsupported_and_missing_queries_only_leave_their_fields_empty(node, scan):
    node.fail("nvmlDeviceGetMemoryInfo", "FUNCTION_NOT_FOUND", 0)
    node.fail("nvmlDeviceGetPciInfo", "UNKNOWN", 1)
    for call in ("nvmlDeviceGetMigMode", "nvmlDeviceGetNvLinkState", "nvmlDeviceGetGpuFabricInfo"):
        node.fail(call, "FUNCTION_NOT_FOUND")
    snapshot = await scan(node)
    assert not snapshot.findings
    assert [gpu.memory_bytes is None for gpu in snapshot.gpus] == [True, False, False, False]
    assert [gpu.bus_id is None for gpu in snapshot.gpus] == [False, True, False, False]


async def test_a_failed_query_changes_no_fact_and_never_means_unsupported(make_node, scan):
    clique = "7b968a6d-c8aa-45e1-9e07-e1e51be99c31.4"
    node = make_node(model="h100", gpus=2, driver="615.71.09", clique=clique, mig={1: ["1g.10gb+me"]})
    node.fail("nvmlDeviceGetMemoryLimits", "UNKNOWN")
    before = (await scan(node)).gpus
    assert [(gpu.limits_memory, gpu.clique) for gpu in before] == [(True, clique), (False, clique)]
    facts = "Name Serial PciInfo MemoryInfo CudaComputeCapability PowerManagementLimitConstraints"
    for fact in f"{facts} GpuFabricInfo GpuFabricInfoV GpuInstanceById GpuInstanceProfileInfo".split():
        node.fail(f"nvmlDeviceGet{fact}", "UNKNOWN")
    snapshot = await scan(node)
    assert (snapshot.gpus, snapshot.findings) == (before, ())
    async with first_gpu(node) as first:
        with pytest.raises(NvmlError):
            await first.ask("clique")

    for code in ("FUNCTION_NOT_FOUND", "UNKNOWN"):
        node.clear_faults()
        node.fail("nvmlDeviceGetMemoryLimits", code)
        assert not (await scan(node)).gpus[0].limits_memory


async def test_memory_can_be_limited_only_with_a_controller_and_the_modules_accounting(make_node, scan):
    node = make_node(gpus=1, driver="615.71.09")
    cases = [("misc", "", True), ("", "", False), ("dmem misc", "RmMemacctMode=1", True)]
    for controllers, keys, can_limit in (*cases, ("misc", "RmOther=1; RmMemacctMode=0x0", False)):
        cgroups.add_process(node.root, "self", "/kubepods/agent", controllers)
        node.write({"/proc/driver/nvidia/params": f'RegistryDwords: "{keys}"\n'})
        assert (await scan(node)).gpus[0].limits_memory == can_limit, (controllers, keys)


@pytest.mark.parametrize("fault", ["hang", "crash"])
async def test_trouble_with_the_topology_costs_no_gpu(node, scan, fault):
    getattr(node, fault)(0, "nvmlDeviceGetTopologyCommonAncestor")
    for _ in range(2):
        snapshot = await scan(node)
        assert (len(snapshot.gpus), faults(snapshot)) == (4, [])


@pytest.mark.parametrize("query", ["MigMode", "MaxMigDeviceCount", "Attributes"])
async def test_a_split_gpu_whose_layout_cannot_be_read_keeps_it_and_is_withheld(make_node, scan, query):
    node = make_node(gpus=2, mig={0: ["3g.20gb", "3g.20gb"]})
    before = await scan(node)
    node.fail(f"nvmlDeviceGet{query}", "UNKNOWN", 0)
    after = await scan(node)
    assert (after.gpus, faults(after)) == (before.gpus, [("gpu-failed", node.gpus[0].uuid)])


async def test_a_gpu_that_leaves_the_list_shares_its_index_with_no_other(node, scan):
    gone = (await scan(node)).gpus[0]
    with StateStore(node.root).edit() as state:
        del state.gpus[0]
        for gpu in state.gpus:
            gpu.index -= 1
    for _ in range(2):
        snapshot = await scan(node)
        assert [gpu.index for gpu in snapshot.gpus] == [0, 1, 2, 3]
        assert faults(snapshot) == [("gpu-failed", gone.uuid)]


async def test_a_gpu_that_is_stuck_in_the_kernel_costs_no_other_after_a_reset(node, monkeypatch):
    within, stuck = Worker._within, []

    async def outlives_the_kill(worker, seconds, answer):
        try:
            return await within(worker, seconds, answer)
        except TimeoutError:
            worker.process.kill = lambda: None
            stuck.append((worker.process, worker._channel.dup()))  # or it would exit at the hang-up
            raise

    monkeypatch.setattr(Worker, "_within", outlives_the_kill)
    scanner = Scanner(Host(node.root))
    scan = partial(scanner.scan, DriverSettings(prepare_node=False, timeout=1.5))

    try:
        await scan()
        node.hang(1)
        assert faults(await scan()) == [("gpu-unresponsive", node.gpus[1].uuid)]
        scanner.session._suspended_gpus[1].until = 0  # the first probe is due
        await scanner.session.probe_unresponsive_gpus()
        assert faults(await scan()) == [("gpu-unresponsive", node.gpus[1].uuid)]
        await scanner.close(0.5)  # as `nvml_closed` does for the reset of any GPU
        after = await scan()
        assert faults(after) == [("gpu-unresponsive", node.gpus[1].uuid)]
    finally:
        for process, channel in stuck:
            process.send_signal(signal.SIGKILL)
            channel.close()
        await scanner.close()


async def test_cuda_checks_that_get_stuck_together_leave_room_for_nvml():
    workers = Workers()
    children = [workers.spawn_cuda([f"GPU-{index}"], {}, workers.latency) for index in range(4)]
    try:
        for child in children:
            child.process.send_signal(signal.SIGSTOP)
            child.process.kill = lambda: None
            child.end()
        with pytest.raises(NvmlError, match="stuck in the kernel"):
            workers.spawn_cuda(["GPU-4"], {}, workers.latency)
        assert workers.spawn().usable
    finally:
        for child in children:
            child.process.send_signal(signal.SIGKILL)
        await workers.end_all(5)


async def test_the_one_device_of_wsl2_keeps_its_dra_name_without_its_first_gpu(make_node):
    node = make_node(platform="wsl2", gpus=2)
    scanner = Scanner(Host(node.root), has_published=lambda: True)
    scan = partial(scanner.scan, DriverSettings(prepare_node=False))
    try:
        await scan()
        await scanner.close()
        node.hide_gpu(0)
        [device] = [gpu for gpu in (await scan()).gpus if gpu.device_id]
        assert (device.uuid, gpu_name(device)) == (node.gpus[1].uuid, "gpu-0")
    finally:
        await scanner.close()
