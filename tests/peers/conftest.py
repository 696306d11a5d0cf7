"""NVIDIA's own programs, unmodified, on the simulator. PEERS names the folder that holds them."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

# These programs have fixed paths, so each gets a mount namespace in which those lead into the node.
ENTER_NODE = """
root=$1; shift
mount --bind "$root/proc/driver" /proc/driver
mount --bind "$root/sys/bus/pci/devices" /sys/bus/pci/devices
mount --bind "$root/var/lib" /var/lib
exec "$@"
"""


@pytest.fixture
def peer():
    """Run one of the programs on a node, for as long as the `with` lasts."""
    if not os.environ.get("PEERS"):
        pytest.skip("set PEERS to a folder with nvidia-device-plugin and gpu-feature-discovery")

    @contextmanager
    def run(node, program, *options):
        namespace = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER_NODE, "sh", node.root]
        command = [*namespace, Path(os.environ["PEERS"], program), *options]
        environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": node.path(node.library_dir)}
        with subprocess.Popen(command, env=environment) as process:
            try:
                yield process
            finally:
                process.kill()

    return run
