"""GetPreferredAllocation and then Allocate, as the kubelet calls them for one container.

The client is grpcio's, in C. A pure Python one would cost as much as the agent does.
"""

from statistics import median
from time import perf_counter

import anyio
import grpc

from agent.kubelet.wire import device_plugin_pb2 as wire
from agent.sim.kubelet import GPU
from tests.bench.result import Result
from tests.bench.rig import served_node

ROUNDS = 50
TARGET_MS = {8: 2, 16: 10}
STRATEGIES = {"plain": "plain", "CDI": "cdi-cri,cdi-annotations"}


async def measure():
    for gpus, target in TARGET_MS.items():
        for label, strategies in STRATEGIES.items():
            async with served_node(gpus, {"DEVICE_LIST_STRATEGY": strategies}) as (_, kubelet, _):
                socket, ids = kubelet.resources[GPU].socket, kubelet.healthy()
                by_size = await anyio.to_thread.run_sync(_admit_each_size, socket, ids)
            name = f"Admission, {gpus} GPUs free, {label}"
            slowest = max(by_size, key=lambda size: median(by_size[size]))
            yield Result(f"{name}, all sizes", [n for ns in by_size.values() for n in ns], "ms", target)
            yield Result(f"  the slowest size, {slowest}", by_size[slowest], "ms", target)


def _admit_each_size(socket, ids):
    by_size = {size: [] for size in range(1, len(ids) + 1)}
    with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")]) as channel:

        def method(name, request, reply):
            path = f"/v1beta1.DevicePlugin/{name}"
            return channel.unary_unary(path, request.SerializeToString, reply.FromString)

        prefer = method("GetPreferredAllocation", wire.Questions, wire.Preferences)
        allocate = method("Allocate", wire.Requests, wire.Grants)
        for _ in range(ROUNDS):
            for size, samples in by_size.items():
                question = wire.Questions(containers=[{"available": ids, "size": size}])
                began = perf_counter()
                chosen = prefer(question).containers[0]
                allocate(wire.Requests(containers=[chosen]))
                samples.append(1000 * (perf_counter() - began))
                assert len(chosen.ids) == size
    return by_size
