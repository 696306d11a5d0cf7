"""Other device plugins for the same GPUs. Of two that register one name, the kubelet obeys a mix of both.

They are told by their sockets' names. Asking one for its devices would take health events from it.
"""

import posixpath
from collections.abc import Iterable
from math import inf
from pathlib import Path

import anyio

from agent.kubelet.device_plugin import register
from agent.kubelet.sockets import CallError, is_served
from agent.model.problems.validation import OTHER_PLUGIN_SERVES
from agent.model.roles import GPU_RESOURCE
from agent.plugin import Context
from agent.plugins.device_plugin.endpoint import is_own_socket, kubelet_directory, kubelet_socket
from agent.plugins.device_plugin.settings import DevicePluginSettings

# A plugin that is killed leaves its socket, so no event tells of its end.
_POLL_SECONDS = 1
# A socket's file is there before anybody listens on it.
_LISTEN_SECONDS = 0.1
# For the kubelet to be done with our hanging up.
_HAND_BACK_SECONDS = 1


class Rivals:
    def __init__(self, context: Context[DevicePluginSettings]) -> None:
        self._context = context
        self._serving: list[Path] = []
        self._files: list[Path] = []
        self._last_seen = -inf
        self.patience: float | None = None
        """Seconds after which to look again, even if no socket has come or gone."""

    @property
    def present(self) -> bool:
        return bool(self._serving)

    def look(self) -> None:
        context, now = self._context, anyio.current_time()
        directory, kubelet = kubelet_directory(context), kubelet_socket(context)
        names = {
            name
            for pattern in context.settings.rival_sockets
            for name in context.host.names(posixpath.dirname(kubelet), pattern)
            if name != posixpath.basename(kubelet) and not is_own_socket(name)
        }
        before, self._files = self._files, [directory / name for name in sorted(names)] if directory else []
        if serving := list(filter(is_served, self._files)):
            self._serving, self._last_seen = serving, now
        elif now - self._last_seen >= context.settings.takeover_delay:  # it is not just restarting
            self._serving = []
        # A file that has been replaced looks the same, but `watch_directory` calls again soon enough.
        self.patience = _POLL_SECONDS if self._serving else _LISTEN_SECONDS if self._files != before else None

    def tell(self) -> None:
        sockets = ", ".join(path.name for path in self._serving)
        message = f"Another device plugin serves the GPUs ({sockets}). The agent takes over once it stops."
        self._context.report([OTHER_PLUGIN_SERVES.found(message)] if sockets else [], topic="rivals")

    async def hand_back(self, resources: Iterable[str]) -> None:
        """When we hang up, a kubelet that knows plugins only by resource drops the newcomer too."""
        await anyio.sleep(_HAND_BACK_SECONDS)
        kubelet = posixpath.basename(kubelet_socket(self._context))
        for resource in resources:
            for path in self._serving:
                if _resource_of(path.name) == resource and is_served(path):
                    try:
                        await register(path.with_name(kubelet), path.name, resource)
                    except CallError as error:  # a newer kubelet has kept it, and says so
                        self._context.log.debug("Did not hand a resource back", reason=error)
                    else:
                        self._context.log.info("Handed back", resource=resource, socket=path.name)


def _resource_of(socket: str) -> str | None:
    if socket.startswith("nvidia-"):
        return "nvidia.com/" + socket.removeprefix("nvidia-").removesuffix(".sock")
    return GPU_RESOURCE if socket == "nvidia.sock" or socket.startswith("nvidiaGPU") else None
