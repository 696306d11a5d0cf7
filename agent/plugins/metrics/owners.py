"""Which allocation a process runs under. Its cgroup names its container, and often its pod."""

import re
from contextlib import suppress

from agent.kubelet.cri import Container, list_containers
from agent.kubelet.sockets import CallError
from agent.model.holders import Hold
from agent.model.paths import HostPath
from agent.plugin import Context
from agent.plugins.metrics.settings import MetricsSettings

_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
_CONTAINER = re.compile(r"[0-9a-f]{64}")


class Owners:
    def __init__(self, context: Context[MetricsSettings]) -> None:
        self._context = context
        self._containers: dict[str, Container] = {}
        self._asked = False

    def new_round(self) -> None:
        """The runtime is asked at most once a round, and only about a container that is new."""
        self._asked = False

    async def hold_of(self, cgroup: str, device: str) -> Hold | None:
        holds = [
            hold for hold in self._context.state.holders.current.holds if hold.pod and device in hold.devices
        ]
        ids, pod = _CONTAINER.findall(cgroup), _POD.search(cgroup)
        if holds and ids and not self._asked and not self._containers.keys() & ids:
            await self._ask_runtime()
        container = next((self._containers[id_] for id_ in ids if id_ in self._containers), None)
        uid = container.pod_uid if container else pod and pod[1].replace("_", "-")
        of_pod = [hold for hold in holds if uid and hold.pod and hold.pod.uid == uid]
        return next((hold for hold in of_pod if container is None or hold.container == container.name), None)

    async def _ask_runtime(self) -> None:
        self._asked, runtime = True, self._context.state.runtime.current
        with suppress(CallError):
            if runtime and runtime.version and runtime.source:
                self._containers = await list_containers(self._context.host.local(HostPath(runtime.source)))
