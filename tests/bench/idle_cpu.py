"""CPU time of agent and worker while nothing happens."""

from time import perf_counter

import anyio

from tests.bench.result import Result
from tests.bench.rig import proc_directories, served_node

SECONDS = 20  # a multiple of each of the agent's periods
TICKS_PER_SECOND = 100


async def measure():
    async with served_node() as (node, _, agent):
        await anyio.sleep(1)
        directories = proc_directories(node, agent)
        began, before = perf_counter(), sum(map(_cpu_seconds, directories))
        await anyio.sleep(SECONDS)
        share = (sum(map(_cpu_seconds, directories)) - before) / (perf_counter() - began)
    yield Result("Idle CPU of agent and worker, of one core", [100 * share], "%")


def _cpu_seconds(directory):
    user, system = (directory / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / TICKS_PER_SECOND
