"""Each signal withdraws what it should, and nothing else."""

import pytest

from agent.sim.kubelet import GPU
from tests.process.health.looks import (
    CONDITION,
    LABEL,
    NEW_DRIVER,
    ever_withdrawn,
    first_list,
    read_again,
    stand,
    told,
)

MIG = "nvidia.com/mig-2g.10gb"


async def test_events_and_lines_withdraw_with_no_reading_and_an_applications_error_does_not(
    make_node, watched
):
    node = make_node(gpus=6, driver=NEW_DRIVER)
    async with watched(node, HEALTH__INTERVAL=600) as (kubelet, agent):
        for code in (13, 31, 43, 45, 63, 69, 94, 999):
            node.xid(0, code)
        node.xid(0, 145, text="RLW_RXPIPE Nonfatal XC0 i0 Link 00 (0x04080006)")
        node.sxid(12028, fatal=False)
        node.sxid(20034)
        node.xid(1, 48, via="event", recovery="none")
        node.xid(2, 119, via="log", recovery="none")
        node.log_off_the_bus(3, long=True)
        node.xid(4, 149, text="NETIR Fatal   XC0 i0 Link -1 (0x000fe406)")
        node.event(5, "unavailable")
        faults = [(1, "xid-48"), (2, "xid-119"), (3, "xid-79"), (4, "nvlink-fatal"), (5, "gpu-unavailable")]
        await stand(node, agent, *faults)
        assert await kubelet.offered(1) == [node.gpus[0].uuid]
        assert ever_withdrawn(node, kubelet) == {1, 2, 3, 4, 5}
        warned = {entry["code"] for entry in agent.events(level="warning") if "code" in entry}
        assert warned == {"sxid-link", *(f"xid-{code}" for code in (13, 31, 69, 94, 999, 145, 149))}

        node.sxid(23001)
        await kubelet.offered(0)


async def test_states_are_read_before_the_first_list_and_end_when_they_are_read_as_clear(make_node, watched):
    node = make_node(model="h100", gpus=8, driver=NEW_DRIVER)
    node.set_health(0, remap_pending=True, ecc_uncorrected=1, pcie_width=8, throttle="power_brake")
    node.set_health(1, recovery_action="reset")
    node.set_health(2, remap_failure=True)
    node.set_health(3, sram_threshold_exceeded=True)
    node.set_health(4, fabric="in-progress")
    node.set_health(5, fabric="failed")
    node.set_health(6, nvlinks_down=[3], nvlink_replay_errors=7)
    node.set_health(7, throttle=0x4, ecc_corrected=1000, remapped_uncorrected=3)
    async with watched(node) as (kubelet, agent):
        assert first_list(node, kubelet) == {1, 2, 3, 4}
        for_good = [(2, "remap-failure"), (3, "sram-threshold")]
        warnings = [(0, code) for code in ("remap-pending", "ecc-uncorrected", "pcie-narrow", "throttled")]
        others = [(1, "needs-reset"), (4, "fabric-not-ready"), (5, "fabric-failed"), (6, "nvlink-down")]
        await stand(node, agent, *for_good, *warnings, *others)
        assert not agent.events(code="nvlink-errors")
        node.set_health(6, nvlink_replay_errors=8)
        await agent.logged(code="nvlink-errors")

        node.clear_faults()
        await stand(node, agent, *for_good)
        await kubelet.offered(6)


async def test_repairs_that_newer_drivers_report_are_read(make_node, watched):
    node = make_node(model="h100", gpus=2, driver="595.45.04")
    node.set_health(0, repair_pending=True)
    node.set_health(1, unrepairable=True)
    async with watched(node) as (kubelet, agent):
        await stand(node, agent, (0, "repair-pending"), (1, "memory-unrepairable"))
        assert first_list(node, kubelet) == {1}


async def test_old_gpus_are_judged_by_their_pages_and_by_no_query_that_fails(make_node, watched):
    node = make_node(model="t4")
    node.set_health(0, retired_corrected=60, retired_uncorrected=2, retirement_pending=True)
    node.set_health(1, retired_corrected=60, retired_uncorrected=3)
    node.fail("nvmlDeviceGetFieldValues", "UNKNOWN", 2)
    node.fail("nvmlDeviceRegisterEvents", "UNKNOWN", 2)
    async with watched(node) as (kubelet, agent):
        standing = [(0, "retirement-pending"), (1, "retired-pages")]
        await stand(node, agent, *standing)
        node.fail("nvmlDeviceGetFieldValues", "RESET_REQUIRED", 3)
        await stand(node, agent, *standing, (3, "reset-required"))

        node.clear_faults()
        await stand(node, agent, (1, "retired-pages"))
        assert ever_withdrawn(node, kubelet) == {1, 3}
        node.xid(2, 48, via="event")  # its events were asked for again
        await stand(node, agent, (1, "retired-pages"), (2, "xid-48"))


async def test_a_mig_devices_fault_withdraws_it_alone_and_a_gpus_fault_all_of_them(make_node, watched):
    node = make_node(gpus=2, mig={0: ["2g.10gb"] * 3, 1: ["2g.10gb"] * 2})
    parts = [device.uuid for gpu in node.gpus for device in gpu.mig]
    async with watched(node, MIG_STRATEGY="mixed") as (kubelet, _):
        await kubelet.offered(5, MIG)
        node.xid(0, 95, mig=1, via="event")
        node.xid(0, 95, mig=2, via="log")
        assert await kubelet.offered(3, MIG) == [parts[0], *parts[3:]]
        node.xid(1, 48)
        assert await kubelet.offered(1, MIG) == parts[:1]


@pytest.mark.parametrize(
    ("fault", "code", "reason"),
    [("hide_gpu", "gpu-missing", "GpuMissing"), ("lose_gpu", "gpu-lost", "Xid79")],
)
async def test_a_gpu_that_goes_takes_no_neighbour_along_and_is_missed_by_a_new_agent(
    node, api, watched, fault, code, reason
):
    async with watched(node) as (kubelet, agent):
        getattr(node, fault)(1)
        await agent.logged(code=code)
        await kubelet.offered(3)
        assert ever_withdrawn(node, kubelet) == {1}
    for directory in ("/var/lib", "/run"):
        node.path(f"{directory}/gpu-node-agent/health.json").unlink()
    api.set_labels({LABEL: None})
    async with watched(node) as (kubelet, _):
        await api.labelled({LABEL: "false"})
        await api.reports(reason, CONDITION)
        assert len(kubelet.healthy(GPU)) == 3


async def test_a_driver_that_goes_or_changes_is_no_gpus_fault(make_node, watched):
    node = make_node(platform="openshift")
    async with watched(node, HEALTH__INTERVAL=0.05, HEALTH__HOLD=600) as (kubelet, agent):
        node.remove_driver()
        await kubelet.offered(0)
        for version in (NEW_DRIVER, "565.77"):
            node.install_driver(version)
            await agent.status(
                lambda report, version=version: (
                    report["reason"] == "serving" and report["driver"]["version"] == version
                )
            )
        await kubelet.offered(4)
        assert not [line for line in agent.lines if "is withdrawn" in line]
        node.xid(2, 48, via="event")
        await kubelet.offered(3)

        # Nor is a permission that the agent lacks, and the other GPUs are still read.
        node.fail("nvmlDeviceGetHandleByIndex", "NO_PERMISSION", 0)
        node.path("/dev").touch()  # prompts the agent's next look at the node
        node.set_health(3, remap_failure=True)
        await stand(node, agent, (0, "gpu-failed"), (2, "xid-48"), (3, "remap-failure"))


async def test_settings_beat_nvidias_variables_and_those_beat_the_table(node, api, watched):
    env = {"DP_DISABLE_HEALTHCHECKS": "48, junk,145,31", "DP_ENABLE_HEALTHCHECKS": "13"}
    async with watched(node, env, HEALTH__WITHDRAW="xid-31") as (kubelet, agent):
        node.xid(0, 48)
        node.xid(0, 145, text="RLW Fatal XC0 i0 Link 00")
        node.xid(1, 13)
        node.xid(2, 31, via="log")
        await stand(node, agent, (1, "xid-13"), (2, "xid-31"))
        await read_again(node, agent, 3)
        assert ever_withdrawn(node, kubelet) == {1, 2}
        [event] = await api.until(lambda: told(api, "Node", "Xid13"))
        assert "Remedy: reset." in event["message"]
