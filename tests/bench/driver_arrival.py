"""From the last file of a driver container until the kubelet has the GPUs."""

import random
from time import perf_counter

import anyio

from agent.sim.demo.process import AgentProcess
from tests.bench.result import Result
from tests.bench.rig import bare_node

RUNS = 5


async def measure():
    samples = []
    for _ in range(RUNS):
        async with (
            bare_node(platform="openshift", installed=False) as (node, kubelet),
            AgentProcess(node.root) as agent,
        ):
            await agent.status(lambda report: report["driver_state"] == "waiting")
            await anyio.sleep(random.uniform(0, 0.5))  # at any phase of the agent's polling
            node.install_driver()
            began = perf_counter()
            await kubelet.offered(8)
            samples.append(perf_counter() - began)
    yield Result("Driver appears to GPUs offered, 8 GPUs", samples, "s", target=1)
