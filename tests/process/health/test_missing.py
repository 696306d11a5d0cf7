"""The node remembers which GPUs it has, and a GPU that fails keeps its metrics."""

import json

import anyio

from agent.sim.demo.process import AgentProcess
from tests.process.health.looks import CLEAR, CONDITION


async def test_a_gpu_that_is_gone_after_a_reboot_is_an_error_until_an_operator_clears_it(
    node, api, watched, gpu_agent
):
    gone = node.gpus[3]
    async with watched(node) as (kubelet, _):
        await kubelet.offered(4)
    node.reboot()
    node.remove_gpu(3)
    doctor = await anyio.to_thread.run_sync(gpu_agent, "doctor", "--json", f"--host-root={node.root}")
    assert gone.uuid in [
        f["device"] for f in json.loads(doctor.stdout)["findings"] if f["severity"] == "error"
    ]

    async with watched(node) as (kubelet, agent):
        await kubelet.offered(3)
        message = (await api.reports("GpuMissing", CONDITION))["message"]
        assert gone.uuid in message
        assert gone.bus_id in message
        api.set_labels({"gpu-node-agent/release-driver": "true"})
        await api.labelled({"gpu-node-agent/driver": "released"})
        assert (await agent.metrics()).values("gpu_agent_faults", device=gone.uuid) == [1]
        api.set_labels({"gpu-node-agent/release-driver": None})
        api.set_annotations({CLEAR: "3"})
        await api.reports("Healthy", CONDITION)
        await api.until(lambda: CLEAR not in api.annotations)
        await agent.metrics(lambda seen: len(seen.find("DCGM_FI_DEV_XID_ERRORS")) == 3)
    async with watched(node) as (kubelet, agent):
        assert not agent.events(code="gpu-missing")
    async with watched(node, HEALTH__EXPECTED_GPUS=4) as (kubelet, agent):
        assert "3 of the 4" in (await api.reports("GpuMissing", CONDITION))["message"]
    node.clear_faults()
    async with watched(node, HEALTH__EXPECTED_GPUS=4) as (kubelet, agent):
        await api.reports("Healthy", CONDITION)
        await kubelet.offered(4)


async def test_a_node_that_has_lost_its_only_gpu_is_not_taken_for_a_cpu_node(make_node, api, watched):
    node = make_node(gpus=1)
    async with watched(node) as (kubelet, _):
        await kubelet.offered(1)
    node.reboot()
    node.hide_gpu(0)
    async with AgentProcess(node.root, env=api.env):
        assert "NVML cannot use it" in (await api.reports("GpuMissing", CONDITION))["message"]
    node.remove_gpu(0)
    node.unload_module()
    async with AgentProcess(node.root, env=api.env) as agent:
        await api.until(lambda: f"{node.gpus[0].bus_id} is gone" in api.condition(CONDITION)["message"])
    # The same disk, cloned for another node.
    async with AgentProcess(node.root, env=api.env | {"NODE_NAME": "clone"}) as agent:
        await agent.logged(message="Another node has left its record of GPUs")
        assert not agent.events(code="gpu-missing")


async def test_clearing_the_only_gpu_shows_on_the_node(make_node, api, watched):
    node = make_node(gpus=1)
    async with watched(node) as (kubelet, _):
        await kubelet.offered(1)
    node.reboot()
    node.hide_gpu(0)
    async with AgentProcess(node.root, env=api.env):
        await api.reports("GpuMissing", CONDITION)
        api.set_annotations({CLEAR: "0"})
        await api.until(lambda: CLEAR not in api.annotations)
        await api.until(lambda: (api.condition(CONDITION) or {}).get("reason") != "GpuMissing")


async def test_a_card_that_never_started_is_missed_by_its_address_until_that_is_cleared(node, api, watched):
    node.hide_gpu(1)
    async with watched(node):
        assert node.gpus[1].bus_id in (await api.reports("GpuMissing", CONDITION))["message"]
        api.set_annotations({CLEAR: node.gpus[1].bus_id})
        await api.reports("Healthy", CONDITION)
        await api.until(lambda: CLEAR not in api.annotations)


async def test_a_reboot_that_every_gpu_asks_for_is_one_fault_beside_its_cause(make_node, watched):
    node = make_node(driver="570.86.15")
    async with watched(node) as (_, agent):
        node.lose_gpu(3)
        for index in range(3):
            node.set_health(index, recovery_action="reboot")
        faults = [{"code": "needs-reboot"}, {"device": node.gpus[3].uuid, "code": "xid-79"}]
        await agent.metrics(
            lambda seen: sorted((each.labels for each in seen.find("gpu_agent_faults")), key=len) == faults
        )


async def test_a_lost_gpu_keeps_its_xid_and_its_pod_in_the_metrics_and_is_one_fault(make_node, watched):
    node = make_node(model="h100", gpus=2, driver="570.86.15")
    uuid = node.gpus[1].uuid

    async def check(agent, pod):
        def of_gpu(metrics, name):
            return [(each.labels.get("pod"), each.value) for each in metrics.find(name, UUID=uuid)]

        metrics = await agent.metrics(
            lambda seen: (
                not of_gpu(seen, "DCGM_FI_DEV_GPU_TEMP")
                and of_gpu(seen, "DCGM_FI_DEV_XID_ERRORS") == [(pod, 79)]
            ),
        )
        assert of_gpu(metrics, "gpu_agent_pod_devices") == ([(pod, 1)] if pod else [])
        assert [each.labels for each in metrics.find("gpu_agent_faults")] == [
            {"device": uuid, "code": "xid-79"}
        ]

    async with watched(node) as (kubelet, agent):
        await kubelet.admit(1, pod="trainer", ids=[uuid])
        node.lose_gpu(1)
        await agent.logged(code="gpu-lost")
        await check(agent, "trainer")
    async with watched(node) as (kubelet, agent):
        await agent.logged(code="gpu-missing")
        await check(agent, None)
