"""The agent does for a fresh node what NVIDIA's runtime did unasked, unless it is told not to."""

import pytest

from tests.e2e.harness.expectations import assert_serves_gpus


def boot_without_uvm_or_nodes(sim, platform="ubuntu"):
    sim.create(f"--platform={platform}", "--no-driver")
    sim("driver", "install", "--no-uvm", "--no-nodes")


def uvm_is_loaded(node):
    return "nvidia-uvm" in node.run("cat", "/proc/devices")


@pytest.mark.parametrize("platform", ["ubuntu", "openshift"])
def test_module_nodes_and_links_are_made(node, sim, release, platform):
    boot_without_uvm_or_nodes(sim, platform)
    assert not uvm_is_loaded(node)

    pod = assert_serves_gpus(release.install(), sim)

    assert uvm_is_loaded(node)
    numbers = [seen["numbers"] for path, seen in pod.probe()["nodes"].items() if "nvidia" in path]
    links = [f"/dev/char/{each}" for each in numbers]
    assert node.run("stat", "--dereference", "--format=%Hr:%Lr", *links).split() == numbers


def test_node_is_left_alone_when_preparation_is_off(node, sim, release):
    boot_without_uvm_or_nodes(sim)
    agent = release.install(settings={"driver": {"prepareNode": False}})

    agent.await_finding("uvm-missing")
    assert not uvm_is_loaded(node)
    assert node.glob("/dev/nvidia*") == node.glob("/dev/char/*") == []
    assert node.allocatable() == 0

    sim("driver", "install")
    assert_serves_gpus(agent, sim)
    assert node.glob("/dev/char/*") == []
