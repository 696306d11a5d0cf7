"""EGL and Vulkan list every GPU of the node, reachable or not, unless a profile tells them which to show."""

from collections.abc import Iterable

from agent.host.writer import HostWriter
from agent.model.injection import Mount
from agent.model.paths import STATE_DIR, ContainerPath, under

_TARGET = ContainerPath("/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf")


def visibility_profile(writer: HostWriter, minors: Iterable[int]) -> Mount:
    """Raises OSError. The file is kept, because the kubelet replays the mount at each restart."""
    mask = hex(sum(1 << minor for minor in set(minors)))
    source = under(STATE_DIR, "egl/v1", f"{mask}.conf")
    profile = f'{{"name": "allocated", "settings": ["EGLVisibleDGPUDevices", {mask}]}}'
    rule = '{"pattern": [], "profile": "allocated"}'
    writer.write(source, f'{{"profiles": [{profile}], "rules": [{rule}]}}\n'.encode())
    return Mount(source, _TARGET)
