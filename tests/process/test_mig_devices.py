"""MIG devices that exist already, under each strategy."""

from agent.sim import mig
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import GPU, StandInKubelet


def own_nodes(grant):
    paths = {node.container_path for node in grant.nodes}
    return {path for path in paths if path.startswith("/dev/nvidia") and path[-1].isdigit()}


def nodes_of(gpu, device):
    caps = (f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in mig.capability_minors(gpu, device))
    return {f"/dev/nvidia{gpu.minor}", *caps}


async def test_none_offers_whole_gpus(make_node):
    node = make_node(gpus=2, mig={0: ["3g.20gb"]})
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root):
        assert await kubelet.offered(2) == [gpu.uuid for gpu in node.gpus]
        assert list(kubelet.resources) == [GPU]


async def test_single_offers_the_instances_as_gpus_while_they_are_alike(make_node):
    node = make_node(gpus=2, mig={0: ["3g.20gb"] * 2, 1: ["3g.20gb"] * 2})
    env = {"MIG_STRATEGY": "single"}
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        assert set(await kubelet.offered(4)) == {device.uuid for gpu in node.gpus for device in gpu.mig}
        gpu = node.gpus[1]
        assert own_nodes(await kubelet.allocate([gpu.mig[1].uuid])) == nodes_of(gpu, gpu.mig[1])
        node.set_mig(0, ["7g.40gb"])
        await kubelet.offered(0)
        await agent.status(lambda report: report["reason"] == "mig-layout-invalid")


async def test_mixed_offers_each_profile_with_its_own_capability_nodes(make_node):
    node = make_node(gpus=2, mig={0: ["3g.20gb", "1g.5gb", "1g.5gb+me"]})
    split, whole = node.gpus
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env={"MIG_STRATEGY": "mixed"}):
        assert await kubelet.offered(1) == [whole.uuid]
        for device in split.mig:
            resource = f"nvidia.com/mig-{device.profile.replace('+', '.')}"
            assert await kubelet.offered(1, resource) == [device.uuid]
            assert own_nodes(await kubelet.allocate([device.uuid], resource)) == nodes_of(split, device)
