"""Evicts pods, and finds those that a drain would evict."""

from collections.abc import Iterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from agent.kube.api import Api, Json, Target
from agent.kube.errors import ApiError
from agent.model.node import Subject
from agent.model.taints import tolerates

_MIRROR_OF = "kubernetes.io/config.mirror"
_AGAIN_SECONDS = 5
# A process that hangs in the driver cannot be killed, and only a reboot ends it.
STUCK_SECONDS = 300


class Evictions:
    """Evicts pods within their disruption budgets."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._asked: dict[Subject, tuple[float, str]] = {}

    async def evict(self, pods: Iterable[Subject | None]) -> str:
        """Evict these pods, each at most once in a few seconds. Return how that is going."""
        named = dict.fromkeys(pod for pod in pods if pod and pod.name)
        for pod in named:
            if monotonic() > self._asked.get(pod, (0, ""))[0]:
                self._asked[pod] = (monotonic() + _AGAIN_SECONDS, await self._evict(pod))
        return " ".join(dict.fromkeys(self._asked[pod][1] for pod in named))

    async def _evict(self, pod: Subject) -> str:
        eviction: Json = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        if pod.uid:  # not a new pod of the same name
            eviction["deleteOptions"] = {"preconditions": {"uid": pod.uid}}
        try:
            await self._api.call("create", Target("pods/eviction", pod.name, pod.namespace), eviction)
        except ApiError as error:
            if error.status == 429 and "disruption budget" in error.detail:
                return f"A disruption budget keeps {pod.namespace}/{pod.name} from being evicted."
            if error.status not in (404, 409):
                finding = error.finding()
                # Such as that the pod has two disruption budgets.
                reason = error.detail if error.status and finding.evidence else finding.message
                return f"Eviction of {pod.namespace}/{pod.name} fails: {reason}"
        return "Evicting."


class NodePods(NamedTuple):
    uids: set[str]
    """Those of all the pods that the API server has for the node."""
    to_drain: dict[Subject, bool]
    """Whether each tolerates the taint. Not DaemonSets' pods, static ones, or those that are stuck."""


async def list_node_pods(api: Api, node: str, taint: Mapping[str, Any]) -> NodePods:
    """Raises ApiError."""
    found = await api.call("list", Target("pods"), fieldSelector=f"spec.nodeName={node}")
    pods = NodePods(set(), {})
    for pod in found.get("items") or ():
        metadata, has_ended = pod["metadata"], pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        stays = any(owner["kind"] in ("DaemonSet", "Node") for owner in metadata.get("ownerReferences") or ())
        is_stuck = api.clock.seconds_since(metadata.get("deletionTimestamp")) > STUCK_SECONDS
        # On the node, a static pod has another UID than its mirror.
        pods.uids.add((metadata.get("annotations") or {}).get(_MIRROR_OF) or metadata.get("uid"))
        if not (stays or has_ended or is_stuck):
            subject = Subject(metadata["namespace"], metadata["name"], metadata.get("uid"))
            pods.to_drain[subject] = tolerates(pod["spec"], taint)
    return pods
