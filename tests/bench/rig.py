"""A simulated node with a stand-in kubelet, and the agent's processes on it."""

import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from agent.sim.apiserver import StandInApiServer
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet
from agent.sim.node import SimNode

AS_IN_THE_IMAGE = {"SSL_CERT_FILE": "/dev/null", "MALLOC_MMAP_THRESHOLD_": "131072"}


@asynccontextmanager
async def bare_node(gpus=8, **options):
    with (
        tempfile.TemporaryDirectory(prefix="gpu-bench-") as scratch,
        SimNode.create(Path(scratch, "node"), model="h100", gpus=gpus, **options) as node,
    ):
        async with StandInKubelet(node.root) as kubelet:
            yield node, kubelet


@asynccontextmanager
async def served_node(gpus=8, env=None, **options):
    async with (
        bare_node(gpus, **options) as (node, kubelet),
        StandInApiServer(node.root.parent) as api,
        AgentProcess(node.root, env=api.env | AS_IN_THE_IMAGE | (env or {})) as agent,
    ):
        await kubelet.offered(gpus)
        await agent.url()
        yield node, kubelet, agent


def proc_directories(node, agent):
    """Of the agent and of its NVML worker."""
    return [Path("/proc", str(pid)) for pid in (agent.process.pid, *node.clients())]
