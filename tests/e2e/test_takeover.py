"""Pods outlive a switch from NVIDIA's device plugin to the agent, and back. The real one needs PEERS."""

import json
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import Workload
from tests.e2e.test_nvidia_runtime import PEERS, REAL, gpu_nodes, make_default, needs_peers
from tests.process.other_plugin import KIND, SPEC

DIRECTORY = "/var/lib/kubelet/device-plugins"


def stand_in(node, gpus):
    devices = [
        {"name": gpu["uuid"], "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{gpu['minor']}"}]}}
        for gpu in gpus
    ]
    node.write(SPEC, json.dumps({"cdiVersion": "0.5.0", "kind": KIND, "devices": devices}))
    return f"{sys.executable} -m tests.process.other_plugin {DIRECTORY} {' '.join(g['uuid'] for g in gpus)}"


def real_with_cdi(node, _):
    # The last hook covers a file in the container's own /proc, which only a real kernel module makes.
    return (
        f"{PEERS}/nvidia-device-plugin --driver-root-ctr-path=/ --device-list-strategy=cdi-cri"
        f" --device-id-strategy=index --nvidia-cdi-hook-path={PEERS}/nvidia-cdi-hook"
        " --cdi-disable-hooks=disable-device-node-modification"
    )


def real_with_the_toolkit(node, _):
    make_default(node, REAL, driver_root="/")
    return f"{PEERS}/nvidia-device-plugin --driver-root-ctr-path=/ --pass-device-specs"


@contextmanager
def running(node, command):
    pid = node.sh(f"setsid {command} </dev/null &>>{node.state}/log/other-plugin & echo $!").strip()
    try:
        yield
    finally:
        node.run("kill", pid)


@pytest.mark.parametrize(
    "their_plugin",
    [stand_in, *(pytest.param(real, marks=needs_peers) for real in (real_with_cdi, real_with_the_toolkit))],
)
def test_pods_outlive_the_switch_and_the_way_back(node, sim, release, their_plugin):
    sim.create("--gpus=4")
    command = their_plugin(node, sim.show()["gpus"])
    held = {}

    def admit():
        pod = Workload.start(node, gpus=1)
        [held[pod]] = gpu_nodes(pod.probe())
        return pod

    def restart(pod):
        pod.kill()
        pod.await_running(restarts=1)
        inside = pod.probe()
        assert gpu_nodes(inside) == {held[pod]}
        return inside

    with ExitStack() as theirs:
        theirs.enter_context(running(node, command))
        node.await_allocatable(4)
        first, second = admit(), admit()
        agent = release.install(settings={"kubelet": {"takeoverDelay": 1}})
        node.await_condition("OtherPluginServes")
        assert node.glob(f"{DIRECTORY}/gpu-node-agent*") == []

        theirs.close()
        node.await_condition("Serving")
        node.await_allocatable(4)
        assert {holder["pod"]["name"] for holder in agent.status()["holders"]} == {first.name, second.name}
        ours = admit()
        assert ours.gpus()
        assert "GPU_INJECTED_BY" not in restart(first)["env"]
        if their_plugin is real_with_the_toolkit:
            agent.await_finding("pods-need-nvidia-stack")
        else:
            node.run("rm", SPEC)
            eventually("a spec in place of NVIDIA's", lambda: node.glob(SPEC))
            assert all("error" not in found for found in restart(second)["libraries"].values())

        theirs.enter_context(running(node, their_plugin(node, sim.show()["gpus"])))
        eventually("the agent to stand back", agent.logs, lambda log: "Handed back" in log)
        release.uninstall()
        node.await_allocatable(4)
        assert "ALLOCATED_GPU_UUIDS" not in admit().probe()["env"]
        restart(ours)

    assert len(set(held.values())) == 4
    assert all(pod.is_ready() for pod in held)
