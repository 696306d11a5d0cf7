"""A faulty GPU is reset once it is idle and the node has a slot, and each failure ends with a reason."""

import json
import signal
from itertools import takewhile

import pytest

from agent.sim.cluster.objects import RefusalError
from agent.sim.demo.capabilities import stand_in_for_capability_nodes
from tests.process.health.looks import (
    CLEAR,
    NEW_DRIVER,
    OUT_OF_SERVICE,
    ever_withdrawn,
    first_list,
    read_again,
    stand,
    told,
)
from tests.process.repair.looks import ON, pod, says

RESET_CALL = "gpuSimResetGpu"


@pytest.fixture(autouse=True)
def slots(api):
    api.add_slots(reset=1, node=1)


async def test_a_gpu_waits_for_its_pod_the_api_server_and_a_slot_and_then_returns_checked(node, api, watched):
    api.hold_slot("reset-0", "other-node")
    async with watched(node, **ON, VALIDATOR__CUDA="true") as (kubelet, agent):
        await kubelet.offered(4)
        holder = await kubelet.admit(1, pod="trainer", ids=[node.gpus[1].uuid])
        node.xid(1, 119)
        await says(agent, "repair-waits", "default/trainer")
        assert (await agent.metrics()).values("gpu_agent_repair_step", waits_for="holders") == [1]
        api.go_down()
        kubelet.end(holder)
        await says(agent, "repair-waits", "No reset slot can be taken")
        api.come_back()
        await says(agent, "repair-waits", "held, by other-node")
        assert (node.gpus[1].resets, api.evicted) == (0, [])

        api.hold_slot("reset-0", None)
        [event] = await api.until(lambda: told(api, "Node", "GPURepaired"))
        assert "passed its checks" in event["message"]
        await kubelet.offered(4)
        await api.until(lambda: not api.slots)
        await stand(node, agent)
        assert [gpu.resets for gpu in node.gpus] == [0, 1, 0, 0]
        assert (await agent.metrics()).values("gpu_agent_repairs_total", result="repaired") == [1]


async def test_a_dry_run_says_what_would_happen_and_touches_nothing(node, api, watched):
    settings = ON | {f"REPAIR__{name}": "true" for name in ("DRY_RUN", "REBOOT", "EVICT")}
    async with watched(node, **settings) as (kubelet, agent):
        await kubelet.admit(3, ids=[gpu.uuid for gpu in node.gpus[:3]])
        api.set_annotations({"gpu-node-agent/reset": "2"})
        await says(agent, "repair-waits", "held by pod")
        node.xid(0, 48)
        node.xid(1, 79)
        await says(agent, "repair-dry-run", "reset it for xid-48")
        await says(agent, "repair-dry-run", "reboot it")
        await read_again(node, agent, 3)
    assert (node.gpus[0].resets, node.systemctl_commands(), api.taints) == (0, [], [])
    assert not [request for request in api.requests if request.resource in ("leases", "pods/eviction")]


async def test_eviction_needs_the_slot_and_keeps_to_a_disruption_budget(node, api, watched):
    api.hold_slot("reset-0", "other-node")
    api.protected.add("trainer")
    async with watched(node, **ON, REPAIR__EVICT="true") as (kubelet, agent):
        holder = await kubelet.admit(1, pod="trainer", ids=[node.gpus[0].uuid])
        await kubelet.admit(1, pod="bystander")
        node.xid(0, 48)
        await says(agent, "repair-waits", "other-node")
        assert not [request for request in api.requests if request.resource == "pods/eviction"]
        api.hold_slot("reset-0", None)
        await says(agent, "repair-waits", "disruption budget")
        api.protected.clear()
        await api.until(lambda: api.evicted)
        assert node.gpus[0].resets == 0
        kubelet.end(holder)
        await kubelet.offered(4)
        assert set(api.evicted) == {"trainer"}


async def test_a_reset_that_fails_hangs_or_does_not_heal_stops_with_its_reason(make_node, api, watched):
    node = make_node(driver=NEW_DRIVER)
    node.fail(RESET_CALL, "NOT_SUPPORTED", 0)
    node.resist_resets(1)
    node.hang(2, RESET_CALL)
    async with watched(node, **ON, DRIVER__TIMEOUT=1) as (kubelet, agent):
        node.xid(0, 48)
        await says(agent, "repair-stopped", "cannot be reset")
        await api.until(lambda: not api.slots)  # nothing was done to the GPU

        node.xid(1, 48)
        assert "keeps its reset slot" in (await says(agent, "repair-stopped", "it has needs-reset"))["fix"]
        node.xid(2, 48)
        await says(agent, "repair-stopped", "did not end within 6 s")
        assert (api.slots, node.gpus[1].resets) == ({"reset-0": api.name}, 1)
        assert (kubelet.healthy(), ever_withdrawn(node, kubelet)) == ([node.gpus[3].uuid], {0, 1, 2})

        api.set_annotations({OUT_OF_SERVICE: "1,2"})
        await api.until(lambda: not api.slots)


async def test_the_words_of_nvidia_smi_tell_whether_a_reset_has_begun(make_node, api, watched):
    node = make_node(model="a100", gpus=2)
    node.set_health(0, fabric="not-started")
    node.fail(RESET_CALL, "NOT_FOUND", 1)
    async with watched(node, **ON) as (_, agent):
        node.xid(0, 119)
        assert "keeps its" not in (await says(agent, "repair-stopped", "reset together"))["fix"]
        node.xid(1, 119)
        assert "keeps its reset slot" in (await says(agent, "repair-stopped", "during reset"))["fix"]


async def test_a_gpu_is_checked_even_if_its_reset_on_request_ends_in_an_error(node, api, watched):
    node.fail(RESET_CALL, "UNKNOWN", 0)
    async with watched(node, VALIDATOR__CUDA="true") as (kubelet, agent):
        await kubelet.offered(4)
        node.miscompute(0)
        api.set_annotations({"gpu-node-agent/reset": "0"})
        await says(agent, "cuda-wrong-result")
        await kubelet.offered(3)


async def test_a_gpu_shared_by_mps_is_checked_before_its_daemon_returns(make_node, api, watched, tmp_path):
    node = make_node(gpus=1)
    (config := tmp_path / "config.yaml").write_text(
        "{version: v1, sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}}"
    )
    async with watched(node, {"CONFIG_FILE": str(config)}, **ON, VALIDATOR__CUDA="true") as (kubelet, _):
        await kubelet.offered(2)
        node.xid(0, 119)
        [event] = await api.until(lambda: told(api, "Node", "GPURepaired"))
        assert "passed its checks" in event["message"]
        await kubelet.offered(2)


async def test_a_fault_that_keeps_returning_ends_in_replace_with_serial_and_history(node, api, watched):
    settings = ON | {"REPAIR__RESETS_PER_DAY": 2}
    async with watched(node, **settings) as (kubelet, agent):
        for count in (1, 2):
            node.xid(0, 119)
            await agent.metrics(lambda seen, count=count: seen.values("gpu_agent_repairs_total") == [count])
            await kubelet.offered(4)
        node.xid(0, 119)
        finding = await says(agent, "gpu-needs-replacement", "after 2 resets within a day")
        assert finding["message"].partition("serial number ")[2][:10].isdecimal()
        assert [line.partition("UTC: ")[2] for line in finding["evidence"]] == [
            "reset for xid-119, repaired"
        ] * 2
    node.reboot()
    async with watched(node, **settings) as (_, agent):
        await says(agent, "gpu-needs-replacement", "after 2 resets within a day")
    node.path("/var/lib/gpu-node-agent/repair.json").write_text("{")
    async with watched(node, **settings) as (kubelet, agent):
        assert first_list(node, kubelet) == {0}
        await api.reports("GpuNeedsReplacement", "GPUHealthy")
        api.set_annotations({CLEAR: "0"})
        await kubelet.offered(4)
    assert (node.gpus[0].resets, api.slots) == (2, {})


async def test_a_degraded_gpu_is_reset_only_when_it_happens_to_be_idle(node, api, watched):
    async with watched(node, **ON, REPAIR__EVICT="true") as (kubelet, agent):
        holder = await kubelet.admit(1, ids=[node.gpus[0].uuid])
        node.set_health(0, remap_pending=True)
        await read_again(node, agent, 3)
        await stand(node, agent, (0, "remap-pending"))
        kubelet.end(holder)
        await kubelet.admit(1, ids=[node.gpus[1].uuid])  # the kubelet then writes its checkpoint
        await api.until(lambda: told(api, "Node", "GPURepaired"))
        assert (node.gpus[0].resets, api.evicted) == (1, [])


@pytest.mark.parametrize("step", ["slot", "reset", "layout", "check", "free"])
async def test_after_a_kill_at_any_step_the_gpu_returns_whole_and_the_slot_is_freed(
    make_node, api, watched, step
):
    node = make_node(model="h100", gpus=2, mig={0: ["3g.40gb"] * 2}, extras=["persistenced"])
    settings = ON | {"MIG_STRATEGY": "mixed", "VALIDATOR__CUDA": "true"}
    async with watched(node, **settings) as (kubelet, agent):
        await kubelet.offered(2, "nvidia.com/mig-3g.40gb")
        await kubelet.offered(1)

        def kill_at_a_write(request):
            is_taking = request.resource == "leases" and bool(request.body["spec"])
            if request.resource == "leases" and step == ("slot" if is_taking else "free"):
                agent.process.kill()
                if not is_taking:
                    raise RefusalError(503, "the write is lost")

        api.admission = kill_at_a_write
        calls = {
            "reset": RESET_CALL,
            "layout": "nvmlGpuInstanceCreateComputeInstance",
            "check": "cuLaunchKernel",
        }
        if step in calls:
            node.hang(0, calls[step])
        node.xid(0, 119)
        if step in calls:
            await agent.status(
                lambda _: (
                    not node.state.is_persistent(node.gpus[0])
                    if step == "reset"
                    else node.gpus[0].instances and node.gpus[0].resets
                )
            )
            if step == "check":
                await says(agent, "gpu-checking")
            await agent.stop(signal.SIGKILL)
        await agent.process.wait()
    assert api.slots == {"reset-0": api.name}
    api.admission = lambda _: None
    node.clear_faults()
    async with watched(node, **settings) as (kubelet, agent):
        await kubelet.offered(2, "nvidia.com/mig-3g.40gb")
        offer = await agent.logged(message="Offering", resource="nvidia.com/mig-3g.40gb", healthy=2)
        before = [event["message"] for event in takewhile(lambda event: event != offer, agent.events())]
        assert step == "free" or any("has passed its checks." in line for line in before), before
        await api.until(lambda: not api.slots)
        await stand(node, agent)
    assert node.gpus[0].resets in (1, 2)
    assert node.state.is_persistent(node.gpus[0])


async def test_a_missing_slot_is_made_but_never_over_another_nodes(node, api, watched):
    """Only `ours-reset-0` is a slot, though `reset-0` is free and has the label."""
    key, labels = ("default", "ours-reset-0"), {"gpu-node-agent/slot": "reset"}

    def another_node_is_quicker(request):
        if request.resource == "leases" and "other-node" not in api.other_nodes:
            api.objects["leases"][key] = {
                "metadata": {"name": key[1], "resourceVersion": "1", "labels": labels}
            }
            api.hold_slot(key[1], "other-node")

    api.admission = another_node_is_quicker
    async with watched(node, **ON, SLOTS__PREFIX="ours", SLOTS__RESET="1") as (kubelet, agent):
        await kubelet.offered(4)
        node.xid(1, 119)
        await says(agent, "repair-waits", "held, by other-node")
        assert node.gpus[1].resets == 0
        del api.objects["leases"][key]
        await api.until(lambda: told(api, "Node", "GPURepaired"))
    assert api.objects["leases"][key]["metadata"]["labels"] == labels
    assert {request.name for request in api.writes if request.resource == "leases"} == {key[1]}


async def test_a_refused_reset_of_a_mig_gpu_that_nvml_refuses_is_tried_again(make_node, api, watched):
    api.add_slots(reset=1, node=1)
    node = make_node(model="h100", gpus=2, mig={0: ["3g.40gb"] * 2})
    node.add_unit("nvidia-dcgm.service", holds_gpus=True)
    async with watched(node, **ON, MIG_STRATEGY="mixed") as (kubelet, agent):
        await kubelet.offered(2, "nvidia.com/mig-3g.40gb")
        for call in ("nvmlDeviceGetMigMode", "nvmlDeviceGetFieldValues"):
            node.fail(call, "RESET_REQUIRED", 0)
        await says(agent, "repair-waits", "tried again")
        node.add_unit("nvidia-dcgm.service", active=False)
        report = await agent.status(lambda it: node.gpus[0].resets or "cannot begin" in str(it["findings"]))
        assert node.gpus[0].resets == 1, [each["message"] for each in report["findings"]]


async def test_a_repaired_gpu_gets_its_checks_in_spite_of_a_mig_config(make_node, api, watched):
    api.add_slots(reset=1, node=1)
    stand_in_for_capability_nodes(node := make_node(model="h100", gpus=1))
    node.add_defect(0, "flipped-bit", 30000, lasting=True)
    settings = ON | {"VALIDATOR__CUDA": "true", "HEALTH__HOLD": 5}
    async with watched(node, {"MIG_STRATEGY": "mixed"}, **settings) as (kubelet, agent):
        await kubelet.offered(1)
        node.xid(0, 119)
        await says(agent, "repair-waits", "xid-119 to end")
        api.set_labels({"nvidia.com/mig.config": "all-3g.40gb"})
        [event] = await api.until(
            lambda: told(api, "Node", "GPURepaired") or told(api, "Node", "RepairFailed")
        )
        assert event["reason"] == "RepairFailed", event["message"]


@pytest.mark.parametrize("code", ["mig-changing", "node-rebooting", "rule-unfit", "mig-not-offered"])
async def test_what_withholds_a_sound_gpu_holds_up_neither_its_checks_nor_the_slot(
    make_node, api, watched, tmp_path, code
):
    stand_in_for_capability_nodes(node := make_node(model="h100", gpus=2, mig={0: ["3g.40gb"] * 2}))
    overlapping = [
        {"name": "nvidia.com/mig-7g.80gb", "replicas": 2, "devices": [term]}
        for term in (0, node.gpus[0].uuid)
    ]
    document = {"version": "v1", "sharing": {"timeSlicing": {"resources": overlapping}}}
    if code == "mig-not-offered":
        document = {"version": "v1", "flags": {"migStrategy": "none"}}
    (config := tmp_path / "config.yaml").write_text(json.dumps(document))
    settings = ON | {"VALIDATOR__CUDA": "true", "REPAIR__REBOOT": "true"}
    async with watched(node, {"CONFIG_FILE": str(config)}, **settings) as (kubelet, agent):
        await kubelet.offered(1)
        if code in ("mig-changing", "node-rebooting"):
            await kubelet.admit(1, pod="stays")
            api.put_pod(pod("stays"))
        if code == "node-rebooting":
            node.xid(1, 110)
        elif code != "mig-not-offered":
            api.set_labels({"nvidia.com/mig.config": "all-7g.80gb"})
        await says(agent, code)
        node.xid(0, 119)
        [event] = await api.until(lambda: told(api, "Node", "GPURepaired"))
        assert "passed its checks" in event["message"]
        await api.until(lambda: not any("reset" in name for name in api.slots))
        await says(agent, code)


async def test_an_xid_after_the_agents_own_reset_is_a_new_error(node, api, watched):
    api.add_slots(reset=1, node=1)
    async with watched(node, **ON, HEALTH__HOLD=5, VALIDATOR__CUDA="true") as (kubelet, agent):
        await kubelet.offered(4)
        node.xid(0, 119, via="log", recovery="none")
        await says(agent, "repair-waits", "xid-119 to end")
        node.set_health(3, throttle="hw_thermal")  # The reading that shows this listens for events again.
        await says(agent, "throttled")
        node.xid(0, 119, via="event", recovery="none")
        [event] = await api.until(
            lambda: told(api, "Node", "GPURepaired") or told(api, "Node", "RepairFailed")
        )
        assert event["reason"] == "RepairFailed", event["message"]
