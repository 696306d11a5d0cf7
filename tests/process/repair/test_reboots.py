"""What no reset mends has the node drained and rebooted, or handed to somebody who does that."""

import os
import signal
import stat

import anyio
import pytest

from tests.process.health.looks import CLEAR, EKS, NEW_DRIVER, read_again, stand, told
from tests.process.repair.looks import ON, pod, says
from tests.process.safety.test_not_knowing import needs_mounts
from tests.process.sharing.support import eventually
from tests.process.stand_in_runtime import CONTAINERD, runtime, sandbox


@pytest.fixture(autouse=True)
def slots(api):
    api.add_slots(reset=1, node=1)


async def test_the_node_is_drained_under_a_slot_rebooted_and_checked(node, api, watched):
    api.hold_slot("node-0", "other-node")
    api.pods[:] = [pod("web"), pod("logs", "DaemonSet"), pod("static", "Node"), pod("unkillable")]
    api.pods[-1]["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z"
    for shortcut in ("/run/nextroot", "/sys/kernel/kexec_loaded"):  # neither would start the GPUs anew
        node.path(shortcut).parent.mkdir(parents=True, exist_ok=True)
        node.path(shortcut).write_text("1\n")
    settings = ON | {"REPAIR__REBOOT": "true"}
    async with watched(node, **settings) as (kubelet, agent):
        node.lose_gpu(2)
        await says(agent, "repair-waits", "other-node")
        assert (api.taints, len(kubelet.healthy())) == ([], 3)
        api.hold_slot("node-0", None)
        await says(agent, "node-rebooting", "1 pod must end first, such as default/web")
        await kubelet.offered(0)
        assert (api.evicted, node.systemctl_commands()) == ([], [])
        await agent.stop(signal.SIGKILL)

    async with watched(node, **settings, REPAIR__EVICT="true") as (kubelet, agent):
        await api.until(lambda: api.evicted)
        del api.pods[0]
        await agent.status(lambda _: node.systemctl_commands())
        assert (node.systemctl_commands(), set(api.evicted)) == ([["reboot"]], {"web"})
        assert [taint["key"] for taint in api.taints] == ["gpu-node-agent/rebooting"]
    assert api.slots == {"node-0": api.name}

    node.reboot()
    async with watched(node, **settings) as (kubelet, agent):
        await kubelet.offered(4)
        await api.until(lambda: told(api, "Node", "GPURepaired") and not api.slots and not api.taints)
        await stand(node, agent)
    assert node.systemctl_commands() == [["reboot"]]


async def test_a_pod_that_the_api_server_has_forgotten_must_end_before_the_reboot(node, api, watched):
    api.pods[:] = [pod("logs", "DaemonSet"), pod("mirrored", "Node")]
    api.pods[0]["metadata"]["uid"] = "logs"
    api.pods[1]["metadata"] |= {"uid": "mirror", "annotations": {"kubernetes.io/config.mirror": "mirrored"}}
    sandboxes = [sandbox("forced"), sandbox("logs"), sandbox("mirrored"), sandbox("static", "a" * 32)]
    async with (
        runtime(node.root, CONTAINERD, "containerd", "v2.0.4", sandboxes=sandboxes),
        watched(node, **ON, REPAIR__REBOOT="true") as (kubelet, agent),
    ):
        await kubelet.offered(4)
        starting = await kubelet.admit(1)
        node.xid(3, 79)
        await says(agent, "node-rebooting", "default/forced")
        sandboxes[0] = sandbox("forced", ready=False)
        await says(agent, "node-rebooting", f"Deleted pods may still run: default/{starting.pod}.")
        assert node.systemctl_commands() == []
        kubelet.end(starting)
        await agent.status(lambda _: node.systemctl_commands())


async def test_a_silent_runtime_is_not_taken_for_an_empty_node(node, api, watched):
    api.pods[:] = [pod("web")]
    async with watched(node, **ON, REPAIR__REBOOT="true") as (_, agent):
        async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4"):
            node.xid(3, 79)
            await says(agent, "node-rebooting", "default/web")
            await agent.status(lambda status: "v2.0.4" in str(status))
        api.pods.clear()
        await says(agent, "node-rebooting", "the container runtime does not answer")
        assert node.systemctl_commands() == []
        async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4"):
            await agent.status(lambda _: node.systemctl_commands())


async def test_a_runtime_that_has_never_answered_is_not_taken_for_an_empty_node(node, watched):
    node.path(CONTAINERD).parent.mkdir(parents=True, exist_ok=True)
    os.mknod(node.path(CONTAINERD), stat.S_IFSOCK)
    async with watched(node, **ON, REPAIR__REBOOT="true") as (_, agent):
        node.xid(3, 79)
        await says(agent, "node-rebooting", "the container runtime does not answer")
        assert node.systemctl_commands() == []
        async with runtime(node.root, CONTAINERD, "containerd", "v2.0.4"):
            await agent.status(lambda _: node.systemctl_commands())


async def test_a_gpu_that_reboots_do_not_bring_back_must_be_replaced_and_keeps_the_slot(node, api, watched):
    settings = ON | {"REPAIR__REBOOT": "true", "REPAIR__REBOOTS_IN_THREE_DAYS": 1}
    async with watched(node, **settings) as (_, agent):
        await agent.status(
            lambda _: (
                "serial" in node.path("/var/lib/gpu-node-agent/repair.json").read_text()
                if node.path("/var/lib/gpu-node-agent/repair.json").exists()
                else False
            )
        )
        node.lose_gpu(0)
        await agent.status(lambda _: node.systemctl_commands())
    node.reboot()
    node.remove_gpu(0)
    async with watched(node, **settings) as (kubelet, agent):
        await says(agent, "gpu-needs-replacement", "serial number")
        await kubelet.offered(3)
        await api.until(lambda: not api.taints)
        assert (api.slots, node.systemctl_commands()) == ({"node-0": api.name}, [["reboot"]])
        api.set_annotations({CLEAR: "0"})
        await api.until(lambda: not api.slots)
        await stand(node, agent)


async def test_a_drain_is_called_off_by_a_setting_or_for_a_gpu_that_is_out_of_service(
    node, api, watched, tmp_path
):
    def configure(reboot):
        config.write_text(f"{{version: v1, agent: {{repair: {{enabled: true, reboot: {reboot}}}}}}}")

    config = tmp_path / "config.yaml"
    configure("true")
    api.pods[:] = [pod("web")]
    async with watched(node, {"CONFIG_FILE": str(config)}) as (kubelet, agent):
        node.xid(0, 79)
        await api.until(lambda: api.taints)
        configure("false")
        await says(agent, "repair-stopped", "repair.reboot is off")
        await api.until(lambda: not api.taints and not api.slots)
        await kubelet.offered(3)
        api.set_annotations({"gpu-node-agent/out-of-service": "0"})
        await stand(node, agent, (0, "xid-79"), (0, "out-of-service"))
    api.pods.clear()
    configure("true")
    node.reboot()
    node.remove_gpu(0)
    async with watched(node, {"CONFIG_FILE": str(config)}) as (kubelet, agent):
        await read_again(node, agent, 1)
        await stand(node, agent, (0, "gpu-missing"))
    assert (node.systemctl_commands(), api.slots) == ([], {})


@pytest.mark.parametrize("to", ["kured", "eks", "gke"])
async def test_a_handover_is_asked_for_and_taken_back_when_the_fault_is_cleared(node, api, watched, to):
    def is_asked(_=None):
        return {
            "kured": node.path("/run/reboot-required").exists(),
            "eks": api.condition(EKS).get("status") == "False",
            "gke": api.labels.get("cloud.google.com/fault-behavior") == "XID",
        }[to]

    async with watched(node, **ON, REPAIR__HANDOVER=to) as (kubelet, agent):
        node.xid(0, 79)
        await agent.status(is_asked)
        assert (api.slots, api.taints, len(kubelet.healthy())) == ({"node-0": api.name}, [], 3)
        api.set_annotations({CLEAR: "0"})
        await agent.status(lambda _: not is_asked() and not api.slots)
    assert node.systemctl_commands() == []


async def test_a_report_that_gke_fails_is_not_made_again_and_keeps_the_slot(node, api, watched):
    label = "cloud.google.com/fault-behavior"
    async with watched(node, **ON, REPAIR__HANDOVER="gke") as (_, agent):
        node.xid(0, 79)
        await says(agent, "repair-waits", "GKE has been told")
        api.set_labels({label: None, "cloud.google.com/report-and-replace-status": "OperationFAILED"})
        api.requests.clear()
        assert "keeps its node slot" in (await says(agent, "repair-stopped", "OperationFAILED"))["fix"]
        assert not [each for each in api.writes if f"'{label}': 'XID'" in str(each.body)]
    assert (api.labels.get(label), api.slots) == (None, {"node-0": api.name})


async def test_a_host_that_cannot_be_rebooted_is_not_drained(node, api, watched):
    node.path("/usr/bin/systemctl").unlink()
    api.pods[:] = [pod("web")]
    async with watched(node, **ON, REPAIR__REBOOT="true", REPAIR__EVICT="true") as (_, agent):
        node.xid(0, 79)
        await says(agent, "repair-stopped", "has no systemctl")
    assert (api.evicted, api.taints, api.slots) == ([], [], {})


async def test_a_reboot_after_a_reset_that_has_not_helped_is_asked_for_once(make_node, api, watched):
    node = make_node(gpus=2, driver=NEW_DRIVER)
    node.resist_resets(0)
    async with watched(node, **ON, REPAIR__REBOOT="true") as (kubelet, agent):
        node.xid(0, 48)
        await agent.status(lambda _: node.systemctl_commands())
        await read_again(node, agent, 1)
        assert (node.systemctl_commands(), node.gpus[0].resets) == ([["reboot"]], 1)
        assert (kubelet.healthy(), len(api.taints), api.slots["node-0"]) == ([], 1, api.name)


async def test_a_reboot_that_is_called_off_after_a_restart_leaves_the_checks_due(node, api, watched):
    api.add_slots(reset=1, node=1)
    node.fail("gpuSimResetGpu", "UNKNOWN", 0)
    settings = ON | {"REPAIR__HANDOVER": "kured", "VALIDATOR__CUDA": "true"}
    async with watched(node, **settings) as (kubelet, agent):
        await kubelet.offered(4)
        node.xid(0, 119)
        await agent.status(lambda _: node.path("/run/reboot-required").exists())
        await agent.stop(signal.SIGKILL)
        await eventually(lambda: not node.clients())
    node.clear_faults()
    node.add_defect(0, "flipped-bit", 30000, lasting=True)
    node.reset_gpu(0, marker=True)
    async with watched(node, **settings) as (kubelet, agent):
        await agent.status(
            lambda it: len(kubelet.healthy()) == 4 or "cuda-wrong-result" in str(it["findings"])
        )
        assert node.gpus[0].uuid not in kubelet.healthy()


@needs_mounts
async def test_kureds_file_goes_as_soon_as_it_can(node, api, watched):
    file = node.path("/run/reboot-required")
    async with watched(node, **ON, REPAIR__HANDOVER="kured"):
        node.xid(0, 79)
        await eventually(file.exists)
        await anyio.run_process(["mount", "--bind", file, file])  # It cannot be removed now.
        try:
            api.set_annotations({CLEAR: "0"})
            await api.until(lambda: not api.slots and CLEAR not in api.annotations)
        finally:
            await anyio.run_process(["umount", file])
        await eventually(lambda: not file.exists())
