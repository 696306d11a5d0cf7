"""NVIDIA's own programs, unmodified, on the simulator. PEERS names the folder that holds them."""

import os

import pytest

from tests.peers.programs import run_peer


@pytest.fixture
def peer():
    """Run one of the programs on a node, for as long as the `with` lasts."""
    if not os.environ.get("PEERS"):
        pytest.skip("set PEERS to a folder with nvidia-device-plugin and gpu-feature-discovery")
    return run_peer
