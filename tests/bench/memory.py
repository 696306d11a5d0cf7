"""Proportional set size, once the agent has served a pod and a status request."""

import re

from tests.bench.result import Result
from tests.bench.rig import proc_directories, served_node


async def measure():
    async with served_node() as (node, kubelet, agent):
        await kubelet.admit(2)
        await agent.status()
        sizes = [_pss_mib(directory) for directory in proc_directories(node, agent)]
    yield Result("PSS of agent and worker", [sum(sizes)], "MiB", target=75)
    yield Result("  of which the worker", [sum(sizes[1:])], "MiB")


def _pss_mib(directory):
    return (
        int(re.search(r"^Pss: +(\d+) kB", (directory / "smaps_rollup").read_text(), re.MULTILINE)[1]) / 1024
    )
