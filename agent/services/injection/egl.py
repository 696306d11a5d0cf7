"""EGL and Vulkan list every GPU of the node, reachable or not, unless a profile tells them which to show."""

import os
from collections.abc import Iterable
from pathlib import Path

from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model.injection import Mount
from agent.model.paths import STATE_DIR, ContainerPath, HostPath, under
from agent.services.injection.links import remove_stray_directory

_TARGET = ContainerPath("/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf")


class VisibilityProfiles:
    """One file for each set of GPUs. They are kept, because the kubelet replays a mount at each restart."""

    def __init__(self, host: Host) -> None:
        self._writer = HostWriter(host)
        self._written: dict[HostPath, Path] = {}

    def showing(self, minors: Iterable[int]) -> Mount:
        """Raises OSError."""
        mask = hex(sum(1 << minor for minor in set(minors)))
        source = under(STATE_DIR, f"egl/v1/{mask}.conf")
        if source not in self._written or not os.path.isfile(self._written[source]):
            profile = f'{{"name": "allocated", "settings": ["EGLVisibleDGPUDevices", {mask}]}}'
            rule = '{"pattern": [], "profile": "allocated"}'
            remove_stray_directory(place := self._writer.place(source))
            self._writer.write(source, f'{{"profiles": [{profile}], "rules": [{rule}]}}\n'.encode())
            self._written[source] = place
        return Mount(source, _TARGET)
