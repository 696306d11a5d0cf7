"""A file has three paths. The agent's own view is a `pathlib.Path`; these are the other two."""

import posixpath
from typing import NewType

HostPath = NewType("HostPath", str)
"""Where the node, and so the container runtime, finds a file."""

ContainerPath = NewType("ContainerPath", str)
"""Where a workload sees it."""

HOST_TOP = HostPath("/")
STATE_DIR = HostPath("/var/lib/gpu-node-agent")
RUN_DIR = HostPath("/run/gpu-node-agent")
AGENT_LOCK = HostPath(f"{RUN_DIR}/lock")
BOOT_ID = HostPath("/proc/sys/kernel/random/boot_id")


def under(directory: str, *parts: str) -> HostPath:
    """Join paths. Unlike `os.path.join`, an absolute part stays below `directory`."""
    return HostPath(posixpath.join(directory, *(part.lstrip("/") for part in parts)).rstrip("/") or "/")
