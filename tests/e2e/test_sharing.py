"""Sharing, per-node configs and the handover, under a real kubelet and scheduler."""

import json
import re

import pytest

from tests.e2e.harness.expectations import assert_has_gpus
from tests.e2e.harness.node import NAME
from tests.e2e.harness.release import NAMESPACE
from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import UNPRIVILEGED, Workload

GPU, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"
LABEL, EXCLUDE = "nvidia.com/device-plugin.config", "gpu-node-agent/exclude"
# It ignores SIGTERM, and ends when told through /dev/shm.
HOLDER = {
    "image": "localhost/workload:lab",
    "command": ["sh", "-c", "until [ -e /dev/shm/end ]; do sleep 0.2; done"],
    "securityContext": UNPRIVILEGED,
    "resources": {"limits": {GPU: 1}},
}


def sharing(replicas, mode="timeSlicing", **rule):
    rules = [{"name": GPU, "replicas": replicas, **rule}]
    return {"version": "v1", "sharing": {mode: {"renameByDefault": True, "resources": rules}}}


def delete_by_force_with_grace(node, pod):
    """Deleted by force straight away, it would be killed within seconds. This way it keeps its grace."""
    node.kubectl("delete", "pod", pod.name, "--wait=false")
    killing = f"--field-selector=reason=Killing,involvedObject.name={pod.name}"
    eventually("the kubelet to stop it", lambda: node.get("events", killing)["items"])
    node.kubectl("delete", "pod", pod.name, "--force")


@pytest.fixture
def choose(node):
    """Sets the label that names the node's config."""
    yield lambda name: node.kubectl("label", "node", NAME, "--overwrite", f"{LABEL}={name}")
    node.kubectl("label", "node", NAME, f"{LABEL}-")
    node.kubectl("annotate", "node", NAME, f"{EXCLUDE}-")


@pytest.fixture
def usual_status_period(node):
    """The lab's kubelet reports every second, which would hide the handover's race."""
    path = node.state / "kubelet.yaml"
    before = path.read_text()
    path.write_text(re.sub(r"nodeStatusUpdateFrequency: .*\n", "", before))
    node.restart("kubelet")
    yield
    path.write_text(before)
    node.restart("kubelet")


def annotation(node, key):
    return node.itself()["metadata"]["annotations"].get(f"gpu-node-agent/{key}", "")


def containers(node):
    """The ID of each workload's container, if it runs."""
    statuses = (pod["status"].get("containerStatuses", [{}])[0] for pod in node.pods())
    return sorted(status["containerID"] for status in statuses if "running" in status.get("state", {}))


def test_ten_pods_share_one_gpu_and_no_change_of_config_disturbs_them(node, sim, release, choose):
    sim.create("--gpus=2")
    first, second = (gpu["uuid"] for gpu in sim.show()["gpus"])
    configs = {name: sharing(count, devices=[0]) for name, count in (("ten", 10), ("eight", 8))}
    bad = "sharing:\n  timeSlicing:\n    resources:\n      - {name: gpu, replicas: many}\n"
    agent = release.install(config={"map": configs | {"bad": bad}, "default": "ten"})
    node.await_allocatable(10, SHARED)
    node.await_allocatable(1)

    sharers = [Workload.create(node, 1, SHARED) for _ in range(10)]
    neighbour = Workload.create(node, 1)
    running = eventually("11 pods to run", lambda: containers(node), lambda seen: len(seen) == 11)
    assert_has_gpus(sharers[0], sim, 1)
    assert sharers[0].gpus() == {first}
    assert neighbour.gpus() == {second}
    expected = {(pod.name, first) for pod in sharers} | {(neighbour.name, second)}
    eventually(
        "status to name each holder",
        lambda: {(h["pod"] and h["pod"]["name"], h["device"]) for h in agent.status()["holders"]},
        expected.__eq__,
    )

    def await_available(count, resource):
        """The Node cannot tell, since it goes on counting each ID that a pod holds."""
        eventually("the offer", agent.status, lambda seen: seen["resources"][resource]["available"] == count)

    choose("eight")
    await_available(8, SHARED)
    edit = {"data": {"eight": json.dumps(sharing(4, devices=[0]))}}
    node.kubectl("patch", "configmap", "gpu-node-agent", "-n", NAMESPACE, "--patch", json.dumps(edit))
    # Any change to a pod makes the kubelet refresh its volumes, which otherwise takes a minute.
    node.kubectl("annotate", "pod", agent.name, "-n", NAMESPACE, "edited=yes")
    await_available(4, SHARED)
    eventually("the config's name", lambda: annotation(node, "config").startswith("eight@"))

    choose("bad")
    [*_, event] = eventually(
        "an Event", lambda: node.get("events", "-A", "--field-selector=reason=ConfigRefused")["items"]
    )
    assert "/available-configs/bad:4: " in event["message"]
    assert "should be a whole number" in event["message"]
    eventually("the Node to say why", lambda: "bad:4" in annotation(node, "config-refused"))

    node.kubectl("annotate", "node", NAME, f"{EXCLUDE}={second}")
    await_available(0, GPU)
    assert (node.allocatable(GPU), node.allocatable(SHARED)) == (1, 10)
    assert containers(node) == running
    assert agent.restarts() == 0

    node.kubectl("delete", "pod", neighbour.name, *(pod.name for pod in sharers), "--grace-period=1")
    node.await_allocatable(0)
    node.await_capacity(4, SHARED)


def test_a_deleted_pod_keeps_its_gpu_while_a_container_outlives_its_sandbox(node, sim, release, choose):
    sim.create("--gpus=2")
    agent = release.install(config={"map": {"default": "", "shared": sharing(2)}})
    pod = Workload.create(node, 1, containers=[HOLDER | {"name": "main"}], terminationGracePeriodSeconds=600)
    pod.await_running()
    pid = pod.pid()
    delete_by_force_with_grace(node, pod)
    ctr = ("ctr", "-n", "k8s.io")
    chosen = f'labels."io.kubernetes.pod.name"=={pod.name},labels."io.cri-containerd.kind"==sandbox'
    sandbox = node.run(*ctr, "containers", "list", "--quiet", chosen).strip()
    node.run(*ctr, "tasks", "kill", "--signal", "KILL", sandbox)
    eventually("the sandbox to end", lambda: sandbox not in node.run(*ctr, "tasks", "list", "--quiet"))
    try:
        agent.kill()  # so that all it knows is newer than that
        agent.await_running(restarts=1)
        choose("shared")
        assert eventually("the free GPU's replicas", lambda: node.allocatable(SHARED)) == 2
        assert f"held by pod default/{pod.name}" in str(agent.status()["findings"])
    finally:
        node.run("kill", "-KILL", pid)
    node.await_allocatable(4, SHARED)


def test_a_gpu_held_whole_is_shared_only_once_its_holder_ends(
    usual_status_period, node, sim, release, choose
):
    sim.create("--gpus=4")
    agent = release.install(config={"map": {"default": "", "shared": sharing(2)}})
    node.await_allocatable(4)
    plain = Workload.create(node, 1, containers=[HOLDER | {"name": "main"}], restartPolicy="Never")
    init = Workload.create(node, 0, initContainers=[HOLDER | {"name": "init"}])
    forced = Workload.create(
        node, 1, containers=[HOLDER | {"name": "main"}], terminationGracePeriodSeconds=600
    )
    plain.await_running()
    forced.await_running()
    eventually(
        "the init container to run", lambda: node.kubectl("exec", init.name, "-c", "init", "--", "true") == ""
    )
    forced_pid = forced.pid()
    delete_by_force_with_grace(node, forced)

    def await_holders(*pods):
        def waited_for():
            messages = " ".join(f["message"] for f in agent.status()["findings"] if f["code"] == "handover")
            return set(re.findall(r"held by pod default/([\w-]+)", messages))

        eventually("the handover to name its holders", waited_for, {pod.name for pod in pods}.__eq__)
        count = 2 * (4 - len(pods))
        eventually(
            f"{count} replicas",
            lambda: agent.status()["resources"].get(SHARED, {}).get("capacity"),
            lambda seen: seen == count,
        )

    choose("shared")
    await_holders(plain, init, forced)
    assert node.allocatable() == 3, "the free GPU changed over before the Node showed it as withheld"
    node.await_allocatable(2, SHARED)
    await_holders(plain, init, forced)

    node.run("kill", "-KILL", forced_pid)
    await_holders(plain, init)
    plain.exec("touch", "/dev/shm/end")  # the pod stays, as Completed
    await_holders(init)
    node.kubectl("exec", init.name, "-c", "init", "--", "touch", "/dev/shm/end")
    init.await_running()
    await_holders(init)  # the kubelet keeps the GPU for as long as the pod
    init.delete()
    await_holders()
    node.await_allocatable(8, SHARED)
