"""Upgrades of a driver DaemonSet that the agent leads. The tests play the kubelet and the driver's pod."""

import json
import signal
from contextlib import AsyncExitStack

import pytest

from agent.sim.cluster.objects import RefusalError
from agent.sim.demo.capabilities import stand_in_for_capability_nodes
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet
from tests.process.dra import rig as dra
from tests.process.sharing.support import eventually, finds, sharing

OLD, NEW, BAD = "550.90.07", "570.133.20", "565.77"
STATE, SKIP = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/gpu-driver-upgrade.skip"
WAITS, FAILED = "driver-upgrade-waits", "driver-upgrade-failed"
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
OURS = {"node-0": "gpu-node"}


class Rig:
    """A node that runs the driver OLD, in a DaemonSet whose templates are named after versions."""

    def __init__(self, node, api, stack):
        self.node, self.api, self.sets, self._stack = node, api, api.daemon_sets, stack
        self.kubelet = StandInKubelet(node.root)
        api.add_slots(node=1)
        self.roll_out(OLD)
        self.pod = self.sets.start_pod("driver")["metadata"]["name"]
        self.sets.change_pod(self.pod, READY)
        # Another OS has a DaemonSet of its own, whose revisions are none of this node's business.
        self.sets.apply("other-os", NEW, {"app": "driver"})
        self._env = api.env.copy()

    def roll_out(self, version, **changes):
        self.sets.apply("driver", version, {"app": "driver"}, changes)

    async def start(self, env=None, **settings):
        settings |= {"selector": "app=driver", "namespace": self.sets.namespace}
        self._env |= {f"GPU_AGENT_DRIVER_UPGRADE__{key.upper()}": str(settings[key]) for key in settings}
        self._env |= env or {}
        self.agent = await self._stack.enter_async_context(AgentProcess(self.node.root, env=self._env))

    async def kill(self):
        await self.agent.stop(signal.SIGKILL)
        await eventually(lambda: not self.node.clients() and not self.healthy)
        self.kubelet.resources.clear()

    async def reaches(self, state, slots):
        await self.api.until(lambda: (self.api.labels.get(STATE), self.api.slots) == (state, slots), state)

    async def offers(self, count):
        await self.kubelet.until(lambda: len(self.healthy) == count, f"{count} devices")

    async def end_pod(self):
        """Once the agent has deleted the pod, unload the module, which fails if anything has it open."""
        await self.api.until(lambda: self.pod in self.sets.deleted, "the pod's deletion")
        self.node.unload_module()
        self.node.remove_driver()
        self.sets.end_pod(self.pod)
        self.pod = self.sets.start_pod("driver")["metadata"]["name"]

    def install(self, version):
        self.node.install_driver(version)
        stand_in_for_capability_nodes(self.node)
        self.sets.change_pod(self.pod, READY)

    @property
    def healthy(self):
        return {id_ for connection in self.kubelet.resources.values() for id_ in connection.healthy}

    def has_offered(self):
        """Say whether the running agent has ever listed a healthy device."""
        lists = (listed for connection in self.kubelet.resources.values() for listed in connection.lists)
        return any(device.health == "Healthy" for listed in lists for device in listed.devices)

    def slot_holders(self):
        """Return the holder that each write of the agent's has given the slot."""
        return [
            each.body["spec"].get("holderIdentity") for each in self.api.writes if each.resource == "leases"
        ]

    def layouts(self):
        return [gpu.mig and sorted(device.profile for device in gpu.mig) for gpu in self.node.gpus]


@pytest.fixture
async def make_rig(make_node, api):
    async with AsyncExitStack() as stack:

        async def make(**options):
            rig = Rig(make_node(**{"platform": "driver-container", "gpus": 2, **options}), api, stack)
            await stack.enter_async_context(rig.kubelet)
            return rig

        yield make


async def test_an_upgrade_outlives_a_kill_at_each_step_and_brings_mig_back(make_rig, api):
    rig = await make_rig(model="h100", gpus=3, mig={1: ["3g.40gb", "2g.20gb"], 2: []})
    stand_in_for_capability_nodes(rig.node)
    layouts = rig.layouts()
    api.hold_slot("node-0", "neighbour")
    rig.roll_out(NEW)
    await rig.start()
    assert "held, by neighbour" in json.dumps(await finds(rig.agent, WAITS, "a slot"))
    await rig.offers(3)
    pod = await rig.kubelet.admit(1, pod="trainer")

    def kill_at(verb, resource):
        """Kill the agent as the server grants this request, so that it never hears the answer."""

        def admission(request):
            if (request.verb, request.resource) == (verb, resource) and not request.body.get("dryRun"):
                api.admission = lambda _: None
                rig.agent.process.kill()

        api.admission = admission

    async def restart():
        await rig.kill()
        await rig.start()

    kill_at("update", "leases")
    api.hold_slot("node-0", None)
    await rig.agent.exited()
    await restart()
    await finds(rig.agent, WAITS, "held by pod default/trainer")
    await rig.reaches("wait-for-jobs-required", OURS)
    await rig.agent.metrics(lambda seen: seen.find("gpu_agent_driver_upgrade", waits_for="holders"))

    # The driver's own daemon is no obstacle. An exporter is one, although NVML does not list it.
    exporter = rig.node.add_daemon("exporter", holds=["/dev/nvidiactl"])
    daemon = rig.node.add_daemon("nvidia-persistenced", holds=["/dev/nvidiactl"])
    uid = "0c9edbc8-023e-48ef-875b-fcd09c31daa6"
    log = f"/var/log/pods/{rig.sets.namespace}_{rig.pod}_{uid}/0.log"
    rig.node.write({f"/proc/{daemon}/cgroup": f"0::/kubepods/pod{uid}/{'a' * 64}\n", log: ""})
    await restart()
    rig.kubelet.end(pod)
    await finds(rig.agent, WAITS, f"process {exporter} (exporter)")
    assert (rig.sets.deleted, rig.has_offered(), rig.node.clients()) == ([], False, [])

    await rig.kill()
    rig.node.path(f"/proc/{exporter}/fd").joinpath("3").unlink()
    kill_at("delete", "pods")
    await rig.start()
    await rig.agent.exited()
    await restart()
    await finds(rig.agent, WAITS, "is ending")
    await rig.end_pod()
    await finds(rig.agent, WAITS, "is not ready")
    await rig.reaches("pod-restart-required", OURS)
    assert not rig.has_offered()

    rig.node.hang_mig_call(3, after=True)
    rig.install(NEW)
    await eventually(rig.node.mig_call_hung)
    await rig.kill()
    rig.node.clear_faults()
    rig.node.set_health(0, fabric="in-progress")
    await rig.start()
    await finds(rig.agent, WAITS, "fabric-not-ready")
    await rig.reaches("validation-required", OURS)
    assert not rig.has_offered()

    api.forbidden.add(("update", "leases"))
    await rig.kill()
    rig.node.set_health(0, fabric="complete")
    await rig.start()
    await rig.offers(3)
    await finds(rig.agent, "rbac-missing", "leases")
    await rig.kill()
    api.forbidden.clear()
    await rig.start()
    await rig.reaches("upgrade-done", {})
    await rig.offers(3)
    assert (rig.layouts(), len(rig.sets.deleted)) == (layouts, 1)


async def test_a_bad_driver_keeps_its_slot_until_a_rollback(make_rig, api, tmp_path):
    """GPU 0 is shared through MPS, and GPU 2 is broken under every driver."""
    rig = await make_rig(gpus=3)
    rig.node.fail("cuLaunchKernel", 719, 2)
    tuning = {"agent": {"tuning": {"rules": [{"powerLimit": 300}]}}}
    (config := tmp_path / "config.json").write_text(json.dumps(sharing(2, "mps", devices=[0]) | tuning))
    await rig.start({"CONFIG_FILE": str(config)}, install_timeout=1, evict=True)
    await rig.offers(3)
    await finds(rig.agent, "cuda-failed")
    pod = await rig.kubelet.admit(1, pod="trainer")
    api.protected.add("trainer")
    rig.roll_out(BAD)
    await rig.agent.status(lambda report: "A disruption budget keeps default/trainer" in json.dumps(report))
    await rig.reaches("pod-deletion-required", OURS)
    rig.kubelet.end(pod)

    await rig.end_pod()
    rig.node.fail("cuLaunchKernel", 803, 0)
    rig.install(BAD)
    await finds(rig.agent, FAILED, "CUDA fails on GPU 0")
    await rig.reaches("upgrade-failed", OURS)
    await rig.kill()
    await rig.start(install_timeout=600)
    await finds(rig.agent, FAILED, "CUDA fails on GPU 0")
    assert not rig.has_offered()

    rig.roll_out(OLD)
    await rig.end_pod()
    rig.node.clear_faults()
    rig.node.fail("cuLaunchKernel", 719, 2)
    rig.install(OLD)
    await rig.reaches("upgrade-done", {})
    await rig.offers(3)
    assert len(rig.node.mps_daemons()) == 1
    await eventually(lambda: {gpu.power_limit_mw for gpu in rig.node.gpus} == {300_000})
    assert rig.slot_holders() == [api.name, None]
    await api.until(lambda: {"DriverUpgradeFailed", "DriverUpgraded"} <= {e["reason"] for e in api.events})


async def test_no_pod_is_deleted_while_anything_speaks_against_it(make_rig, api):
    rig = await make_rig()
    api.hold_slot("node-0", api.name)  # an earlier Node of this name has left it
    api.objects["leases"]["default", "node-0"]["metadata"]["annotations"] = {
        "gpu-node-agent/purpose": "driver-upgrade"
    }
    api.set_labels({SKIP: "true"})
    await rig.start(drain_timeout=0.5, retry_after=1)
    await rig.reaches("upgrade-done", {})
    await rig.offers(2)
    await api.until(lambda: len(list(filter(rig.sets.serves, api.requests))) >= 5)
    assert sorted((each.verb, each.resource) for each in filter(rig.sets.serves, api.requests)) == [
        ("get", "daemonsets"),
        *((verb, resource) for verb in ("list", "watch") for resource in ("controllerrevisions", "pods")),
    ]

    # Each of these stops the upgrade before it takes a slot.
    rig.roll_out(NEW)
    await finds(rig.agent, WAITS, SKIP)

    def refuse(request):
        if request.verb == "delete":
            raise RefusalError(403, "a policy says no")

    api.admission = refuse
    api.set_labels({SKIP: None})
    await finds(rig.agent, "api-refused", "`delete` on `pods`")
    assert (api.slots, len(rig.healthy)) == ({}, 2)

    pod = await rig.kubelet.admit(1, pod="trainer")
    api.admission = lambda _: None
    await finds(rig.agent, "driver-upgrade-postponed", "pod default/trainer")
    await api.until(lambda: rig.slot_holders()[:4] == [None, api.name, None, api.name], "a second attempt")

    # Without the API server, it cannot know that it still has its slot.
    await rig.kill()
    await rig.start(drain_timeout=600)
    await finds(rig.agent, WAITS, "held by pod default/trainer")
    api.go_down()
    rig.kubelet.end(pod)
    await finds(rig.agent, WAITS, "a slot")
    await rig.offers(2)

    await rig.kill()
    api.come_back()
    rig.roll_out(
        NEW, metadata={"ownerReferences": [{"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy"}]}
    )
    await rig.start()
    await finds(rig.agent, "driver-upgrade-not-led", "GPU Operator")
    await rig.reaches(None, {})
    rig.roll_out(OLD, spec={"updateStrategy": {"type": "RollingUpdate"}})
    await finds(rig.agent, "driver-upgrade-not-led", "not OnDelete")
    rig.sets.start_pod("other-os")
    await finds(rig.agent, "driver-upgrade-not-led", "several pods")
    await rig.offers(2)
    assert (rig.sets.deleted, api.evicted) == ([], [])


async def test_a_node_with_no_module_needs_no_slot_and_a_label_ends_its_failure(make_rig, api):
    rig = await make_rig(installed=False)
    api.hold_slot("node-0", "neighbour")
    rig.roll_out(BAD)
    await rig.start()
    await rig.end_pod()
    crash = {"terminated": {"exitCode": 1, "message": "Loading\nKey was rejected by service\n"}}
    status = {"containerStatuses": [{"name": "driver", "restartCount": 2, "lastState": crash}]}
    rig.sets.change_pod(rig.pod, {"status": status})
    assert "Key was rejected by service" in json.dumps(await finds(rig.agent, FAILED))

    api.set_labels({SKIP: "true"})
    await finds(rig.agent, "driver-missing")
    await rig.reaches(None, {"node-0": "neighbour"})
    rig.install(BAD)
    await rig.offers(2)


async def test_a_node_whose_gpus_all_go_to_virtual_machines_holds_up_no_upgrade(make_rig, api):
    rig = await make_rig(model="h100", gpus=1, extras=["iommu"])
    rig.roll_out(NEW)
    await rig.start({"GPU_AGENT_VFIO__ENABLED": "true"})
    await rig.end_pod()
    api.set_annotations({"gpu-node-agent/vfio-devices": "all"})
    rig.install(NEW)
    await api.labelled({"gpu-node-agent/driver": "not-needed"})
    await rig.reaches(None, {})


async def test_the_instance_of_a_claim_that_has_ended_is_not_made_again(make_node, api):
    api.dra.act_as(34, gates=list(dra.ALPHA))
    stand_in_for_capability_nodes(node := make_node(platform="driver-container", model="h100", gpus=1))
    claims, upgrade = dra.Rig(node, api), Rig(node, api, None)
    leads = (
        "--set=driverUpgrade.selector=app=driver",
        f"--set=driverUpgrade.namespace={upgrade.sets.namespace}",
    )
    async with claims.kubelet, claims.stack:
        await claims.start(dra.ALONE, dra.ON_DEMAND, *leads)
        await claims.lists(half := f"{claims.names[0]}-mig-3g40gb-9-4")
        claim = await claims.prepared(half, pods=["trainer"])
        upgrade.roll_out(NEW)
        await finds(claims.agent, WAITS, "trainer")
        node.fail("nvmlComputeInstanceDestroy", "UNKNOWN")
        await claims.end(claim)
        await upgrade.end_pod()
        node.clear_faults()
        upgrade.install(NEW)
        await upgrade.reaches("upgrade-done", {})
        assert not claims.layout()
        await claims.lists(claims.names[0])


async def test_a_gpu_that_answers_late_under_the_new_driver_gets_its_layout_back(make_rig, api):
    rig = await make_rig(model="h100", gpus=2, mig={1: ["3g.40gb", "2g.20gb"]})
    stand_in_for_capability_nodes(rig.node)
    layouts = rig.layouts()
    rig.roll_out(NEW)
    await rig.start(
        {
            "GPU_AGENT_VALIDATOR__CUDA": "false",
            "GPU_AGENT_HEALTH__HOLD": "0",
            "GPU_AGENT_HEALTH__INTERVAL": "0.2",
        }
    )
    await rig.end_pod()
    rig.node.fail("nvmlDeviceGetHandleByIndex_v2", "UNKNOWN", 1)
    rig.install(NEW)
    await finds(rig.agent, WAITS, "gpu-")
    rig.node.clear_faults()
    await rig.reaches("upgrade-done", {})
    assert rig.layouts() == layouts


async def test_a_layout_that_cannot_be_recorded_is_restored_once_it_can(make_rig):
    rig = await make_rig(model="h100", gpus=1, mig={0: ["3g.40gb"]})
    stand_in_for_capability_nodes(rig.node)
    rig.roll_out(NEW)
    await rig.start({"GPU_AGENT_VALIDATOR__CUDA": "false"})
    await rig.end_pod()
    (journal := rig.node.path("/run/gpu-node-agent/journal.json")).mkdir()  # No write succeeds.
    rig.install(NEW)
    await finds(rig.agent, WAITS, "its MIG layout back")
    journal.rmdir()
    await rig.reaches("upgrade-done", {})
    assert rig.layouts() == [["3g.40gb"]]
    assert len(rig.agent.events(message="Cannot restore a MIG layout yet")) < 6


async def test_a_layout_that_is_lost_with_a_gpu_that_was_faulty_before_is_named(make_rig, api):
    rig = await make_rig(model="h100", gpus=2, mig={1: ["3g.40gb", "2g.20gb"]})
    stand_in_for_capability_nodes(rig.node)
    await rig.start({"GPU_AGENT_VALIDATOR__CUDA": "false"})
    await rig.offers(3)
    rig.node.xid(1, 119)
    await rig.offers(1)
    rig.roll_out(NEW)
    await rig.end_pod()
    rig.node.fail("nvmlDeviceGetHandleByIndex_v2", "UNKNOWN", 1)
    rig.install(NEW)
    await rig.reaches("upgrade-done", {})
    [event] = await api.until(lambda: [each for each in api.events if each["reason"] == "MigLayoutLost"])
    assert all(word in event["message"] for word in (rig.node.gpus[1].uuid, "3g.40gb", "2g.20gb"))
