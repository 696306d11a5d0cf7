"""The validator in its real pod, and `helm test`."""

import pytest

from tests.e2e.harness.node import NAME
from tests.e2e.harness.shell import CommandError
from tests.e2e.harness.waiting import eventually

REACHABLE_FROM_PODS = "--extras=persistenced"
RAN = "Device 0 (NVIDIA A100-SXM4-40GB) ran the kernel correctly."


def test_describe_node_shows_the_fix_and_helm_test_tells_good_from_bad(node, sim, release):
    sim.create("--gpus=2", "--platform=driver-container", REACHABLE_FROM_PODS)
    sim("fault", "fail", "SYSTEM_NOT_READY", "--call=cuInit", "--gpu=0")
    agent = release.install()
    node.await_condition("CudaFailed", "GPUValidated")
    node.await_allocatable(1)
    conditions, _, events = node.kubectl("describe", "node", NAME).partition("Events:")
    assert "Fix: Start nvidia-fabricmanager" in conditions
    assert "CudaFailed" in events
    eventually("GPU 1 to pass", lambda: agent.status()["checks"][-1]["outcome"] == "passed")
    assert RAN in release.test()

    sim("fault", "miscompute", "1")
    with pytest.raises(CommandError, match="1 of 64 numbers wrong"):
        release.test()


def test_helm_test_uses_a_claim_where_there_is_only_dra(node, sim, release):
    sim.create("--gpus=1", REACHABLE_FROM_PODS)
    release.install(settings={"dra": {"enabled": True}, "devicePlugin": {"enabled": False}}).await_ready()
    assert RAN in release.test()
