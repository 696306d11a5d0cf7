"""mig-parted's `assert` judges what `gpu-agent mig apply` makes of mig-parted's own example files."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

from agent.sim.demo.process import clean_environment
from agent.sim.node import SimNode
from tests.unit.mig.tables import PCI_IDS, PROFILES

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def examples(peer):
    folder = Path(os.environ["PEERS"], "mig-parted-examples")
    if not folder.is_dir():
        pytest.skip(
            f"copy mig-parted's examples/*.yaml and deployments/systemd/config-default.yaml to {folder}"
        )
    return folder


def is_for(model, entries):
    """A file has configs for every model. This model's match it, and name only profiles that it has."""
    pci_id = f"0x{PCI_IDS[model]:08X}"
    matching = [entry for entry in entries if pci_id in entry.get("device-filter", pci_id)]
    names = {name for entry in matching for name in entry.get("mig-devices") or ()}
    return matching and names <= {profile.name for profile in PROFILES[model]}


@pytest.fixture
def apply_and_assert(tmp_path, mig_parted):
    def run(text, models, wanted=lambda entries: True):
        """The names of the configs that were applied."""
        (file := tmp_path / "config.yaml").write_text(text)
        names = [name for name, entries in yaml.safe_load(text)["mig-configs"].items() if wanted(entries)]
        with SimNode.create(tmp_path / "node", model=models, gpus=len(models)) as node:
            for name in reversed(names):  # the first is all-disabled, which a new node has already
                assert mig_parted(node, "assert", "-f", file, "-c", name).returncode == 1, name
                words = ["mig", "apply", "-f", file, name, "--host-root", node.root]
                subprocess.run([sys.executable, "-m", "agent", *words], env=clean_environment(), check=True)
                verdict = mig_parted(node, "assert", "-f", file, "-c", name)
                assert verdict.returncode == 0, (name, verdict.stderr)
        return names

    return run


def test_it_accepts_the_examples_that_treat_all_gpus_alike(examples, apply_and_assert):
    text = (examples / "config.yaml").read_text()
    assert "all-balanced" in apply_and_assert(text, ["a100"], lambda entries: len(entries) == 1)


def test_it_accepts_the_example_that_lists_eight_gpus(examples, apply_and_assert):
    text = (examples / "config.yaml").read_text()
    assert apply_and_assert(text, ["a100"] * 8, lambda entries: len(entries) > 1) == ["custom-config"]


def test_it_accepts_the_examples_for_a_dgx_station(examples, apply_and_assert):
    # An H100 has the profiles of the station's A100s of 80 GB, and a T4 stands in for its display card.
    text = (examples / "dgx-station-80gb-config.yaml").read_text()
    text = text.replace("0x20B210DE", "0x233010DE").replace("0x1FB010DE", "0x1EB810DE")
    assert "balanced-k8s-dgx-station-80" in apply_and_assert(text, ["h100", "h100", "h100", "t4", "h100"])


@pytest.mark.parametrize("model", ["a30", "a100", "h100"])
def test_it_accepts_its_default_configs(examples, apply_and_assert, model):
    text = (examples / "config-default.yaml").read_text()
    assert "all-balanced" in apply_and_assert(text, [model], partial(is_for, model))
