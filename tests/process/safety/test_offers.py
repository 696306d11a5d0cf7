"""Only what a pod can use is on offer, and withholding never harms the pod that has the GPU."""

import shutil
import socket
from contextlib import chdir

import pytest
from grpclib.exceptions import GRPCError

from agent.model.controls import CLEAR_FAULTS, DEPLOY, EXCLUDE
from agent.sim.demo.capabilities import stand_in_for_capability_nodes
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import GPU, StandInKubelet
from tests.process.sharing.support import SHARED, ever_healthy, finds, holders, renamed, sharing
from tests.process.stand_in_runtime import CONTAINERD, runtime, sandbox
from tests.process.validator.looks import outcomes

TAINT = {"key": "example.com/starting", "effect": "NoSchedule"}


async def test_a_gpu_with_mig_on_is_never_offered_whole(make_node):
    node = make_node(gpus=2, mig={0: ["3g.20gb", "3g.20gb"]})
    stand_in_for_capability_nodes(node)
    async with StandInKubelet(node.root) as kubelet:
        async with AgentProcess(node.root):
            await kubelet.offered(2, "nvidia.com/mig-3g.20gb")
            await kubelet.offered(1)
            assert ever_healthy(kubelet, GPU) == {node.gpus[1].uuid}
        async with AgentProcess(node.root, "--mig-strategy=none") as agent:
            await finds(agent, "mig-not-offered", "migStrategy")
            await kubelet.offered(1)
            assert ever_healthy(kubelet, GPU) == {node.gpus[1].uuid}


async def test_a_gpu_that_computes_wrongly_is_not_offered_in_any_boot_nor_during_a_pause(node, kubelet, api):
    for _ in range(2):
        node.miscompute(3)
        async with AgentProcess(node.root, env=api.env) as agent:
            await outcomes(agent, "passed", "passed", "passed", "failed")
            await kubelet.offered(3)
            api.set_labels({f"{DEPLOY}operator-validator": "false"})
            await finds(agent, "plugin-paused")
            assert node.gpus[3].uuid not in ever_healthy(kubelet, GPU)
        node.reboot()
        async with AgentProcess(node.root, env=api.env) as agent:  # with no check, only the record tells
            await kubelet.offered(3)
            await finds(agent, "cuda-wrong-result")
            assert node.gpus[3].uuid not in ever_healthy(kubelet, GPU)
        api.set_labels({f"{DEPLOY}operator-validator": None})
        node.reboot()


async def test_the_taint_waits_for_a_slow_check_and_the_other_gpus_do_not(node, kubelet, api):
    node.hang(0, "cuCtxSynchronize")
    api.set_taints([TAINT])
    async with AgentProcess(node.root, f"--set=readiness.startupTaint={TAINT['key']}", env=api.env) as agent:
        assert node.gpus[0].uuid not in await kubelet.offered(3)
        api.set_allocatable({GPU: "3"})
        await api.reports("Serving")
        await api.labelled({"nvidia.com/gpu.count": "4"})
        [first, *_] = (await agent.status())["resources"][GPU]["devices"]
        assert (first["withheld"], api.taints) == (["cuda-check-pending"], [TAINT])
        node.clear_faults()
        await kubelet.offered(4)
        await api.until(lambda: not api.taints)


async def test_a_gpu_is_checked_when_its_exclusion_ends_and_before_mps_begins(
    node, kubelet, api, configs, start
):
    node.miscompute(0)
    node.miscompute(1)
    api.set_annotations({EXCLUDE: "0"})
    configs.put(default=renamed(2, "mps", devices=[1, 2]))
    agent = await start()
    await kubelet.offered(2, SHARED)
    api.set_annotations({EXCLUDE: None})
    await agent.status(
        lambda seen: sum(each["code"] == "cuda-wrong-result" for each in seen["findings"]) == 2
    )
    assert ever_healthy(kubelet, GPU) | ever_healthy(kubelet, SHARED) == {gpu.uuid for gpu in node.gpus[2:]}


@pytest.mark.parametrize("way", ["pause", "exclusion", "handover"])
async def test_a_held_id_stays_healthy_and_goes_to_no_other_pod(kubelet, api, configs, start, way):
    configs.put(default={"version": "v1"})
    agent = await start()
    await kubelet.offered(4)
    pod = await kubelet.admit(1)
    await holders(agent, "pod default/pod-1")
    if way == "pause":
        api.set_labels({f"{DEPLOY}device-plugin": "false"})
    elif way == "exclusion":
        api.set_annotations({EXCLUDE: "all"})
    else:
        configs.put(default=renamed(2))
    assert await kubelet.offered(1) == pod.ids

    await kubelet.stop()
    await kubelet.start()
    assert await kubelet.offered(1) == pod.ids
    assert all(set(pod.ids) <= ever_healthy_in(listed) for listed in kubelet.resources[GPU].lists)
    with pytest.raises(GRPCError, match="is not on offer"):
        await kubelet.allocate(pod.ids)
    kubelet.end(pod)
    await kubelet.until(lambda: not kubelet.healthy())


def ever_healthy_in(listed):
    return {device.id for device in listed.devices if device.health == "Healthy"}


async def test_the_end_of_a_fault_brings_no_id_back_for_a_pod_that_has_ended(
    node, kubelet, api, configs, start
):
    configs.put(default={"version": "v1"})
    agent = await start("--set=health.hold=0")
    await kubelet.offered(4)
    ended, running = [await kubelet.admit(1, ids=[gpu.uuid]) for gpu in node.gpus[:2]]
    await holders(agent, "pod default/pod-1", "pod default/pod-2")
    api.set_labels({f"{DEPLOY}device-plugin": "false"})
    await kubelet.offered(2)
    for index in (0, 1):
        node.xid(index, 48, via="log")
    await kubelet.until(lambda: not kubelet.healthy())
    seen = len(kubelet.resources[GPU].lists)
    kubelet.end(ended)
    api.set_annotations({CLEAR_FAULTS: "all"})
    await kubelet.until(kubelet.healthy)
    assert ever_healthy_in(kubelet.resources[GPU].lists[seen]) == set(running.ids)


async def test_an_id_that_was_only_just_allocated_stays_healthy_through_a_pause(
    node, kubelet, api, configs, start
):
    configs.put(default={"version": "v1"})
    await start()
    given, *_ = await kubelet.offered(4)
    seen = len(kubelet.resources[GPU].lists)
    await kubelet.allocate([given])  # the kubelet has yet to write that down
    api.set_labels({f"{DEPLOY}device-plugin": "false"})
    await kubelet.until(lambda: kubelet.resources[GPU].lists[seen:])
    assert ever_healthy_in(kubelet.resources[GPU].lists[seen]) == {given}


async def test_a_fault_is_listed_while_the_kubelet_does_not_tell_its_pods(node, kubelet, configs, start):
    configs.put(default={"version": "v1"})
    await start()
    given, *_ = await kubelet.offered(4)
    path = node.path("/var/lib/kubelet/pod-resources/kubelet.sock")
    path.unlink()
    with socket.socket(socket.AF_UNIX) as silent, chdir(path.parent):
        silent.bind(path.name)
        silent.listen()
        await kubelet.allocate([given])
        node.xid(3, 48)
        assert await kubelet.offered(3) == [gpu.uuid for gpu in node.gpus[:3]]


async def test_a_held_id_stays_healthy_though_its_gpus_former_name_is_forgotten(
    node, kubelet, configs, start
):
    configs.put(default={"version": "v1"})
    agent = await start()
    await kubelet.offered(4)
    pod = await kubelet.admit(1)
    await agent.stop()
    node.path("/var/lib/gpu-node-agent/roles.json").unlink()
    configs.put(default=renamed(2))
    kubelet.resources.clear()
    await start()
    await kubelet.offered(6, SHARED)
    assert await kubelet.offered(1) == pod.ids
    with pytest.raises(GRPCError):
        await kubelet.allocate(pod.ids)
    kubelet.end(pod)
    await kubelet.offered(8, SHARED)
    await kubelet.until(lambda: not kubelet.healthy())


async def test_a_held_replica_outlasts_a_cut_and_takes_a_free_ones_place(node, kubelet, configs, start):
    configs.put(default=sharing(4, devices=[0]))
    agent = await start()
    await kubelet.offered(7)
    ids = [f"{node.gpus[0].uuid}::{n}" for n in range(4)]
    pod = await kubelet.admit(1, ids=ids[3:])
    await holders(agent, "pod default/pod-1")
    configs.put(default=sharing(2, devices=[0]))
    assert set(await kubelet.offered(5)) & set(ids) == {ids[0], ids[3]}
    kubelet.end(pod)
    await kubelet.until(lambda: set(kubelet.healthy()) & set(ids) == set(ids[:2]))


async def test_a_force_deleted_pods_gpu_goes_to_nobody_until_that_pod_ends(node, kubelet):
    async with AgentProcess(node.root) as agent:
        await kubelet.offered(4)
        first = await kubelet.admit(1)
        await holders(agent, "pod default/pod-1")
        kubelet.force_delete(first)
        assert (await kubelet.admit(1)).ids != first.ids
        with pytest.raises(GRPCError, match="still-held"):
            await kubelet.allocate(first.ids)
        await kubelet.offered(3)
        kubelet.end(first)
        await kubelet.offered(4)
        await kubelet.admit(1, ids=first.ids)


async def test_a_force_deleted_pod_keeps_its_gpu_though_its_record_is_damaged(node, kubelet):
    async with AgentProcess(node.root) as agent:
        await kubelet.offered(4)
        pod = await kubelet.admit(1)
        await holders(agent, "pod default/pod-1")
        kubelet.force_delete(pod)
        record = node.path("/var/lib/gpu-node-agent/holds.json")
        await agent.status(lambda _: record.exists())
    record.write_text("")
    kubelet.resources.clear()
    async with AgentProcess(node.root):
        await kubelet.until(kubelet.healthy)
        with pytest.raises(GRPCError, match="still-held"):
            await kubelet.allocate(pod.ids)


def sandbox_of(pod, *, ready):
    return sandbox(pod.pod, pod.uid, namespace=pod.namespace, ready=ready)


async def test_a_completed_pod_holds_nothing_though_an_old_kubelet_lists_it(node, kubelet, configs, start):
    configs.put(default={"version": "v1"})
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=(sandboxes := [])):
        agent = await start()
        await kubelet.offered(4)
        pod = await kubelet.admit(1)
        token = node.path(f"/var/lib/kubelet/pods/{pod.uid}") / "volumes/kubernetes.io~projected/token"
        token.mkdir(parents=True)
        sandboxes.append(sandbox_of(pod, ready=False))
        configs.put(default=renamed(2))
        await finds(agent, "handover", "pod default/pod-1")  # with its volumes, it may get a new sandbox
        token.rmdir()
        await kubelet.offered(8, SHARED)


async def test_an_init_container_holds_its_gpu_however_long_its_pod_takes_to_start(
    node, kubelet, configs, start
):
    configs.put(default={"version": "v1"})
    other = sandbox("other")
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=[other]):
        agent = await start()
        await kubelet.offered(4)
        pod = await kubelet.admit(1, init=True)
        await agent.stop()  # so that the recent Allocate call does not stand in
        shutil.rmtree(node.path(f"/var/lib/kubelet/pods/{pod.uid}"))
        configs.put(default=renamed(2))
        agent = await start()
        await kubelet.offered(6, SHARED)
        await finds(agent, "handover", pod.uid)
        kubelet.end(pod)
        await kubelet.offered(8, SHARED)


async def test_a_pod_that_waits_for_its_sandbox_revives_no_ended_pods_hold(node, kubelet, configs, start):
    configs.put(default={"version": "v1"})
    other = sandbox("other")
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=[other]):
        agent = await start()
        await kubelet.offered(4)
        ended, _ = await kubelet.admit(1), await kubelet.admit(1, pod="waiting")
        await agent.stop()
        kubelet.end(ended)  # the checkpoint keeps its entry
        configs.put(default=renamed(2))
        await start()
        await kubelet.offered(6, SHARED)


@pytest.mark.parametrize("case", ["ended", "listed", "has a volume", "silent kubelet"])
async def test_a_pod_that_has_run_and_has_no_sandbox_holds_unless_it_is_known_to_have_ended(
    node, kubelet, api, configs, start, case
):
    configs.put(default={"version": "v1"})
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=(sandboxes := [])):
        agent = await start()
        await kubelet.offered(4)
        pod, other = await kubelet.admit(1), await kubelet.admit(1)
        sandboxes.append(sandbox_of(other, ready=True))
        await agent.stop()
        if case == "silent kubelet":
            node.path("/var/lib/kubelet/pod-resources/kubelet.sock").unlink()
        elif case != "listed":
            kubelet.end(pod)
        directory = f"/var/lib/kubelet/pods/{pod.uid}"
        node.write({f"{directory}/containers/main/0a1b2c3d": ""})
        if case == "has a volume":
            node.write({f"{directory}/volumes/kubernetes.io~projected/token/token": ""})
        api.set_labels({f"{DEPLOY}device-plugin": "false"})
        kubelet.resources.clear()
        await start()
        await kubelet.until(lambda: GPU in kubelet.resources and kubelet.resources[GPU].lists)
        assert ever_healthy(kubelet, GPU) == {*other.ids, *(() if case == "ended" else pod.ids)}


async def test_an_ended_pod_whose_sandbox_was_seen_holds_nothing_while_another_starts(
    node, kubelet, configs, start
):
    configs.put(default={"version": "v1"})
    async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=(sandboxes := [])):
        agent = await start()
        await kubelet.offered(4)
        pod, other = await kubelet.admit(1, pod="ended"), await kubelet.admit(1, pod="other")
        sandboxes += sandbox_of(pod, ready=True), sandbox_of(other, ready=True)
        await kubelet.admit(1, pod="starting")
        await holders(agent, "pod default/ended", "pod default/other", "pod default/starting")
        node.write({f"/var/lib/kubelet/pods/{pod.uid}/containers/main/0a1b2c3d": ""})
        del sandboxes[0]
        kubelet.force_delete(pod)  # which leaves its directory
        await holders(agent, "pod default/other", "pod default/starting")


async def test_of_two_runtimes_the_one_that_runs_pods_is_asked_about_them(node, start):
    pods = [sandbox("agent", "1")]
    async with (
        runtime(node.root, CONTAINERD, "containerd", "v2.0.4"),
        runtime(node.root, "/run/crio/crio.sock", "cri-o", "1.33.0", sandboxes=pods),
    ):
        report = await (await start()).status(lambda seen: seen["runtime"] and seen["runtime"]["version"])
    assert report["runtime"]["name"] == "cri-o"
