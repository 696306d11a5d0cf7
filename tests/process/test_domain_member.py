"""A node's half of ComputeDomains: the claim for its channel, its daemon and its entry in the clique."""

import json
import os
import shutil
import signal
from contextlib import AsyncExitStack

import anyio
import pytest

from agent.daemons.daemon import Daemon, DriverFiles
from agent.host.tree import Host
from agent.settings.core import Settings
from agent.sim.demo.process import AgentProcess
from agent.state.shared import State
from tests.process.safety.test_not_knowing import dead_file_system, needs_mounts
from tests.process.sharing.support import eventually, finds
from tests.process.test_domain_leader import CLIQUES, KEY, add_domain
from tests.process.vfio.rig import RELEASE, VfioRig
from tests.sim.test_imex import CLIQUE, PORT, new_address

DRIVER = "compute-domain.nvidia.com"
ADDRESS = new_address()
SETTINGS = {"enabled": "true", "address": ADDRESS, "port": PORT, "commandPort": PORT + 5}


@pytest.fixture
def node(make_node):
    node = make_node(model="gb200", gpus=1, driver="580.65.06", extras=["nvidia-imex"], clique=CLIQUE)
    node.make_imex_capability()
    return node


@pytest.fixture
async def start(node, kubelet, api):
    async with AsyncExitStack() as agents:

        async def start_agent(*, registers=True, **settings):
            times = len(kubelet.dra.registrations) + 1
            options = [f"--set=computeDomains.{key}={it}" for key, it in (SETTINGS | settings).items()]
            options.append("--set=validator.enabled=false")
            agent = await agents.enter_async_context(AgentProcess(node.root, *options, env=api.env))
            if registers:
                await kubelet.dra.registered(times)
            return agent

        yield start_agent


def add_claim(api, domain):
    config = {"driver": DRIVER, "kind": "ComputeDomainChannelConfig", "domainID": domain}
    result = {"driver": DRIVER, "device": "channel-0", "request": "channel"}
    return api.dra.add_claim(result, namespace="jobs", configs=[config | {"allocationMode": "All"}])


async def channels(node, kubelet, claim):
    [answer] = await kubelet.dra.prepare(claim)
    assert not answer.error
    [spec] = node.path("/run/cdi").glob(f"*{claim.uid}*")
    return [
        each["minor"] for each in json.loads(spec.read_text())["devices"][0]["containerEdits"]["deviceNodes"]
    ]


def members(api):
    cliques = api.domains.objects[CLIQUES].values()
    return [(each["nodeName"], each["index"], each["status"]) for it in cliques for each in it["daemons"]]


def offered(api):
    return [each for each in api.dra.slices if each["spec"]["driver"] == DRIVER]


async def test_a_job_keeps_its_daemon_through_a_restart_of_the_kubelet_and_an_outage(
    node, kubelet, api, start
):
    agent = await start()
    claim = add_claim(api, domain := add_domain(api, "job"))
    assert await channels(node, kubelet, claim) == list(range(2048))
    await api.labelled({KEY: domain})
    daemon, own = node.imex_daemon().pid, [(api.name, 0, "Ready")]
    assert members(api) == own

    # A kubelet that starts may delete the node's slices, and prepares its pods' claims again.
    [before] = await api.until(lambda: offered(api))
    await kubelet.stop()
    api.dra.wipe_slices()
    await kubelet.start()
    await kubelet.dra.registered(2)
    parameters = node.path("/proc/driver/nvidia/params")
    parameters.write_text((usual := parameters.read_text()).replace("Count: 2048", "Count: 16"))
    assert await channels(node, kubelet, claim) == list(range(16))
    parameters.write_text(usual.replace("Count: 2048", "Count: 0"))
    assert "NVreg_ImexChannelCount=0" in (await kubelet.dra.prepare(claim))[0].error
    parameters.write_text(usual)
    await api.until(lambda: offered(api) and offered(api) != [before])

    # With no API server, a new agent answers from its record. Meanwhile the entry is lost.
    api.go_down()
    await agent.stop(signal.SIGKILL)
    await start()
    assert len(await channels(node, kubelet, claim)) == 2048
    api.domains.delete(CLIQUES, "default", f"{domain}.{CLIQUE}")
    api.come_back()
    await api.until(lambda: members(api) == own)
    assert node.imex_daemon().pid == daemon

    # The job can end during an outage too, which takes 5 s. The node leaves the clique afterwards.
    if os.environ.get("FULL"):
        api.go_down()
    assert await kubelet.dra.unprepare(claim) == [""]
    await eventually(lambda: not node.imex_daemon())
    assert not list(node.path("/run/cdi").glob(f"*{claim.uid}*"))
    api.come_back()
    await api.until(lambda: not members(api))
    await api.labelled({KEY: None})


async def test_under_the_hosts_service_a_claim_gets_no_channel_but_the_first(node, kubelet, api, start):
    node.start_host_imex(ADDRESS, port=PORT)
    await start(hostManaged="true")
    assert await channels(node, kubelet, add_claim(api, add_domain(api, "job"))) == [0]


async def test_a_job_can_end_after_the_plugin_is_turned_off(node, kubelet, api, start):
    agent = await start()
    await channels(node, kubelet, claim := add_claim(api, add_domain(api, "job")))
    await agent.stop()

    agent = await start(enabled="false", registers=False)
    await eventually(lambda: len(kubelet.dra.registrations) == 2, seconds=90)
    await agent.status(lambda report: report["daemons"])
    [refusal] = await kubelet.dra.prepare(other := add_claim(api, add_domain(api, "next")))
    assert "computeDomains.enabled is off" in refusal.error
    assert (await kubelet.dra.unprepare(other), bool(node.imex_daemon())) == ([""], True)
    assert (await kubelet.dra.unprepare(claim), node.imex_daemon()) == ([""], None)
    assert not any(node.path("/run/cdi").glob(f"*{claim.uid}*"))


@needs_mounts
async def test_a_spec_that_cannot_be_removed_goes_later(node, kubelet, api, start):
    await start()
    await channels(node, kubelet, claim := add_claim(api, add_domain(api, "job")))
    with dead_file_system(node.path("/run/cdi"), hangs=False):
        assert await kubelet.dra.unprepare(claim) == [""]
    await eventually(lambda: not any(node.path("/run/cdi").glob(f"*{claim.uid}*")))


@needs_mounts
async def test_a_spec_that_an_ended_agent_could_not_remove_goes_with_the_next(node, kubelet, api, start):
    agent = await start()
    await channels(node, kubelet, claim := add_claim(api, add_domain(api, "job")))
    [ours] = node.path("/run/cdi").glob(f"*{claim.uid}*")
    (nvidias := ours.with_name(ours.name.replace(claim.uid, "0"))).write_text(f"kind: k8s.{DRIVER}/claim")
    with dead_file_system(node.path("/run/cdi"), hangs=False):
        assert await kubelet.dra.unprepare(claim) == [""]
        await agent.stop(signal.SIGKILL)
    assert ours.exists()
    await start()
    await eventually(lambda: not ours.exists())
    assert nvidias.exists()


async def test_a_job_keeps_its_spec_through_a_restart_with_or_without_its_records(node, kubelet, api, start):
    agent = await start()
    await channels(node, kubelet, claim := add_claim(api, add_domain(api, "job")))
    [spec] = node.path("/run/cdi").glob(f"*{claim.uid}*")
    for lost in ((), ("/run", "/var/lib")):
        await agent.stop(signal.SIGKILL)
        for directory in lost:
            node.path(f"{directory}/gpu-node-agent/channel-claims.json").unlink()
        agent = await start()
        await agent.status(lambda seen: seen["ready"])
        assert spec.exists()


@pytest.mark.parametrize("has_ended", [True, False])
async def test_after_a_reboot_a_node_stays_in_its_clique_only_for_a_claim_that_is_in_use(
    node, kubelet, api, start, has_ended
):
    agent = await start()
    await channels(node, kubelet, claim := add_claim(api, domain := add_domain(api, "job")))
    record = node.path("/var/lib/gpu-node-agent/channel-claims.json")
    outdated = record.read_text()
    assert await kubelet.dra.unprepare(claim) == [""]
    await agent.stop()
    record.write_text(outdated)  # as if the disk had been full
    node.reboot()
    node.make_imex_capability()
    if has_ended:
        api.dra.delete_claim(claim)
    agent = await start()
    if has_ended:
        await agent.logged(message="Unprepared")
        await api.until(lambda: not members(api) and KEY not in api.labels)
        assert not node.imex_daemon()
    else:
        await api.until(lambda: members(api) == [(api.name, 0, "Ready")])
        await api.labelled({KEY: domain})


async def test_the_kubelet_gets_the_health_stream_that_it_asks_of_every_driver(kubelet, start):
    await start()
    assert await eventually(lambda: kubelet.dra.reports) == [{}]


async def test_a_channel_waits_out_a_reset(node, kubelet, api):
    options = [f"--set=computeDomains.{key}={it}" for key, it in SETTINGS.items()]
    options += ["--set=validator.enabled=false", "--set=driver.timeout=1"]  # the reset lasts 6 s
    async with AgentProcess(node.root, *options, env=api.env):
        await kubelet.dra.registered(1)
        await kubelet.offered(1)
        workers = set(node.clients())
        node.hang(0, "gpuSimResetGpu")
        api.set_annotations({"gpu-node-agent/reset": "0"})
        await eventually(lambda: workers.isdisjoint(node.clients()))
        [answer] = await kubelet.dra.prepare(add_claim(api, add_domain(api, "job")))
        assert not answer.error


async def test_a_node_that_reboots_to_another_address_starts_its_daemon_there(node, kubelet, api, start):
    agent = await start()
    await channels(node, kubelet, claim := add_claim(api, add_domain(api, "job")))
    await agent.stop(signal.SIGKILL)
    node.reboot()
    node.make_imex_capability()
    answer = api.domains.answer

    async def answer_slowly(http, request):
        with anyio.move_on_after(1 if (request.verb, request.resource) == ("update", CLIQUES) else 0):
            await eventually(node.imex_daemon)
        return await answer(http, request)

    api.domains.answer = answer_slowly
    await start(address=(address := new_address()))
    await channels(node, kubelet, claim)
    [clique] = api.domains.objects[CLIQUES].values()
    assert [each["ipAddress"] for each in clique["daemons"]] == [address]


async def test_a_virtual_machine_keeps_no_daemon_from_a_release(make_node, api):
    extras = ["nvidia-imex", "iommu"]
    rig = VfioRig(make_node(model="gb200", gpus=2, driver="580.65.06", extras=extras, clique=CLIQUE), api)
    rig.node.make_imex_capability()
    options = [f"--set=computeDomains.{key}={it}" for key, it in SETTINGS.items()]
    async with rig.kubelet as kubelet, rig.stack:
        await rig.start("--set=vfio.devices=1", "--set=vfio.resource=nvidia.com/vm", *options)
        await kubelet.offered(1, "nvidia.com/vm")
        await kubelet.admit(1, "nvidia.com/vm", pod="machine")
        await kubelet.dra.registered(1)
        await channels(rig.node, kubelet, add_claim(api, add_domain(api, "job")))
        api.set_labels({RELEASE: "true"})
        await finds(rig.agent, "driver-released")
        assert not rig.node.imex_daemon()


async def test_a_daemon_that_hangs_and_then_ends_has_interrupted_its_job(node, kubelet, api, start):
    agent = await start()
    await channels(node, kubelet, add_claim(api, add_domain(api, "job")))
    await agent.stop(signal.SIGKILL)  # a new agent asks the daemon at once
    os.kill(daemon := node.imex_daemon().pid, signal.SIGSTOP)
    try:
        agent = await start()
        await finds(agent, "imex-failed")
    finally:
        os.kill(daemon, signal.SIGKILL)
    await finds(agent, "imex-interrupted")


async def test_a_daemon_that_another_object_ends_leaves_no_zombie(node):
    state, host = State(Settings()), Host(node.root)
    starter, files = Daemon(state, host, "imex-job"), DriverFiles({"sleep": "/sleep"})
    shutil.copy(shutil.which("sleep"), node.path("/sleep"))
    await starter.make_directory(2**20, files)
    await starter.start(["sleep", "600"], {}, files, {})
    process = f"/proc/{starter.pid}"
    await Daemon(state, host, "imex-job").remove()
    await eventually(lambda: not os.access(process, os.F_OK))
