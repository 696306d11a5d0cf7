"""Follows the Node, and stores what operators ask through it for starts without an API server."""

from dataclasses import dataclass, field

import anyio

from agent.core.reconcile import reconcile
from agent.host.store import FileFormat, Store
from agent.host.tree import Host
from agent.kube.api import Api
from agent.kube.errors import ApiError
from agent.kube.watch import Watch, node_watch
from agent.model.controls import REQUEST_ANNOTATIONS, ControlAnnotations, control_labels
from agent.model.node import NodeView, Wish
from agent.state.shared import State


def watch_into(state: State, api: Api, name: str, tried: anyio.Event) -> Watch:
    """Return a watch that keeps `state.node` current. It sets `tried` once the first read is over."""

    def on_node(view: NodeView) -> None:
        state.node.set(view)
        tried.set()

    def on_error(error: ApiError | None) -> None:
        state.findings.report("kube/watch", [error.finding()] if error else [])
        tried.set()

    return node_watch(api, name, on_node, on_error)


@dataclass(frozen=True, slots=True)
class StoredRequests:
    """The content of requests.json."""

    annotations: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    node_name: str | None = None
    node_uid: str | None = None

    def to_model(self) -> ControlAnnotations:
        return ControlAnnotations(self.annotations, self.labels, self.node_name, self.node_uid)


_FILE = FileFormat("requests.json", StoredRequests)


def stored_requests(host: Host) -> ControlAnnotations:
    """Return what the agent last stored, for commands that do not read the Node. Raises UnreadableError."""
    return (Store(host, _FILE).load() or StoredRequests()).to_model()


class RequestFollower:
    """Copies the Node's control labels and annotations into the shared state and onto the disk."""

    def __init__(self, state: State, host: Host) -> None:
        """Put the stored requests in force, before the driver is touched. Raises UnreadableError."""
        self._state = state
        self._store = Store(host, _FILE, state.findings.report)
        stored = self._store.load()
        self._has_file = stored is not None
        # A disk image may carry another node's file.
        if stored and stored.node_name in (None, state.settings.current.node_name):
            state.requests.set(stored.to_model())

    async def run(self) -> None:
        await reconcile(self._step)

    def _step(self) -> None:
        node, before = self._state.node.current, self._state.requests.current
        if node is None:
            return
        annotations = {key: node.annotations[key] for key in REQUEST_ANNOTATIONS if key in node.annotations}
        # A Node that is deleted and registered again has lost its annotations, so the agent restores them.
        lost = {}
        if before.node_uid not in (None, node.uid):
            lost = {key: value for key, value in before.annotations.items() if key not in annotations}
        uid = before.node_uid if lost else node.uid
        requests = StoredRequests(annotations | lost, control_labels(node.labels), node.name, uid)
        self._state.requests.set(requests.to_model())
        self._state.wishes.wish("requests", Wish(restored_annotations=lost))
        if self._has_file or requests.annotations or requests.labels:
            self._has_file = True
            self._store.save(requests)
