"""Choosing 8 of many replicas, beside NVIDIA's plugin if PEERS names a folder that has it."""

import json
import os
import random
import subprocess
from pathlib import Path
from statistics import median
from time import perf_counter

import anyio
import grpc

from agent.kubelet.wire import device_plugin_pb2 as wire
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import GPU
from tests.bench.result import Result
from tests.bench.rig import bare_node
from tests.peers.programs import run_peer
from tests.process.sharing.support import sharing

GPUS, SIZE, ROUNDS = 8, 8, 100
FEW, MANY = 800, 8000
THEIRS = "nvidia-device-plugin"


async def measure():
    ours = {}
    for count in (FEW, MANY):
        async with bare_node(GPUS) as (node, kubelet):
            (config := node.root.parent / "config.json").write_text(
                json.dumps(sharing(count // GPUS, name=GPU))
            )
            async with AgentProcess(node.root, f"--config-file={config}") as agent:
                await agent.url()
                samples = await _choices(kubelet, count)
            ours[count] = median(samples)
            yield Result(f"Choosing {SIZE} of {count:,} replicas", samples, "ms")

            if os.environ.get("PEERS") and Path(os.environ["PEERS"], THEIRS).exists():  # noqa: ASYNC240
                await kubelet.hang_up()
                options = (f"--config-file={config}", f"--driver-root-ctr-path={node.path(node.driver_root)}")
                with run_peer(node, THEIRS, *options, log=subprocess.DEVNULL):
                    theirs = await _choices(kubelet, count)
                yield Result("  NVIDIA's plugin", theirs, "ms")
                yield Result("  ours against theirs", [ours[count] / median(theirs)], "x", 0.5)
    yield Result(f"{MANY:,} replicas against {FEW}", [ours[MANY] / ours[FEW]], "x", 10)


async def _choices(kubelet, count):
    ids = await kubelet.offered(count)
    random.Random(0).shuffle(ids)  # the kubelet's come from a hash set
    return await anyio.to_thread.run_sync(_ask, kubelet.resources[GPU].socket, ids)


def _ask(socket, ids):
    question = wire.Questions(containers=[{"available": ids, "size": SIZE}]).SerializeToString()
    samples = []
    with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")]) as channel:
        path = "/v1beta1.DevicePlugin/GetPreferredAllocation"
        prefer = channel.unary_unary(path, None, wire.Preferences.FromString)
        for _ in range(ROUNDS):
            began = perf_counter()
            chosen = prefer(question).containers[0].ids
            samples.append(1000 * (perf_counter() - began))
            assert len({id_.partition("::")[0] for id_ in chosen}) == SIZE
    return samples
