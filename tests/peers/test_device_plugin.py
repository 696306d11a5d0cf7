import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from agent.sim.kubelet import StandInKubelet
from agent.sim.node import SimNode


@contextmanager
def our_agent(node):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": os.environ["PATH"],
        "GPU_AGENT_HOST_ROOT": node.root,
        "GPU_AGENT_HTTP__PORT": str(port),
    }
    with subprocess.Popen([sys.executable, "-m", "agent", "run"], env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def their_plugin(peer, node, strategy="none"):
    driver_root = node.path(node.driver_root)
    return peer(
        node, "nvidia-device-plugin", f"--mig-strategy={strategy}", f"--driver-root-ctr-path={driver_root}"
    )


async def devices_offered(node, plugin, count):
    async with StandInKubelet(node.root) as kubelet:
        with plugin:
            await kubelet.offered(count)
            devices = kubelet.resources["nvidia.com/gpu"].lists[-1].devices
    return {device.id: device.topology for device in devices}


@pytest.mark.parametrize(
    "options",
    [
        {"model": "t4", "gpus": 1},
        {"model": "a100", "gpus": 8, "platform": "rhel"},
        {"model": "h100", "gpus": 16, "platform": "gke"},
        {"model": ["l4", "a100", "t4"]},
        {"gpus": 2, "mig": {0: ["3g.20gb"]}},
    ],
    ids=str,
)
async def test_both_plugins_list_the_same_ids_on_the_same_numa_nodes(tmp_path, peer, options):
    with SimNode.create(tmp_path / "node", **options) as node:
        theirs = await devices_offered(node, their_plugin(peer, node), len(node.gpus))
        ours = await devices_offered(node, our_agent(node), len(node.gpus))
        assert set(theirs) == {gpu.uuid for gpu in node.gpus}
        assert ours == theirs


async def test_nvidias_plugin_finds_the_mig_devices(tmp_path, peer):
    with SimNode.create(tmp_path / "node", gpus=2, mig={1: ["3g.20gb", "1g.5gb"]}) as node:
        async with StandInKubelet(node.root) as kubelet:
            with their_plugin(peer, node, "mixed"):
                assert await kubelet.offered(1) == [node.gpus[0].uuid]
                for device in node.gpus[1].mig:
                    assert await kubelet.offered(1, f"nvidia.com/mig-{device.profile}") == [device.uuid]


async def test_nvidias_plugin_follows_the_bridges_and_hears_of_a_lost_gpu(tmp_path, peer):
    with SimNode.create(tmp_path / "node", gpus=4, links="pairs") as node:
        uuids = [gpu.uuid for gpu in node.gpus]
        async with StandInKubelet(node.root) as kubelet:
            with their_plugin(peer, node):
                await kubelet.offered(4)
                assert set((await kubelet.admit(2)).ids) in (set(uuids[:2]), set(uuids[2:]))
                node.lose_gpu(3)
                await kubelet.until(lambda: uuids[3] not in kubelet.healthy())
                assert sorted(kubelet.healthy()) == sorted(uuids[:3])
                assert kubelet.resources["nvidia.com/gpu"].open
