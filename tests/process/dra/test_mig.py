"""MIG instances that are made for a claim."""

import asyncio
import json

import pytest

from agent.kubelet.sockets import CallError
from agent.model.controls import RELEASE_LABEL
from tests.process.dra.rig import ALONE, ALPHA, ON_DEMAND, SPLIT, mps
from tests.process.sharing.support import eventually, ever_healthy, finds

SMALL, HALF = "1g10gb-19-0", "3g40gb-9-4"


@pytest.fixture
async def rig(make_rig):
    rig = await make_rig(model="h100", gates=ALPHA)
    rig.part = lambda tail, index=0: f"{rig.names[index]}-mig-{tail}"
    return rig


async def test_instances_come_and_go_with_their_claims(rig):
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(SMALL))
    writes = len(rig.slice_writes())
    small, half = await asyncio.gather(
        rig.prepared(rig.part(SMALL), configs=[mps("MigDeviceConfig")]), rig.prepared(rig.part(HALF))
    )
    assert rig.layout() == [(0, "1g.10gb"), (4, "3g.40gb")]
    assert len([path for path in rig.edits(half.answer)[1] if "nvidia-caps" in path]) == 2
    [daemon] = rig.node.mps_daemons()
    assert daemon.devices == [device.uuid for device in rig.node.gpus[0].mig if device.start == 0]
    assert not daemon.multi_user
    attributes = rig.api.dra.devices[rig.part(SMALL)]["attributes"]
    assert attributes["resource.kubernetes.io/numaNode"] == attributes["numaNode"] == {"int": 0}
    assert "overlaps" in await rig.refused(rig.part("2g20gb-14-0"))
    assert "overlaps" in await rig.refused(rig.names[0])
    assert "admin access makes no instance" in await rig.refused(rig.part("1g10gb-19-2"), admin=True)

    await rig.end(small)
    assert (rig.layout(), rig.node.mps_daemons()) == ([(4, "3g.40gb")], [])
    await rig.end(half)
    assert rig.layout() is None
    await rig.prepared(rig.names[0])
    assert len(rig.slice_writes()) == writes


async def test_an_instance_of_somebody_elses_is_served_and_never_destroyed(rig):
    rig.node.set_mig(0, ["3g.40gb"])
    [theirs] = rig.node.gpus[0].mig
    rig.api.set_labels({"nvidia.com/mig.config": "all-disabled"})
    await rig.start(ALONE, ON_DEMAND)
    await rig.api.labelled({"nvidia.com/mig.config.state": "success"})
    assert "leaves out 2 GPUs with MIG on demand" in rig.api.annotations["gpu-node-agent/mig-reason"]
    name, free = rig.part(f"3g40gb-9-{theirs.start}"), 4 - theirs.start
    assert (await rig.lists(name))["attributes"]["uuid"] == {"string": theirs.uuid}
    assert not {rig.names[0], rig.part(f"1g10gb-19-{theirs.start}")} & set(rig.api.dra.devices)
    await rig.end(await rig.prepared(name), await rig.prepared(rig.part(f"1g10gb-19-{free}")))
    assert rig.node.gpus[0].mig == [theirs]


@pytest.mark.parametrize(("call", "retried"), [(1, False), (2, True), (2, False), (3, True)])
async def test_a_crash_in_mid_prepare_leaves_nothing_behind(rig, call, retried):
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(HALF))
    rig.node.hang_mig_call(call, after=True)
    claim = rig.api.dra.add_claim(rig.part(HALF))
    preparing = asyncio.create_task(rig.kubelet.dra.prepare(claim))
    await eventually(rig.node.mig_call_hung)
    await rig.kill()
    with pytest.raises(CallError):
        await preparing
    if not retried:
        rig.api.dra.delete_claim(claim)
    await rig.start_again()
    if retried:
        await rig.prepare(claim)
        assert rig.layout() == [(4, "3g.40gb")]
        await rig.end(claim)
    await eventually(lambda: rig.layout() is None and not rig.records())


async def test_a_call_that_is_cancelled_or_fails_can_be_repeated(rig):
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(HALF))
    claim = rig.api.dra.add_claim(rig.part(HALF))
    rig.node.fail_mig_call(3)
    assert "could not create compute instance" in (await rig.kubelet.dra.prepare(claim))[0].error
    rig.node.hang_mig_call(1)
    preparing = asyncio.create_task(rig.kubelet.dra.prepare(claim))
    await eventually(rig.node.mig_call_hung)
    preparing.cancel()
    rig.node.clear_faults()
    await rig.agent.logged(message="Prepared")
    await rig.prepare(claim)
    assert rig.layout() == [(4, "3g.40gb")]


async def test_an_instance_that_is_still_in_use_is_withheld_and_destroyed_later(rig):
    await rig.start(ALONE, ON_DEMAND)
    claim = await rig.prepared(rig.part(HALF))
    pid = rig.node.add_process(0, mig=0)
    await rig.end(claim)
    await finds(rig.agent, "claim-leftover")
    await rig.api.until(lambda: rig.api.dra.devices.get(rig.part("1g10gb-19-5"), {}).get("taints"))
    assert "taints" not in rig.api.dra.devices[rig.part(SMALL)]
    successor = rig.api.dra.add_claim(rig.part(HALF))
    for _ in range(2):
        assert "claim-leftover" in (await rig.kubelet.dra.prepare(successor))[0].error
    await rig.end(successor)
    rig.node.remove_process(pid)
    await eventually(lambda: rig.layout() is None)
    await rig.api.until(lambda: rig.api.dra.devices and "taints" not in str(rig.api.dra.devices))


async def test_an_instances_fault_takes_what_overlaps_it_off_the_slices(make_rig):
    rig = await make_rig(model="h100", gpus=1, gates=ALPHA[:1])
    await rig.start(ALONE, ON_DEMAND)
    half = f"{rig.names[0]}-mig-{HALF}"
    await rig.prepared(half)
    rig.node.xid(0, 48, mig=0)
    await rig.kubelet.dra.hears({half: "UNHEALTHY"})
    await rig.api.until(lambda: rig.api.dra.devices and half not in rig.api.dra.devices)
    left = {name.partition("-mig-")[2] for name in rig.api.dra.devices}
    assert {SMALL, "4g40gb-5-0"} <= left
    assert not {"", "7g80gb-0-0", "1g10gb-19-6"} & left


async def test_damaged_records_are_rebuilt_and_a_reboot_is_made_good(rig):
    await rig.start(ALONE, ON_DEMAND)
    claim = await rig.prepared(rig.part(HALF), pods=["trainer"], configs=[mps("MigDeviceConfig")])
    [instance], [daemon], [record] = rig.node.gpus[0].mig, rig.node.mps_daemons(), rig.records()
    await rig.kill()
    record.write_text("{")
    rig.api.go_down()
    await rig.start_again()
    await finds(rig.agent, "state-damaged", claim.uid)
    rig.api.come_back()
    await eventually(rig.records)
    assert "overlaps" in await rig.refused(rig.part("1g10gb-19-5"))
    assert (rig.node.gpus[0].mig, rig.node.mps_daemons()) == ([instance], [daemon])

    await rig.kill()
    rig.node.reboot()
    assert rig.layout() is None
    await rig.start_again()
    await rig.prepare(claim)
    assert (rig.layout(), len(rig.node.mps_daemons())) == ([(4, "3g.40gb")], 1)
    await rig.end(claim)
    assert rig.layout() is None


async def test_the_mig_manager_waits_for_a_claim_on_a_gpu_that_is_its_own(make_rig):
    rig = await make_rig(gpus=1)
    await rig.start(ALONE)
    await rig.offers(rig.names)
    claim = await rig.prepared(rig.names[0], pods=["trainer"])
    rig.api.set_labels({"nvidia.com/mig.config": "all-3g.20gb"})
    await rig.offers([])
    await rig.api.until(lambda: "default/trainer" in rig.api.annotations.get("gpu-node-agent/mig-reason", ""))
    await rig.end(claim)
    await rig.offers(f"{rig.names[0]}-mig-3g20gb-9-{start}" for start in (0, 4))


async def test_an_instance_that_takes_the_place_of_ours_after_a_driver_reload_stays(rig):
    await rig.start(ALONE, ON_DEMAND)
    claim = await rig.prepared(rig.part(HALF))
    rig.api.set_labels({RELEASE_LABEL: "true"})
    await finds(rig.agent, "driver-released")
    await rig.end(claim)
    rig.node.unload_module()
    rig.node.load_module()
    rig.node.set_mig(0, ["3g.40gb", "3g.40gb"])
    rig.api.set_labels({RELEASE_LABEL: None})
    await rig.api.until(lambda: "uuid" in rig.api.dra.devices.get(rig.part(HALF), {}).get("attributes", ()))
    await rig.end(await rig.prepared(rig.part(HALF)))
    assert rig.layout() == [(0, "3g.40gb"), (4, "3g.40gb")]


async def test_a_lost_journal_is_made_good_by_the_claims(rig):
    await rig.start(ALONE, ON_DEMAND)
    claim = await rig.prepared(rig.part(HALF))
    await rig.kill()
    rig.node.path("/run/gpu-node-agent/journal.json").write_text("[")
    await rig.start_again()
    await rig.end(claim)
    await eventually(lambda: not rig.layout())


async def test_a_gpu_instance_without_a_compute_instance_is_left_its_place(rig):
    rig.node.set_mig(0, ["3g.40gb"])
    with rig.node._store.edit() as state:
        start, state.gpus[0].mig = state.gpus[0].mig[0].start, []
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(f"1g10gb-19-{4 - start}"))
    assert not {rig.names[0], rig.part(f"1g10gb-19-{start}")} & set(rig.api.dra.devices)


async def test_a_claim_whose_instance_went_with_a_reboot_still_holds_its_gpu(rig):
    rig.api.set_annotations({SPLIT: "all"})
    await rig.start(ON_DEMAND)
    claim = await rig.prepared(rig.part(HALF), pods=["trainer"])
    await rig.kill()
    rig.api.set_annotations({SPLIT: ""})
    rig.node.reboot()
    await rig.start_again()
    assert await rig.kubelet.offered(1) == rig.uuids[1:]
    assert await rig.prepare(claim) == claim.answer


async def test_without_the_gate_the_layout_stays_the_mig_managers(make_rig):
    rig = await make_rig(model="h100", gpus=1)
    rig.api.set_labels({"nvidia.com/mig.config": "all-3g.40gb"})
    await rig.start(ALONE, ON_DEMAND)
    await rig.offers(f"{rig.names[0]}-mig-3g40gb-9-{start}" for start in (0, 4))


async def test_the_slices_follow_a_setting_while_another_gpu_waits_for_its_holder(rig, tmp_path):
    def configure(**dra):
        sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 2}]}} if dra else {}
        config.write_text(
            json.dumps({"version": "v1", "sharing": sharing, "agent": {"dra": {"devices": [0], **dra}}})
        )

    config = tmp_path / "config.json"
    configure()
    await rig.start(f"--config-file={config}")
    await rig.kubelet.offered(len(rig.uuids) - 1)
    await rig.kubelet.admit(1, pod="holder")
    configure(dynamicMig=False)
    await rig.agent.status(lambda report: "handover" in [each["code"] for each in report["findings"]])
    await rig.offers([rig.names[0]])
    configure(dynamicMig=True)
    await rig.lists(rig.part(HALF))
    configure(dynamicMig=False)
    await rig.offers([rig.names[0]])


async def test_no_instance_is_offered_whose_media_engines_somebody_else_has(make_rig):
    rig = await make_rig(model="rtx-pro-6000", driver="580.65.06", gates=ALPHA)
    rig.node.set_mig(0, ["1g.24gb+me.all"])
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(name := f"{rig.names[0]}-mig-2g48gb-me-66-6")
    devices = (device for key, device in rig.api.dra.devices.items() if key.startswith(rig.names[0]))
    profiles = {device["attributes"]["profile"]["string"] for device in devices}
    assert profiles == {"1g.24gb+me.all", "1g.24gb-me", "2g.48gb-me"}
    await rig.prepared(name)
    assert rig.layout() == [(0, "1g.24gb+me.all"), (6, "2g.48gb-me")]


async def test_a_claim_can_end_after_dra_is_turned_off_and_leaves_its_gpu_whole(rig):
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(SMALL))
    claim = await rig.prepared(rig.part(SMALL))
    await rig.agent.stop()

    requests = len(rig.api.requests)
    await rig.start("--set=dra.enabled=false", registers=False)
    await eventually(lambda: len(rig.kubelet.dra.registrations) == 2, seconds=90)
    assert "dra.enabled is off" in await rig.refused(rig.names[0])
    assert rig.layout()
    pid = rig.node.add_process(0, mig=0)  # The instance then outlasts the claim's record.
    await rig.end(claim)
    await rig.kill()
    await rig.start("--set=dra.enabled=false", registers=False)
    await finds(rig.agent, "claim-leftover")
    rig.node.remove_process(pid)
    await eventually(lambda: (rig.layout(), rig.specs(), rig.records()) == (None, {}, []))
    assert await rig.kubelet.offered(2) == rig.uuids
    assert not [each for each in rig.api.requests[requests:] if each.resource.startswith("resource")]


@pytest.mark.parametrize("roles", ["kept", "lost"])
async def test_the_device_plugin_never_gets_an_instance_that_was_made_for_a_claim(rig, roles):
    rig.api.set_annotations({SPLIT: "0"})
    await rig.start(ON_DEMAND)
    await rig.lists(rig.part(HALF))
    claim = await rig.prepared(rig.part(HALF), pods=["trainer"])
    if roles == "lost":
        await rig.kill()
        rig.node.path("/var/lib/gpu-node-agent/roles.json").unlink()
    rig.api.set_annotations({SPLIT: ""})
    if roles == "lost":
        await rig.start_again()
    await finds(rig.agent, "handover", "pod default/trainer")

    rig.node.fail("nvmlComputeInstanceDestroy", "UNKNOWN")  # This draws out the moment after the claim's end.
    await rig.end(claim)
    await finds(rig.agent, "handover", "the MIG layout of a claim")
    rig.node.clear_faults()
    assert await rig.kubelet.offered(2) == rig.uuids
    assert not ever_healthy(rig.kubelet, "nvidia.com/mig-3g.40gb")


async def test_a_config_reaches_a_gpu_that_leaves_mig_on_demand_while_it_is_applied(rig, tmp_path):
    def configure(*, on_demand):
        dra = {"devices": [0], "dynamicMig": on_demand}
        config.write_text(json.dumps({"version": "v1", "agent": {"dra": dra}}))

    config, roles = tmp_path / "config.json", rig.node.path("/var/lib/gpu-node-agent/roles.json")
    configure(on_demand=True)
    await rig.start(f"--config-file={config}")
    await rig.lists(rig.part(HALF))
    rig.node.hang_mig_call(2)
    rig.api.set_labels({"nvidia.com/mig.config": "all-3g.40gb"})
    await eventually(rig.node.mig_call_hung)
    before = roles.read_text()
    configure(on_demand=False)
    await eventually(lambda: roles.read_text() != before)
    rig.node.clear_faults()
    await eventually(lambda: rig.layout(0) == rig.layout(1) == [(0, "3g.40gb"), (4, "3g.40gb")])


async def test_a_leftover_goes_though_its_claim_is_in_use_again_elsewhere(rig):
    await rig.start(ALONE, ON_DEMAND)
    await rig.lists(rig.part(HALF))
    await rig.prepare(claim := rig.api.dra.add_claim(rig.part(HALF)))
    pid = rig.node.add_process(0, mig=0)
    await rig.end(claim)
    await finds(rig.agent, "claim-leftover")
    await rig.prepare(rig.api.dra.allocate_anew(claim, rig.part(HALF, 1)))
    rig.node.remove_process(pid)
    await eventually(lambda: (rig.layout(0), rig.layout(1)) == (None, [(4, "3g.40gb")]))
