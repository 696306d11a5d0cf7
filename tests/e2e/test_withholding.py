"""Withholding a GPU never harms the pod that has it, and lets no other pod in."""

import json
import os
import time

import pytest

from tests.e2e.harness.node import NAME
from tests.e2e.harness.release import NAMESPACE
from tests.e2e.harness.waiting import eventually
from tests.e2e.harness.workload import Workload, container

GPU, STATIC = "nvidia.com/gpu", "/run/static-pods"
PAUSE = "nvidia.com/gpu.deploy.device-plugin"
CONFIG = "nvidia.com/device-plugin.config"
RENAMED = {"version": "v1", "resources": {"gpus": [{"pattern": "*", "name": "nvidia.com/other"}]}}
CONFIGS = {"map": {"default": {"version": "v1"}, "renamed": RENAMED}}
# After this long the kubelet forgets a plugin that has hung up.
ENDPOINT_SECONDS = 330


def with_init_container(node):
    """A kubelet that starts wants the devices of a finished init container to be healthy."""
    warm = container("warm", command=["true"], limits={"nvidia.com/gpu": 1})
    return Workload.start(node, gpus=1, initContainers=[warm])


def lists_sent(node):
    """Read the log's file, since a kubelet that knows no pods serves no logs."""
    return node.sh(f"cat /var/log/pods/{NAMESPACE}_*/agent/*.log").count("Offering resource=nvidia.com/gpu ")


def test_a_pod_outlives_restarts_under_a_pause_an_exclusion_and_a_handover(node, sim, release):
    sim.create("--gpus=2")
    agent = release.install(config=CONFIGS)
    node.await_allocatable(2)
    pod = with_init_container(node)
    own = pod.gpus()
    ways = {
        "paused": (("label", f"{PAUSE}=false"), ("label", f"{PAUSE}-")),
        "excluded": (("annotate", "gpu-node-agent/exclude=all"), ("annotate", "gpu-node-agent/exclude-")),
        "handover": (("label", f"{CONFIG}=renamed"), ("label", f"{CONFIG}-")),
    }
    for code, (begin, end) in ways.items():
        node.kubectl(begin[0], "node", NAME, begin[1])
        agent.await_finding(code)
        node.await_allocatable(1)
        before = lists_sent(node)
        with node.kubelet_restarting():
            eventually("the agent's list", lambda n=before: lists_sent(node) > n)
        # The kubelet admits its pods in order, so by now it has admitted the first again.
        Workload.start(node, gpus=0).delete()
        assert pod.pod_status()["phase"] == "Running", code
        node.kubectl(end[0], "node", NAME, end[1])
        node.await_allocatable(2)

    node.label(f"{PAUSE}=false")
    node.await_allocatable(1)
    pod.kill()
    pod.await_running(restarts=1)
    assert pod.gpus() == own


@pytest.mark.skipif(not os.environ.get("FULL"), reason="set FULL=1, since this waits for over five minutes")
def test_a_container_restarts_after_a_long_pause(node, sim, release):
    sim.create("--gpus=2")
    release.install()
    node.await_allocatable(2)
    pod = with_init_container(node)
    node.label(f"{PAUSE}=false")
    time.sleep(ENDPOINT_SECONDS)
    pod.kill()
    pod.await_running(restarts=1)


def test_a_force_deleted_pods_gpu_waits_for_its_end_and_a_completed_pods_does_not(node, sim, release):
    sim.create("--gpus=1")
    agent = release.install(config=CONFIGS)
    node.await_allocatable(1)
    first = Workload.start(node, gpus=1, command=["sleep", "infinity"], terminationGracePeriodSeconds=600)
    pid = first.pid()
    eventually("the agent to know the holder", lambda: first.name in agent.cli("status"))
    node.run("kill", "-STOP", shim := node.run("ps", "-o", "ppid=", "-p", pid).strip())  # so that it runs on
    try:
        node.kubectl("delete", "pod", first.name, "--force", "--grace-period=0", "--wait=false")
        second = Workload.create(node, gpus=1)
        failed = eventually("a refusal", second.pod_status, lambda seen: seen["phase"] != "Pending")
        assert "still-held" in json.dumps(failed)
        node.await_allocatable(0)
    finally:
        node.sh(f"kill -CONT {shim}; kill -KILL {pid} || true")
    node.await_allocatable(1)

    job = Workload.create(
        node, gpus=1, command=["true"], restartPolicy="Never", automountServiceAccountToken=True
    )
    eventually("the job to complete", job.pod_status, lambda seen: seen["phase"] == "Succeeded")
    # Kubelets before 1.34 go on listing it, and then only this tells that it has ended.
    volumes = f"/var/lib/kubelet/pods/{node.get('pod', job.name)['metadata']['uid']}/volumes"
    eventually("its volumes to go", lambda: node.glob(f"{volumes}/*") and not node.glob(f"{volumes}/*/*"))
    node.label(f"{CONFIG}=renamed")
    node.await_allocatable(1, "nvidia.com/other")


def test_an_edited_static_pod_gets_its_gpu_once_its_predecessor_has_ended(node, sim, release):
    sim.create("--gpus=1")
    agent = release.install()
    node.await_allocatable(1)

    def run_edition(edition):
        # It ignores SIGTERM, and so keeps the GPU for its whole grace period.
        main = container("main", command=["sleep", "infinity"], env={"EDITION": edition}, limits={GPU: 1})
        spec = {"containers": [main], "terminationGracePeriodSeconds": 4}
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static"}, "spec": spec}
        node.run("tee", f"{STATIC}/.draft", stdin=json.dumps(manifest))
        node.run("mv", f"{STATIC}/.draft", f"{STATIC}/pod")

        def phase():
            mirror = node.get("pod", f"static-{NAME}")
            return mirror["spec"]["containers"][0]["env"][0]["value"] == edition and mirror["status"]["phase"]

        eventually(f"edition {edition} to run", phase, lambda seen: seen == "Running")
        eventually("the agent to know the holder", lambda: "static" in agent.cli("status"))

    try:
        run_edition("1")
        run_edition("2")
    finally:
        node.sh(f"rm -f {STATIC}/pod")
