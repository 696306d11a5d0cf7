"""The values that the agent's labels are held to are those of NVIDIA's own program."""

import pytest

from agent.sim.node import SimNode
from tests.process.node.nvidia_labels import CASES, STRATEGIES


@pytest.mark.parametrize("name", CASES)
def test_nvidias_feature_discovery_writes_the_recorded_labels(tmp_path, peer, name):
    output = tmp_path / "labels"
    with SimNode.create(tmp_path / "node", **CASES[name].node) as node:
        for strategy in STRATEGIES:
            flags = (
                *("--oneshot", "--no-timestamp", "--use-node-feature-api=false"),
                f"--machine-type-file={node.path('/sys/class/dmi/id/product_name')}",
                f"--mig-strategy={strategy}",
                f"--output-file={output}",
            )
            with peer(node, "gpu-feature-discovery", *flags) as run:
                assert run.wait() == 0
            assert dict(line.split("=") for line in output.read_text().splitlines()) == CASES[name].labels(
                strategy
            )
