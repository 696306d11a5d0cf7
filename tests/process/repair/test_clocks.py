"""A node whose clock is wrong goes by the API server's in all that it shares with the cluster."""

import json
from datetime import UTC, datetime
from time import time

import pytest

from tests.process.health.looks import told
from tests.process.repair.looks import ON, pod, says
from tests.process.wall_clock import WallClock

STARTS = "gpu-node-agent/starts"


@pytest.fixture(params=[7200, -7200], ids=["ahead", "behind"])
def wrong_clock(request, api, tmp_path_factory):
    api.add_slots(reset=1, node=1)
    clock = WallClock(tmp_path_factory.mktemp("clock"))
    clock.step(request.param)
    return clock.env


async def test_a_drain_waits_for_a_terminating_pod_and_not_for_a_stuck_one(node, api, watched, wrong_clock):
    api.pods[:] = [pod("terminating"), pod("stuck")]
    for each, age in zip(api.pods, (0, 600), strict=True):
        each["metadata"]["deletionTimestamp"] = datetime.fromtimestamp(time() - age, UTC).isoformat()
    async with watched(node, wrong_clock, **ON, REPAIR__REBOOT="true") as (_, agent):
        node.xid(0, 79)
        await says(agent, "node-rebooting", "1 pod must end first, such as default/terminating.")
        assert node.systemctl_commands() == []
        del api.pods[0]
        await agent.status(lambda _: node.systemctl_commands())


async def test_a_slots_starts_are_counted_and_a_repair_is_dated_rightly(node, api, watched, wrong_clock):
    def annotations():
        return api.objects["leases"]["default", "reset-0"]["metadata"].setdefault("annotations", {})

    began = int(time())
    annotations()[STARTS] = str(began)
    async with watched(node, wrong_clock, **ON, REPAIR__STARTS_PER_HOUR=2) as (_, agent):
        node.xid(0, 119)
        [event] = await api.until(lambda: not api.slots and told(api, "Node", "GPURepaired"))
        node.xid(1, 119)
        await says(agent, "repair-waits", "taken 2 times within an hour")
    stamps = event["lastTimestamp"], api.condition()["lastHeartbeatTime"]
    times = [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]
    times += map(int, annotations()[STARTS].split())
    records = json.loads(node.path("/var/lib/gpu-node-agent/repair.json").read_text())["data"]["gpus"]
    times.append(records[node.gpus[0].uuid]["attempts"][0]["time"])
    assert began - 60 <= min(times) <= max(times) <= time()
