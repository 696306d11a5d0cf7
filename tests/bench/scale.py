"""What ten times the devices, pods and claims cost: the agent's CPU time for each thing it does, and its memory."""

import json

from functools import partial
from statistics import median
from urllib.request import ProxyHandler, build_opener

import anyio

from agent.sim.apiserver import StandInApiServer
from agent.sim.kubelet import GPU
from tests.bench.processes import cpu_seconds, pss_mib
from tests.bench.result import Result
from tests.bench.rig import agent_on, bare_node, pids_of
from tests.process.sharing.support import sharing

GPUS, USUAL, FACTOR = 8, 48, 10
ROUNDS = 5
_direct = build_opener(ProxyHandler({}))


async def measure():
    for what, costs in (("replicas and pods", _with_pods),):
        few, many = await costs(USUAL), await costs(USUAL * FACTOR)
        for name in few:
            unit = "MiB" if name == "PSS" else "ms"
            figures = f"{many[name]:,.1f} against {few[name]:,.1f} {unit}"
            yield Result(f"{FACTOR} times {USUAL} {what}: {name} ({figures})", [many[name] / few[name]], "x", FACTOR)


async def _with_pods(count):
    """Every replica has a pod, and every pod a process on its GPU."""
    async with bare_node(GPUS) as (node, kubelet), StandInApiServer(node.root.parent) as api:
        (config := node.root.parent / "config.json").write_text(json.dumps(sharing(count // GPUS, name=GPU)))
        start = partial(agent_on, node, f"--config-file={config}", env=api.env)
        async with start():
            for id_ in await kubelet.offered(count):
                pod = await kubelet.admit(1, ids=[id_])
                index = next(gpu.index for gpu in node.gpus if id_.startswith(gpu.uuid))
                node.add_process(index, utilisation=1, pod=pod.uid)

        async def replace_a_pod(agent):
            kubelet.end(kubelet.admitted[0])
            pod = await kubelet.admit(1)
            await anyio.sleep(0.6)  # for all that follows from it
            return pod

        async with start() as agent:
            await kubelet.offered(count)
            await agent.metrics(lambda scrape: len(scrape.values("gpu_agent_pod_memory_used_bytes")) == count)
            return await _costs(agent, {"replacing a pod": replace_a_pod})


async def _costs(agent, actions):
    pids, url = pids_of(agent), await agent.url()
    costs = {"a restart": 1000 * cpu_seconds(pids)}

    async def get(path, _):
        await anyio.to_thread.run_sync(lambda: _direct.open(url + path).read())

    for name, action in ({"a scrape": partial(get, "/metrics"), "a status": partial(get, "/status")} | actions).items():
        samples = []
        for _ in range(ROUNDS):
            before = cpu_seconds(pids)
            await action(agent)
            samples.append(1000 * (cpu_seconds(pids) - before))
        costs[name] = median(samples)
    return costs | {"PSS": pss_mib(pids)}
