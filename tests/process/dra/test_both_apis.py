"""The device plugin and DRA on one node."""

import pytest
from grpclib.exceptions import GRPCError

from agent.kubelet.dra import Registration
from agent.kubelet.sockets import serve
from agent.model.assignments import DRA_DRIVER
from tests.process.dra.rig import SPLIT
from tests.process.sharing.support import ever_healthy, finds


async def test_a_gpu_changes_hands_once_it_is_free(rig):
    await rig.start()
    await finds(rig.agent, "dra-has-no-gpus")
    await rig.kubelet.offered(2)
    pod = await rig.kubelet.admit(1, ids=rig.uuids[:1], pod="old-style")

    rig.api.set_annotations({SPLIT: "all"})
    await rig.offers(rig.names[1:])
    await finds(rig.agent, "handover", "to DRA", "pod default/old-style")
    assert "belongs to the device plugin" in await rig.refused(rig.names[0])
    rig.kubelet.end(pod)
    await rig.offers(rig.names)

    prepared = await rig.prepared(rig.names[0], pods=["running"])
    allocated = rig.api.dra.add_claim(rig.names[1], pods=["just-scheduled"])
    rig.api.set_annotations({SPLIT: ""})
    await rig.offers([])
    await finds(rig.agent, "handover", "from DRA", "pod default/running", "pod default/just-scheduled")
    await rig.prepare(allocated)
    assert not rig.kubelet.healthy()
    await rig.end(prepared)
    assert await rig.kubelet.offered(1) == rig.uuids[:1]
    await rig.end(allocated)
    await rig.kubelet.offered(2)


async def test_each_api_refuses_a_gpu_that_the_other_holds_when_the_roles_are_lost(rig):
    await rig.start("--set=dra.devices=0")
    await rig.kubelet.offered(1)
    await rig.prepared(rig.names[0], pods=["claimant"])
    await rig.kubelet.admit(1, pod="old-style")
    await rig.kill()
    rig.node.path("/var/lib/gpu-node-agent/roles.json").unlink()
    await rig.start("--set=dra.devices=1")
    await finds(rig.agent, "handover", "pod default/claimant", "pod default/old-style")
    assert "through the device plugin, by pod default/old-style" in await rig.refused(rig.names[1])
    await rig.kubelet.until(lambda: rig.uuids[0] in rig.kubelet.resources["nvidia.com/gpu"].ids)
    with pytest.raises(GRPCError, match="through a claim, by pod default/claimant"):
        await rig.kubelet.allocate(rig.uuids[:1])


async def test_gpus_that_changed_hands_unrecorded_do_not_wait_for_their_new_holders(rig):
    await rig.start("--set=dra.devices=1")
    await rig.kubelet.offered(1)
    old_record = (roles := rig.node.path("/var/lib/gpu-node-agent/roles.json")).read_bytes()
    rig.api.set_annotations({SPLIT: "0"})
    await rig.offers(rig.names[:1])
    await rig.kubelet.until(lambda: rig.kubelet.healthy() == rig.uuids[1:])
    await rig.prepared(rig.names[0], pods=["claimant"])
    await rig.kubelet.admit(1, pod="old-style")
    await rig.kill()

    roles.write_bytes(old_record)  # as if the state directory had been read-only
    await rig.start("--set=dra.devices=1")
    await rig.agent.status(
        lambda report: (
            {name: each["available"] for name, each in report["resources"].items()}
            == {"nvidia.com/gpu": 1, "gpu.nvidia.com": 1}
        )
    )


async def test_a_claim_that_is_only_allocated_does_not_take_a_gpu_from_a_process(rig):
    await rig.start()
    await rig.kubelet.offered(2)
    await rig.kill()
    pid = rig.node.add_process(0, name="Xorg")
    rig.api.dra.add_claim(rig.names[0], pods=["early"])
    await rig.start("--set=dra.devices=0")
    await finds(rig.agent, "handover", f"process {pid} (Xorg)", "pod default/early")
    await rig.offers([])


async def test_pausing_one_api_leaves_the_other_serving(rig):
    rig.api.set_labels({"nvidia.com/gpu.deploy.device-plugin": "false"})
    await rig.start("--set=dra.devices=0")
    await rig.offers(rig.names[:1])
    await rig.api.reports("Serving")
    rig.api.set_labels(
        {"nvidia.com/gpu.deploy.device-plugin": None, "nvidia.com/gpu.deploy.dra-driver": "false"}
    )
    await rig.offers([])
    assert await rig.kubelet.offered(1) == rig.uuids[1:]


def test_a_mig_device_cannot_be_given_to_one_api(gpu_agent):
    done = gpu_agent("run", "--set=dra.enabled=true", "--set=dra.devices=0:1")
    assert done.returncode == 2
    assert "Name its GPU" in done.stderr


async def test_the_device_plugin_waits_for_nvidias_dra_driver_and_for_its_pods(rig):
    claim = rig.api.dra.add_claim(rig.names[0], pods=["theirs"])
    rig.kubelet.dra.prepared[claim.uid] = claim
    async with serve(
        rig.kubelet.dra.registry / "gpu.nvidia.com-reg.sock",
        Registration(DRA_DRIVER, "/none.sock", print),
    ):
        await rig.start("--set=dra.enabled=false", "--set=kubelet.takeoverDelay=0", registers=False)
        await rig.api.reports("DraTaken")
        assert not ever_healthy(rig.kubelet, "nvidia.com/gpu")
    assert await rig.kubelet.offered(1) == rig.uuids[1:]
    del rig.kubelet.dra.prepared[claim.uid]
    await rig.kubelet.offered(2)


async def test_a_gpu_that_is_dras_does_not_spoil_the_single_mig_strategy(make_rig):
    rig = await make_rig(mig={0: ["3g.20gb", "3g.20gb"]})
    await rig.start("--set=dra.devices=1", "--mig-strategy=single")
    await rig.kubelet.offered(2)
    product = "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"
    await rig.api.labelled({"nvidia.com/gpu.product": product, "nvidia.com/gpu.count": "2"})
