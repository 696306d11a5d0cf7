"""MIG changes under a real kubelet, scheduler, eviction API and admission policy."""

import pytest

from tests.e2e.harness.expectations import CONTROL_NODES, mig_nodes
from tests.e2e.harness.node import NAME
from tests.e2e.harness.token import patch, refusals
from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import UNPRIVILEGED, Workload

LABEL, CLIENT = "nvidia.com/mig.config", "nvidia.com/gpu.deploy.client"
BIG, MID, SMALL = (f"nvidia.com/mig-{profile}" for profile in ("3g.40gb", "2g.20gb", "1g.10gb"))
LAYOUTS = {
    "all-balanced": {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1},
    "finer": {"1g.10gb": 4, "3g.40gb": 1},
}
CONFIG = {
    "version": "v1",
    "mig-configs": {
        name: [{"devices": "all", "mig-enabled": True, "mig-devices": devices}]
        for name, devices in LAYOUTS.items()
    },
}
MONITOR = {
    "apiVersion": "apps/v1",
    "kind": "DaemonSet",
    "metadata": {"name": "monitor"},
    "spec": {
        "selector": {"matchLabels": {"app": "monitor"}},
        "template": {
            "metadata": {"labels": {"app": "monitor"}},
            "spec": {
                "nodeSelector": {CLIENT: "true"},
                "containers": [
                    {"name": "main", "image": "localhost/workload:lab", "securityContext": UNPRIVILEGED}
                ],
            },
        },
    },
}
BUDGET = {
    "apiVersion": "policy/v1",
    "kind": "PodDisruptionBudget",
    "metadata": {"name": "guard"},
    "spec": {"minAvailable": 1, "selector": {"matchLabels": {"guarded": "yes"}}},
}


@pytest.fixture
def monitor(node):
    """Gives the names of a third party's running pods."""
    node.label(f"{CLIENT}=true")
    node.create(MONITOR)

    def running():
        pods = node.get("pods", "--selector=app=monitor")["items"]
        return {pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running"}

    yield running
    node.kubectl("delete", "daemonsets,poddisruptionbudgets", "--all")


def await_state(node, state, words):
    def read():
        metadata = node.itself()["metadata"]
        return metadata["labels"].get(f"{LABEL}.state"), metadata["annotations"].get(
            "gpu-node-agent/mig-reason"
        )

    eventually(f"{state}: {words}", read, lambda seen: seen[0] == state and words in seen[1])


def find_device(sim, uuid):
    return next(
        (gpu, device) for gpu in sim.show()["gpus"] for device in gpu["mig"] if device["uuid"] == uuid
    )


def assert_sees_only_its_device(node, pod, gpu, device):
    own = mig_nodes(node, gpu, device)
    nodes = pod.probe()["nodes"]
    assert {path for path in nodes if path.startswith("/dev/nvidia")} == CONTROL_NODES | own
    assert {seen["open"] for seen in nodes.values()} <= {"ENXIO", "opened"}


def test_labels_change_the_layout_around_a_running_pod(node, sim, release, monitor):
    sim.create("--model=h100")
    settings = {"migStrategy": "mixed", "mig": {"evict": True}}
    agent = release.install(settings=settings, mig={"config": CONFIG}, rbac={"listPods": True})
    node.await_allocatable(8)
    first_monitor = eventually("the third party's pod", monitor)

    node.label(f"{LABEL}=all-balanced")
    await_state(node, "success", "all-balanced")
    assert not monitor() & first_monitor
    for resource, count in ((SMALL, 16), (MID, 8), (BIG, 8), ("nvidia.com/gpu", 0)):
        node.await_allocatable(count, resource)
    eventually("the third party's pod to come back", monitor)

    staying, guarded = Workload.create(node, 1, BIG), Workload.create(node, 1, MID)
    node.kubectl("label", "pod", guarded.name, "guarded=yes")
    node.create(BUDGET)
    staying.await_running()
    guarded.await_running()
    [uuid] = staying.gpus()
    gpu, device = find_device(sim, uuid)
    assert_sees_only_its_device(node, staying, gpu, device)
    container = staying.container()["containerID"]

    node.label(f"{LABEL}=finer")
    await_state(node, "pending", f"A disruption budget keeps default/{guarded.name} from being evicted.")
    assert "running" in guarded.container()["state"]
    node.kubectl("delete", "poddisruptionbudget", "guard")
    await_state(node, "success", "finer")
    node.await_allocatable(32, SMALL)
    assert find_device(sim, uuid)[1]["serial"] == device["serial"]
    assert staying.container()["containerID"] == container
    assert "running" in staying.container()["state"]

    node.await_label(CLIENT, "true")
    others = ({CLIENT: "false"}, {CLIENT: None}, {"nvidia.com/gpu.deploy.dcgm": "true"}, {LABEL: "other"})
    for refusal in refusals(agent, *(patch(NAME, {"metadata": {"labels": labels}}) for labels in others)):
        assert "own labels" in refusal
    refused = [
        entry for entry in agent.requests() if entry.get("responseStatus", {}).get("code") in (403, 422)
    ]
    assert all("dryRun" in entry["requestURI"] for entry in refused)
    assert agent.restarts() == 0
