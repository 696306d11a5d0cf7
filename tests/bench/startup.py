"""From starting the process until the kubelet has its registration and its GPUs."""

from time import perf_counter

from agent.sim.demo.process import AgentProcess
from tests.bench.result import Result
from tests.bench.rig import bare_node

RUNS = 7


async def measure():
    samples = []
    async with bare_node() as (node, kubelet):
        for _ in range(RUNS):
            began = perf_counter()
            async with AgentProcess(node.root):
                await kubelet.offered(8)
                samples.append(perf_counter() - began)
            await kubelet.until(lambda: not kubelet.healthy())
    yield Result("Process start to registered, 8 GPUs", samples, "s", target=1)
