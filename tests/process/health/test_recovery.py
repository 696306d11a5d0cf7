"""Faults are remembered, and end only on evidence or on an operator's word."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.process.health.looks import (
    CLEAR,
    CONDITION,
    LABEL,
    NEW_DRIVER,
    OUT_OF_SERVICE,
    ever_withdrawn,
    first_list,
    read_again,
    stand,
    told,
)
from tests.process.wall_clock import WallClock

STORE = "/var/lib/gpu-node-agent/health.json"
COPY = "/run/gpu-node-agent/health.json"


async def test_faults_hold_from_the_first_list_after_a_crash_until_each_has_had_its_remedy(
    node, api, watched
):
    async with watched(node) as (kubelet, agent):
        node.xid(0, 48, via="event")
        node.xid(1, 79, via="event")
        await agent.status(lambda _: node.path(STORE).exists() and "xid-79" in node.path(STORE).read_text())
        await agent.stop(signal.SIGKILL)
    node.xid(2, 119)
    node.xid(3, 120)
    node.reset_gpu(3, marker=True)

    async with watched(node) as (kubelet, agent):
        assert first_list(node, kubelet) == {0, 1, 2}
        node.reset_gpu(0)
        node.reset_gpu(1)
        await read_again(node, agent, 3)
        await stand(node, agent, (1, "xid-79"), (2, "xid-119"))
        node.load_module()
        await stand(node, agent, (1, "xid-79"))
        assert not agent.events(code="xid-120")

    node.reboot()
    async with watched(node, HEALTH__HOLD=600) as (kubelet, agent):
        assert first_list(node, kubelet) == set()
        await api.reports("Healthy", CONDITION)
        assert agent.events(message="A device is well again", device=node.gpus[1].uuid)
        assert not agent.events(code="xid-79")
        node.xid(0, 48, via="log")  # the new log is numbered from the start
        await kubelet.offered(3)


async def test_a_state_that_is_read_as_its_module_goes_ends_under_a_driver_that_lacks_it(make_node, watched):
    node = make_node(driver=NEW_DRIVER)
    async with watched(node) as (kubelet, agent):
        await kubelet.offered(4)
        node.path("/sys/module/nvidia/version").unlink()
        node.xid(0, 95)
        await stand(node, agent, (0, "xid-95"), (0, "needs-reset"))
        node.install_driver("550.90.07")
        await stand(node, agent)
        await kubelet.offered(4)


@pytest.mark.parametrize("meanwhile", ["nothing", "restart", "reset", "reload", "reboot"])
async def test_a_gpu_that_is_listed_late_brings_along_what_the_kernel_logged_of_it(node, watched, meanwhile):
    for index in (1, 2):
        node.fail("nvmlDeviceGetUUID", "UNKNOWN", index)
    node.xid(2, 119)
    node.reset_gpu(2, marker=True)
    node.xid(1, 119)
    if meanwhile != "nothing":
        async with watched(node) as (kubelet, _):
            await kubelet.offered(2)
    if meanwhile == "reset":
        node.clear_faults()
        node.reset_gpu(1, marker=True)
    if meanwhile == "reload":
        node.load_module()
        node.path("/dev/kmsg").write_text("")  # the log has lost the line that tells of it
    if meanwhile == "reboot":
        node.reboot()
    faulty = {1} if meanwhile in ("nothing", "restart") else set()
    async with watched(node) as (kubelet, agent):
        node.clear_faults()
        node.path("/dev").touch()  # prompts the agent's next look at the node
        await kubelet.offered(4 - len(faulty))
        await stand(node, agent, *((index, "xid-119") for index in faulty))
        assert ever_withdrawn(node, kubelet) == faulty


async def test_a_new_driver_shows_a_reset_by_no_longer_asking_for_one(make_node, api, watched):
    node = make_node(driver=NEW_DRIVER)
    async with watched(node) as (kubelet, agent):
        node.xid(0, 48)
        node.xid(1, 48, recovery=3)
        await stand(node, agent, (0, "xid-48"), (0, "needs-reset"), (1, "xid-48"), (1, "needs-drain"))
        node.reset_gpu(0)
        node.set_health(1, recovery_action="none")
        await read_again(node, agent, 3)
        await stand(node, agent, (1, "xid-48"))
        await kubelet.offered(3)
        [event] = await api.until(lambda: told(api, "Node", "GPURecovered"))
        assert node.gpus[0].uuid in event["message"]


async def test_an_operator_clears_a_fault_once_and_takes_a_gpu_out_of_service(node, api, watched):
    node.set_health(0, remap_failure=True)
    async with watched(node) as (kubelet, agent):
        node.xid(1, 79, via="log")
        node.xid(2, 79, via="log")
        await kubelet.offered(1)
        api.set_annotations({CLEAR: "0,1"})
        await api.until(lambda: CLEAR not in api.annotations)
        await stand(node, agent, (0, "remap-failure"), (2, "xid-79"))
        assert not agent.events(message="A device is well again", device=node.gpus[0].uuid)

        api.set_annotations({CLEAR: "2,9"})
        assert "'9'" in (await agent.logged(code="annotation-ignored"))["message"]
        await kubelet.offered(3)
        node.xid(2, 48, via="log")  # the annotation that is left does not hide this
        api.set_annotations({OUT_OF_SERVICE: node.gpus[3].bus_id})
        assert await kubelet.offered(1) == [node.gpus[1].uuid]

    node.clear_faults()
    api.go_down()
    async with watched(node) as (kubelet, agent):
        assert first_list(node, kubelet) == {0, 2, 3}
        api.come_back()
        api.set_annotations({CLEAR: "all", OUT_OF_SERVICE: None})
        await kubelet.offered(4)
        await api.labelled({LABEL: "true"})
        assert 1 not in ever_withdrawn(node, kubelet)


async def test_a_step_of_the_wall_clock_ends_no_hold(node, watched, tmp_path_factory):
    clock = WallClock(tmp_path_factory.mktemp("clock"))
    async with watched(node, clock.env, HEALTH__HOLD=600) as (_, agent):
        standing = [(0, "xid-119")]

        async def read_up_to(index):
            node.set_health(index, throttle="hw_thermal")
            standing.append((index, "throttled"))
            await stand(node, agent, *standing)

        node.xid(0, 119)
        await stand(node, agent, *standing)
        node.reset_gpu(0)
        await read_up_to(3)
        await read_up_to(2)
        clock.step(86400)
        await read_up_to(1)


async def test_a_store_of_version_1_loads_and_a_damaged_one_is_set_aside(node, watched):
    store = node.root / STORE.lstrip("/")
    store.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("health-v1.json"), store)
    async with watched(node) as (kubelet, agent):
        assert first_list(node, kubelet) == {1}
        await stand(node, agent, (1, "remap-failure"))

    store.write_text(damaged := store.read_text()[:-20])
    node.path(COPY).unlink()  # as after a reboot
    node.xid(3, 48)
    async with watched(node) as (kubelet, agent):
        assert first_list(node, kubelet) == {3}
        await agent.logged(code="state-damaged")
    assert [path.read_text() for path in store.parent.glob("health.json.damaged-*")] == [damaged]


@pytest.mark.parametrize("ending", ["reset", "cleared"])
async def test_a_damaged_store_revives_no_logged_fault_and_loses_no_other(node, api, watched, ending):
    async with watched(node) as (kubelet, agent):
        node.xid(1, 48, via="log")
        node.xid(2, 48, via="event")
        await kubelet.offered(2)
        await read_again(node, agent, 0)
        if ending == "reset":
            node.reset_gpu(1)  # The kernel logs nothing of it.
        else:
            api.set_annotations({CLEAR: "1"})
        await kubelet.offered(3)
        await api.until(lambda: CLEAR not in api.annotations)
    node.xid(3, 48, via="log")
    for damage in (Path.unlink, lambda store: store.write_text("")):
        damage(node.path(STORE))
        async with watched(node) as (kubelet, _):
            assert first_list(node, kubelet) == {2, 3}


async def test_an_xid_soon_after_a_reset_is_no_second_report_of_the_one_before(node, watched):
    async with watched(node) as (kubelet, agent):
        node.xid(1, 48, via="log")
        await kubelet.offered(3)
        await read_again(node, agent, 0)
        node.reset_gpu(1)
        await kubelet.offered(4)
        node.xid(1, 48, via="event")
        await stand(node, agent, (1, "xid-48"))


async def test_an_xid_after_a_logged_reset_is_new_also_while_the_fault_is_held(node, watched):
    async with watched(node, HEALTH__HOLD=600) as (kubelet, agent):
        node.xid(1, 48, via="log")
        node.reset_gpu(1, marker=True)
        node.xid(2, 119, via="log")  # Once this shows, the log has been read up to here.
        await kubelet.offered(2)
        node.xid(1, 48, via="event")
        await agent.metrics(lambda scrape: scrape.values("gpu_agent_xid_errors_total", xid=48) == [2])
