"""A repair's reboot waits for the pods of claims, and not for the claims themselves."""

from tests.process.dra.rig import ALONE
from tests.process.repair.looks import says


async def test_a_claim_that_outlasts_its_pod_does_not_hold_up_a_reboot(rig):
    rig.api.add_slots(reset=1, node=1)
    await rig.start(ALONE, "--set=repair.enabled=true", "--set=repair.reboot=true")
    claim = await rig.prepared(rig.names[0])
    directory = rig.node.path(f"/var/lib/kubelet/pods/{claim.status['reservedFor'][0]['uid']}")
    directory.mkdir(parents=True)
    rig.api.pods.clear()
    rig.node.xid(1, 79)
    await says(rig.agent, "node-rebooting", "Deleted pods may still run: default/pod-of-")
    assert rig.node.systemctl_commands() == []
    directory.rmdir()
    await rig.agent.status(lambda _: rig.node.systemctl_commands())
    assert rig.records()
