"""Empties the node before a reboot."""

from time import monotonic

from agent.plugin import Context
from agent.plugin.kube import STUCK_SECONDS, ApiError, Evictions, list_node_pods
from agent.plugin.model import PREFIX, Subject, counted
from agent.plugins.repair.settings import RepairSettings

# A taint does what a cordon does, and cannot be mixed up with somebody else's cordon.
TAINT = f"{PREFIX}rebooting"
_PODS_SHOWN = 5


class NodeDrain:
    """One drain, from its taint until no pod is left."""

    def __init__(self, context: Context[RepairSettings]) -> None:
        self._context = context
        self._evictions = Evictions(context.api)
        self._first_pods: set[Subject] | None = None
        self._empty_since: float | None = None

    async def step(self) -> str | None:
        """Evict the node's pods if that is allowed. Return what is still in the way."""
        context, node = self._context, self._context.state.node.current
        taint = node and next((each for each in node.taints if each["key"] == TAINT), None)
        if not (node and taint):
            return f"The Node does not have the taint {TAINT} yet."
        try:
            uids, tolerates = await list_node_pods(context.api, node.name, taint)
        except ApiError as error:
            return error.finding().message
        first = self._first_pods = set(tolerates) if self._first_pods is None else self._first_pods
        # An evicted pod's successor comes back if it tolerates the taint, and would be evicted for ever.
        pods = [pod for pod in tolerates if pod in first or not (tolerates[pod] and context.settings.evict)]
        if not pods:
            return await self._deleted_pods(uids)
        self._empty_since = None
        names = ", ".join(f"{pod.namespace}/{pod.name}" for pod in pods[:_PODS_SHOWN])
        eviction = await self._evictions.evict(pods) if context.settings.evict else "repair.evict is off."
        return f"{counted(len(pods), 'pod')} must end first, such as {names}. {eviction}"

    async def _deleted_pods(self, uids: set[str]) -> str | None:
        """A pod with no grace period leaves the API server at once, while its containers still run."""
        self._empty_since = self._empty_since or monotonic()
        pods = await self._context.ledger.pods_besides(uids)
        if not pods or monotonic() - self._empty_since > STUCK_SECONDS:
            return None
        return f"Deleted pods may still run: {', '.join(pods[:_PODS_SHOWN])}."
