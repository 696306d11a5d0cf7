"""From starting the process until the kubelet has its registration and its GPUs."""

from time import perf_counter

from agent.sim.apiserver import StandInApiServer
from agent.sim.demo.process import AgentProcess
from tests.bench.result import Result
from tests.bench.rig import AS_IN_THE_IMAGE, bare_node

RUNS = 7


async def measure():
    samples = []
    async with bare_node() as (node, kubelet), StandInApiServer(node.root.parent) as api:
        for _ in range(RUNS):
            began = perf_counter()
            async with AgentProcess(node.root, env=api.env | AS_IN_THE_IMAGE):
                await kubelet.offered(8)
                samples.append(perf_counter() - began)
            await kubelet.until(lambda: not kubelet.healthy())
    yield Result("Process start to registered, 8 GPUs", samples, "s", target=1)
