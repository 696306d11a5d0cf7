"""Whatever breaks a change, and wherever, the GPUs end in the old layout or the new."""

import json

import anyio
import pytest
from grpclib import GRPCError

from agent.host.tree import Host
from agent.model.controls import RELEASE_LABEL
from agent.plugins.mig.control import call_agent
from agent.plugins.mig.stored import MigRequest
from agent.settings.document import ConfigText
from tests.process.mig.rig import BIG, MID, NEW, OLD, SMALL, STATE, STEPS, resource
from tests.process.other_plugin import by_variable, other_plugin
from tests.process.sharing.support import eventually

MANAGER = "nvidia.com/gpu.deploy.mig-manager"


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_a_kill_at_each_step_ends_in_the_new_layout(rig, after):
    await rig.serve()
    staying = rig.device(1, BIG)
    for step in range(1, STEPS + 1):
        await rig.hang(step, "new", after=after)
        await rig.kill()
        await rig.start()
        await rig.reaches("new")
        assert rig.has(NEW), step
        assert rig.ever("Healthy") == rig.devices, step
        rig.ask("old")
        await rig.reaches("old")
    assert rig.device(1, BIG).serial == staying.serial


async def test_a_failure_at_each_step_ends_in_the_old_layout(rig):
    await rig.serve()
    rig.forget_lists()
    staying, places = rig.device(1, BIG), [device.start for device in rig.node.gpus[1].mig]
    for step in range(1, STEPS + 1):
        rig.node.fail_mig_call(step)
        rig.ask("new")
        await rig.says("failed", "could not", "The former layout is back.")
        await rig.offers_everything()
        assert rig.has(OLD), step
        calls = rig.node.mig_calls()
        rig.ask("old")
        await rig.reaches("old")
        assert rig.node.mig_calls() == calls
    assert sorted(device.start for device in rig.node.gpus[1].mig) == sorted(places)
    assert rig.device(1, BIG).serial == staying.serial
    assert rig.ever("Healthy") == rig.devices
    assert staying.uuid not in rig.ever("Unhealthy")


async def test_a_kill_during_a_rollback_ends_in_the_old_layout(rig):
    await rig.serve()
    rig.node.fail_mig_call(STEPS)
    await rig.hang(STEPS + 2, "new", after=True)
    await rig.kill()
    await rig.start()
    await rig.says("failed", "The former layout is back.")
    await rig.offers_everything()
    assert rig.has(OLD)
    assert rig.ever("Healthy") == rig.devices


async def test_a_rollback_that_fails_withholds_what_is_half_made_until_it_succeeds(rig):
    await rig.serve()
    before = rig.devices
    rig.node.fail_mig_call(STEPS, onwards=True)
    rig.ask("new")
    await rig.says("failed", "The rollback failed too")
    await rig.offers({rig.device(1, BIG).uuid, rig.node.gpus[2].uuid})
    rig.node.clear_faults()
    await rig.says("failed", "The former layout is back.")
    await rig.offers(before)
    assert rig.has(OLD)
    assert rig.ever("Healthy") == before


async def test_a_rollback_stuck_on_one_gpu_frees_the_others_and_yields_to_another_config(rig):
    rig.write(old=OLD, new=NEW, other=[[SMALL], [BIG], None])
    await rig.serve()
    rig.node.fail("nvmlDeviceCreateGpuInstanceWithPlacement", "UNKNOWN", 1)
    rig.ask("new")
    await rig.says("failed", "The rollback failed too")
    await rig.offers({rig.node.gpus[0].uuid, rig.device(1, BIG).uuid, rig.node.gpus[2].uuid})
    rig.ask("other")
    await rig.reaches("other")
    assert rig.has([[SMALL], [BIG], None])


@pytest.mark.parametrize("layout", [[SMALL], None], ids=["with-steps", "without"])
async def test_a_stuck_rollback_goes_on_when_the_next_config_leaves_its_gpu_alone(rig, layout):
    rig.write(old=OLD, new=NEW, other=[layout])
    await rig.serve()
    rig.node.fail("nvmlDeviceCreateGpuInstanceWithPlacement", "UNKNOWN", 1)
    rig.ask("new")
    await rig.says("failed", "The rollback failed too")
    rig.ask("other")
    await rig.says("success", "other")
    rig.node.clear_faults()
    await eventually(lambda: rig.has([layout, *OLD[1:]]))
    await rig.reaches("other")


async def test_a_step_that_crashes_nvml_is_undone_and_not_repeated_at_once(rig):
    await rig.serve()
    rig.node.crash(1, "nvmlGpuInstanceDestroy")
    rig.ask("new")
    await rig.says("failed", "The former layout is back.")
    await rig.offers_everything()
    assert rig.has(OLD)

    rig.api.set_labels({RELEASE_LABEL: "true"})
    await rig.says("pending", "waiting for the driver")
    rig.api.set_labels({RELEASE_LABEL: None})
    await rig.says("failed", "The former layout is back.")
    assert len(rig.agent.events(message="Applying new.")) == 1


async def test_a_change_that_cannot_be_recorded_withholds_nothing_and_is_made_once_it_can(rig):
    await rig.serve()
    rig.forget_lists()
    (obstacle := rig.node.path("/var/lib/gpu-node-agent/.mig.json.tmp")).mkdir()
    rig.ask("new")
    await rig.says("failed", "cannot be written")
    assert not rig.ever("Unhealthy")
    obstacle.rmdir()
    await rig.reaches("new")


async def test_a_release_of_the_driver_in_the_middle_ends_in_the_old_layout(rig):
    await rig.serve()
    await rig.hang(STEPS - 1, "new", after=True)
    rig.api.set_labels({RELEASE_LABEL: "true"})
    await rig.api.labelled({"gpu-node-agent/driver": "released"})
    rig.api.set_labels({RELEASE_LABEL: None})
    await rig.says("failed", "The former layout is back.")
    await rig.offers_everything()
    assert rig.has(OLD)
    assert rig.ever("Healthy") == rig.devices


def untouched(rig):
    return {rig.node.gpus[2].uuid, rig.device(1, BIG).uuid}


async def test_a_pause_in_the_middle_offers_nothing_half_made(rig):
    await rig.serve()
    await rig.hang(STEPS, "new", after=True)
    rig.api.set_labels({MANAGER: "false"})
    await rig.says("pending", "has stopped")
    rig.node.clear_faults()
    made = rig.device(1, SMALL).uuid
    await rig.kubelet.until(lambda: made in rig.ever("Healthy") | rig.ever("Unhealthy"))
    assert rig.healthy == untouched(rig)
    rig.api.set_labels({MANAGER: None})
    await rig.reaches("new")


async def test_an_agent_that_starts_paused_after_a_crash_offers_nothing_half_made(rig):
    await rig.serve()
    await rig.hang(STEPS, "new", after=True)
    await rig.kill()
    rig.api.set_labels({MANAGER: "false"})
    await rig.start()
    await rig.kubelet.until(lambda: rig.device(1, SMALL).uuid in rig.ever("Unhealthy"))
    await rig.offers(untouched(rig))
    assert rig.ever("Healthy") == untouched(rig)
    rig.api.set_labels({MANAGER: None})
    await rig.reaches("new")


async def test_a_reboot_in_the_middle_restores_the_other_gpus_too(rig):
    layout = [[BIG], OLD[1], None]
    rig.write(old=OLD, new=layout)
    await rig.serve()
    await rig.hang(2, "new")
    await rig.reboot()
    await rig.start()
    await rig.says("success", "new")
    assert rig.has(layout)
    await rig.offers_everything()
    assert rig.ever("Healthy") == rig.devices


async def test_a_pod_that_came_after_a_crash_keeps_its_device(rig):
    await rig.serve()
    await rig.hang(1, "new")
    await rig.kill()
    await rig.start(GPU_AGENT_MIG__ENABLED="false")
    held = rig.device(1, OLD[1][0])
    await rig.offers(untouched(rig))
    await rig.kubelet.until(lambda: held.uuid in rig.ever("Unhealthy"))
    with pytest.raises(GRPCError, match="mig-changing"):
        await rig.hold(1, held.profile)
    await rig.kill()
    async with other_plugin(rig.kubelet.directory, [held.uuid], by_variable, resource=resource(held.profile)):
        await rig.offers({held.uuid})
        await rig.hold(1, held.profile)
    await rig.start(GPU_AGENT_MIG__ENABLED="true")
    await rig.says("failed", "GPU 1 is held by pod default/trainer", "The former layout is back.")
    assert rig.device(1, held.profile).serial == held.serial


async def test_a_journal_of_version_1_is_finished(rig):
    instance = {"start": 4, "profile": BIG, "computes": [3]}
    gpu = {
        "before": {"enabled": False, "instances": []},
        "after": {"enabled": True, "instances": [instance]},
        "steps": ["turn MIG on"],
        "untouched": [],
    }
    change = {"name": "a", "began": 1.5, "gpus": {rig.node.gpus[0].uuid: gpu}, "stopped_units": ["u.service"]}
    data = {
        "change": change | {"undoing": None, "rebooting_from": "an earlier boot", "by_hand": None},
        "rebooted_for": "a",
        "label": None,
        "by_hand": {"name": "b", "file": {"name": "/f", "text": "version: v1"}},
        "by_hand_boot": rig.node.path("/proc/sys/kernel/random/boot_id").read_text().strip(),
    }
    rig.node.add_unit("u.service", active=False)
    path = rig.node.root / "var/lib/gpu-node-agent/mig.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"version": 1, "data": data}))
    await rig.start()
    await eventually(lambda: json.loads(path.read_text())["data"] == data | {"change": None})
    assert [(device.start, device.profile) for device in rig.node.gpus[0].mig] == [(4, BIG)]
    assert list(rig.node.active_units()) == ["u.service"]


async def test_an_order_by_hand_outlasts_a_crash_and_a_reboot(rig):
    await rig.start()
    await rig.offers_everything()
    rig.node.hang_mig_call(2)
    order = MigRequest("new", ConfigText.read(rig.file))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call_agent, Host(rig.node.root), order, lambda _: None)
        await eventually(rig.node.mig_call_hung)
        await rig.kill()
    await rig.reboot()
    await rig.start()
    await eventually(lambda: rig.has(NEW))
    await rig.offers_everything()

    await rig.reboot()
    await rig.start()
    await eventually(lambda: rig.has(NEW))
    await rig.offers_everything()
    assert rig.ever("Healthy") == rig.devices
    assert STATE not in rig.api.labels


async def test_a_config_whose_only_gpu_cannot_be_read_for_a_while_is_applied_afterwards(rig):
    rig.write(old=OLD, first=[[SMALL]])
    await rig.serve()
    rig.node.fail("nvmlDeviceGetGpuInstancePossiblePlacements_v2", "UNKNOWN", 0)
    rig.ask("first")
    await rig.says("failed", "GPU 0 cannot be read")
    rig.node.clear_faults()
    await rig.reaches("first")
    assert rig.has([[SMALL], *OLD[1:]])


async def test_a_gpu_that_answers_again_joins_the_change_that_waits_for_a_pod(rig):
    await rig.serve()
    holder = await rig.hold(1, MID)
    rig.node.fail("nvmlDeviceGetGpuInstancePossiblePlacements_v2", "UNKNOWN", 0)
    rig.ask("new")
    await rig.says("pending", "held by pod default/trainer")
    assert rig.node.gpus[0].uuid in rig.healthy
    rig.node.clear_faults()
    await rig.kubelet.until(lambda: rig.node.gpus[0].uuid not in rig.healthy, "GPU 0 to be withheld")
    rig.kubelet.end(holder)
    await rig.reaches("new")
    assert rig.has(NEW)
    assert len(rig.agent.events(message="Applying new.")) == 1
