import pytest

from agent.sim.node import SimNode

CLIQUE = "7b968a6d-c8aa-45e1-9e70-e1e51be99c31.1"


@pytest.mark.parametrize(
    ("options", "strategy", "expected"),
    [
        (
            {"model": "t4", "gpus": 1, "driver": "595.91.07"},
            "none",
            {
                "gpu.product": "Tesla-T4",
                "gpu.memory": "15360",
                "gpu.mode": "compute",
                "cuda.runtime-version.full": "13.2",
                "mig.capable": "false",
                "vgpu.present": "false",
            },
        ),
        ({"model": "h100", "clique": CLIQUE}, "none", {"gpu.clique": CLIQUE, "gpu.family": "hopper"}),
        (
            {"gpus": 1, "mig": {0: ["1g.5gb"] * 7}},
            "single",
            {"gpu.product": "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "gpu.count": "7", "gpu.memory": "4864"},
        ),
        (
            {"model": "h100", "mig": {2: ["3g.40gb", "1g.20gb", "1g.10gb+me"]}},
            "mixed",
            {"mig-3g.40gb.multiprocessors": "60", "mig-1g.20gb.count": "1", "mig-1g.10gb.me.count": "1"},
        ),
    ],
)
def test_nvidias_feature_discovery_recognises_the_node(tmp_path, peer, options, strategy, expected):
    output = tmp_path / "labels"
    flags = (
        "--oneshot",
        "--use-node-feature-api=false",
        f"--mig-strategy={strategy}",
        f"--output-file={output}",
    )
    with (
        SimNode.create(tmp_path / "node", **options) as node,
        peer(node, "gpu-feature-discovery", *flags) as run,
    ):
        assert run.wait() == 0
    labels = dict(line.removeprefix("nvidia.com/").split("=") for line in output.read_text().splitlines())
    assert {key: labels.get(key) for key in expected} == expected
