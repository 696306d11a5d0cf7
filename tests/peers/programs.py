"""Runs NVIDIA's own programs, unmodified, on a simulated node. PEERS names the folder that holds them."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

# These programs have fixed paths, so each gets a mount namespace in which those lead into the node.
ENTER_NODE = """
root=$1; shift
mount --bind "$root/proc/driver" /proc/driver
mount --bind "$root/sys/bus/pci/devices" /sys/bus/pci/devices
mount --bind "$root/var/lib" /var/lib
exec "$@"
"""


@contextmanager
def run_peer(node, program, *options, programs=None, log=None):
    """It runs for as long as the `with` lasts. The folder `programs` comes first in its PATH."""
    namespace = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER_NODE, "sh", node.root]
    command = [*namespace, Path(os.environ["PEERS"], program), *options]
    path = f"{programs}:{os.environ['PATH']}" if programs else os.environ["PATH"]
    environment = {"PATH": path, "LD_LIBRARY_PATH": node.path(node.library_dir)}
    with subprocess.Popen(command, env=environment, stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()
