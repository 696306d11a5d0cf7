"""An annotation resets one GPU, also while automatic repair is off."""

import re

from tests.process.health.looks import NEW_DRIVER, read_again, stand, told
from tests.process.repair.looks import ON, says
from tests.process.sharing.support import eventually
from tests.process.validator.looks import child_of

RESET, HALVES = "gpu-node-agent/reset", "nvidia.com/mig-3g.40gb"


async def test_the_command_in_the_fix_resets_one_gpu_once_it_is_free_and_restores_its_layout(
    make_node, api, watched
):
    node = make_node(model="h100", gpus=3, mig={0: ["3g.40gb"] * 2}, extras=["persistenced"])
    layout = [device.profile for device in node.gpus[0].mig]
    async with watched(node, MIG_STRATEGY="mixed") as (kubelet, agent):
        await kubelet.offered(2, HALVES)
        holder = await kubelet.admit(1, HALVES, pod="holder")
        node.xid(0, 119)
        [finding] = (await stand(node, agent, (0, "xid-119")))["findings"]
        name, key, value = re.search(r"`kubectl annotate node (\S+) (\S+)=(\S+)`", finding["fix"]).groups()
        assert name == api.env["NODE_NAME"]
        api.set_annotations({key: value})
        await agent.status(lambda report: "holder" in str(report["findings"]))
        assert node.gpus[0].resets == 0

        kubelet.end(holder)
        await kubelet.offered(2, HALVES)
        await api.until(lambda: key not in api.annotations and told(api, "Node", "GPUReset"))
        assert [gpu.resets for gpu in node.gpus] == [1, 0, 0]
        assert [device.profile for device in node.gpus[0].mig] == layout
        whole = kubelet.resources["nvidia.com/gpu"].lists
        assert {device.health for sent in whole for device in sent.devices} == {"Healthy"}


async def test_a_reset_that_is_refused_says_why_and_mends_nothing(make_node, api, watched):
    node = make_node(gpus=2, driver=NEW_DRIVER)
    node.add_unit("nvidia-dcgm.service", holds_gpus=True)
    async with watched(node) as (kubelet, agent):
        node.xid(1, 48, recovery="none")
        await kubelet.offered(1)
        api.set_annotations({RESET: "1"})
        [event] = await api.until(lambda: told(api, "Node", "RepairFailed"))
        assert "In use by another client" in event["message"]
        await api.until(lambda: RESET not in api.annotations)
        await read_again(node, agent, 0)
        assert kubelet.healthy() == [node.gpus[0].uuid]

        node.add_unit("nvidia-dcgm.service", active=False)
        api.set_annotations({RESET: "1"})
        await kubelet.offered(2)
        await stand(node, agent)


async def test_a_long_reset_neither_fails_one_gpus_mps_nor_hides_anothers_process(
    make_node, api, watched, tmp_path
):
    node, config = make_node(gpus=4), tmp_path / "config.yaml"
    rule = "{name: nvidia.com/gpu, rename: nvidia.com/gpu.mps, replicas: 2, devices: [2]}"
    config.write_text(f"{{version: v1, sharing: {{mps: {{resources: [{rule}]}}}}}}")
    # The reset is given up only after MPS has been due to look at its GPU's mode.
    async with watched(node, {"CONFIG_FILE": str(config)}, DRIVER__TIMEOUT=2) as (kubelet, agent):
        await kubelet.offered(2, "nvidia.com/gpu.mps")
        await kubelet.offered(3)
        pod = await kubelet.admit(1, ids=[node.gpus[0].uuid], pod="holder")
        pid = node.add_process(1)
        node.hang(0, "gpuSimResetGpu")
        api.set_annotations({RESET: "0,1"})
        await says(agent, "repair-waits", "GPU 1 is held by process")
        kubelet.end(pod)
        await agent.logged(code="repair-failed")
        node.clear_faults()
        await read_again(node, agent, 3)
        node.remove_process(pid)
        await api.until(lambda: RESET not in api.annotations)
        assert (node.gpus[1].resets, len(agent.events(code="repair-failed"))) == (1, 1)
        assert not agent.events(code="mps-failed")


async def test_a_reset_on_request_is_made_once_though_the_driver_is_released_meanwhile(node, api, watched):
    async with watched(node) as (kubelet, agent):
        await kubelet.offered(4)
        node.hang(0, "gpuSimResetGpu")
        api.set_annotations({RESET: "0"})
        await eventually(lambda: child_of(node, "nvidia-smi"))
        api.set_labels({"gpu-node-agent/release-driver": "true"})
        await says(agent, "driver-releasing")
        node.clear_faults()
        await says(agent, "driver-released")
        api.set_labels({"gpu-node-agent/release-driver": None})
        await api.until(lambda: RESET not in api.annotations)
        assert node.gpus[0].resets == 1


async def test_a_reset_that_a_release_forestalls_is_no_attempt(make_node, api, watched):
    node = make_node(extras=["persistenced"])
    async with watched(node) as (kubelet, agent):
        await kubelet.offered(4)
        node.hang(0, "nvmlDeviceSetPersistenceMode")  # the last step before the reset
        api.set_annotations({RESET: "0"})
        await eventually(lambda: child_of(node, "nvidia-smi"))
        api.set_labels({"gpu-node-agent/release-driver": "true"})
        await agent.logged(code="driver-releasing")
        node.clear_faults()
        await says(agent, "driver-released")
        assert node.gpus[0].resets == 0
        api.set_labels({"gpu-node-agent/release-driver": None})
        await api.until(lambda: RESET not in api.annotations)
        assert (node.gpus[0].resets, agent.events(code="repair-failed")) == (1, [])


async def test_a_reset_on_request_of_a_gpu_that_must_be_replaced_ends(node, api, watched):
    api.add_slots(reset=1, node=1)
    async with watched(node, **ON, REPAIR__RESETS_PER_DAY=1, VALIDATOR__CUDA="true") as (kubelet, agent):
        await kubelet.offered(4)
        node.xid(0, 119)
        await api.until(lambda: told(api, "Node", "GPURepaired"))
        node.xid(0, 119)
        await says(agent, "gpu-needs-replacement")
        api.set_annotations({RESET: "0"})
        await agent.metrics(lambda seen: sum(seen.values("gpu_agent_repairs_total")) == 2)
        assert not [line for line in agent.lines if "No check ran" in line]
        await says(agent, "gpu-needs-replacement")
        assert node.gpus[0].uuid not in kubelet.healthy()


async def test_events_are_heard_again_after_a_change_that_closed_nvml_in_vain(make_node, api, watched):
    node = make_node(gpus=2)
    node.add_unit("nvidia-dcgm.service", holds_gpus=True)
    async with watched(node, HEALTH__INTERVAL=3600) as (kubelet, agent):
        await kubelet.offered(2)
        api.set_annotations({RESET: "1"})
        await api.until(lambda: told(api, "Node", "RepairFailed"))

        def is_heard(report):
            node.xid(0, 48, via="event")
            return "xid-48" in str(report["findings"])

        await agent.status(is_heard)
        assert await kubelet.offered(1) == [node.gpus[1].uuid]
