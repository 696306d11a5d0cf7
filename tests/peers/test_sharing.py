"""Configs of the kinds that NVIDIA's README shows give the same resources and labels under both."""

import json
import subprocess
import sys

import pytest
import yaml

from agent.sim.demo.process import AgentProcess, clean_environment
from agent.sim.kubelet import GPU, StandInKubelet
from agent.sim.node import SimNode
from tests.process.sharing.support import SHARED, renamed, sharing

PLUGIN = {"passDeviceSpecs": False, "deviceListStrategy": "envvar", "deviceIDStrategy": "uuid"}
SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
SPLIT = {1: ["1g.5gb", "1g.5gb", "3g.20gb"]}


def flags(strategy):
    given = {"migStrategy": strategy, "failOnInitError": True, "nvidiaDriverRoot": "/", "plugin": PLUGIN}
    return {"version": "v1", "flags": given}


# A config, the MIG layout of two A100s, and how many IDs each resource has.
CASES = {
    "flags": (flags("none"), {}, {GPU: 2}),
    "mixed": (flags("mixed"), SPLIT, {GPU: 1, SMALL: 2, LARGE: 1}),
    "sliced": (sharing(10, name=GPU), {}, {GPU: 20}),
    "sliced-renamed": (renamed(10, name=GPU), {}, {SHARED: 20}),
    "sliced-one-each": (sharing(10, name=GPU, block={"failRequestsGreaterThanOne": True}), {}, {GPU: 20}),
    "sliced-mig": (flags("mixed") | sharing(3, name=SMALL), SPLIT, {GPU: 1, SMALL: 6, LARGE: 1}),
    "sliced-single": (flags("single") | sharing(3, name=GPU), {0: ["3g.20gb"], 1: ["3g.20gb"]}, {GPU: 6}),
    "mps": (sharing(10, "mps", name=GPU), {}, {GPU: 20}),
    "mps-renamed": (renamed(10, "mps", name=GPU), {}, {SHARED: 20}),
}


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    config, mig, counts = CASES[request.param]
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with SimNode.create(tmp_path / "node", gpus=2, mig=mig) as node:
        yield node, f"--config-file={path}", counts


async def offered(kubelet, counts):
    ids = {name: sorted(await kubelet.offered(count, name)) for name, count in counts.items()}
    assert kubelet.resources.keys() == counts.keys()
    return ids


async def test_both_plugins_offer_the_same_ids_under_the_same_names(case, peer, tmp_path):
    node, config, counts = case
    # NVIDIA's plugin serves MPS once this program answers. Its daemon is another component.
    (control := tmp_path / "nvidia-cuda-mps-control").write_text("#!/bin/sh\necho 10.0\n")
    control.chmod(0o755)
    options = (config, f"--driver-root-ctr-path={node.path(node.driver_root)}", "--mps-root=/run/nvidia/mps")
    async with StandInKubelet(node.root) as kubelet:
        with peer(node, "nvidia-device-plugin", *options, programs=tmp_path):
            theirs = await offered(kubelet, counts)
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, config):
        assert await offered(kubelet, counts) == theirs


def test_both_give_the_same_labels(case, peer, tmp_path):
    node, config, _ = case
    options = (
        *("--oneshot", "--no-timestamp", "--use-node-feature-api=false", f"--output-file={tmp_path}/labels"),
        f"--machine-type-file={node.path('/sys/class/dmi/id/product_name')}",
    )
    with peer(node, "gpu-feature-discovery", config, *options) as process:
        assert process.wait() == 0
    theirs = dict(line.split("=") for line in (tmp_path / "labels").read_text().splitlines())
    command = [sys.executable, "-m", "agent", "labels", "--json", config, f"--set=hostRoot={node.root}"]
    ours = json.loads(subprocess.check_output(command, env=clean_environment()))
    assert {key: ours.get(key) for key in theirs} == theirs
