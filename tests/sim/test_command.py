"""`gpu-agent sim`."""

import json

import pytest

from agent.cli import main
from agent.sim.node import SimNode


@pytest.fixture
def sim(tmp_path, capsys):
    root = tmp_path / "node"

    def run(line, expect=0):
        action, *rest = line.split()
        assert main(["sim", action, str(root), *rest]) == expect
        printed = capsys.readouterr()
        return printed.err if expect else printed.out

    run.root = root
    yield run
    SimNode(root).destroy()


def test_a_node_is_made_changed_and_destroyed(sim):
    created = sim("create --model t4,A100 --platform gke --no-driver --mig 1=3g.20gb,1g.5gb")
    assert f"GPU_AGENT_HOST_ROOT={sim.root} gpu-agent doctor" in created
    assert "MIG on: 3g.20gb, 1g.5gb" in created
    assert "565.77, without nvidia-uvm" in sim("driver install 565.77 --no-uvm")
    assert "no instances" in sim("mig 1 on")
    sim("fault lose 0")
    assert "nvmlDeviceGetName for GPU 1 returns 3" in sim(
        "fault fail not_supported --gpu 1 --call nvmlDeviceGetName"
    )

    report = json.loads(sim("show --json"))
    assert report["library_dir"] == "/home/kubernetes/bin/nvidia/lib64"
    assert report["module"] == {"version": "565.77", "uvm_major": None}
    assert [(gpu["model"], gpu["lost"], gpu["mig"]) for gpu in report["gpus"]] == [
        ("t4", True, None),
        ("a100", False, []),
    ]

    assert sim("fault clear").split() == ["Faults", "none"]
    assert "MIG off" in sim("mig 1 off")
    assert "not loaded" in sim("driver unload")
    sim("destroy")
    assert not sim.root.exists()
    assert "not a simulated node" in sim("destroy", expect=2)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--model h10", "Did you mean h100?"),
        ("--platform openshfit", "Did you mean openshift?"),
        ("--gpus 17", "0 to 16 GPUs"),
        ("--model t4,l4 --gpus 3", "2 models are listed for 3 GPUs"),
        ("--model t4 --links nvswitch", "NVSwitch needs"),
        ("--gpus 1 --links pairs", "bridge needs"),
        ("--driver ../550", "no driver version"),
        ("--extras gsd", "Choose from gds"),
        ("--mig 3g.20gb", "such as 0=3g.20gb"),
        ("--mig 8=on", "no GPU 8"),
        ("--model h100 --clique 1", "no clique"),
    ],
)
def test_a_bad_option_is_explained_before_anything_is_made(sim, options, complaint):
    assert complaint in sim(f"create {options}", expect=2)
    assert not sim.root.exists()
