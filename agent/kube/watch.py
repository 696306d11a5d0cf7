"""Follows this node's own objects: it lists them, watches them, and lists again only after a failure."""

import random
from collections.abc import AsyncIterator, Callable, Mapping

import anyio

from agent.core.reconcile import Backoff
from agent.kube.api import Api, Json, Target
from agent.kube.errors import ApiError
from agent.model.node import Condition, NodeView

_WATCH_SECONDS = (300, 600)
# A watch that ends sooner than this did not work, whatever its status was.
_STEADY_SECONDS = 5
SILENT_SECONDS = 150.0
# A server that goes away breaks every node's watch in the same instant. They return over this long.
SPREAD_SECONDS = 10.0
_GONE, _BUSY = 410, 429


class Watch:
    """Calls `on_objects` with all objects that the selectors match, after each change.

    Their keys are `name`, or `namespace/name`. Of each object, only what `keep` returns is stored.
    With `cached`, the server lists from its cache. Before Kubernetes 1.31 it would else read every object of
    that kind from etcd to find this node's.

    `on_objects` may raise ApiError. `on_error` gets each failure, and None once the watch works again.
    """

    def __init__(
        self,
        api: Api,
        target: Target,
        selector: str,
        on_objects: Callable[[Mapping[str, Json]], None],
        on_error: Callable[[ApiError | None], None],
        *,
        labels: str = "",
        keep: Callable[[Json], Json] = lambda found: found,
        cached: bool = False,
    ) -> None:
        self._api = api
        self._target = target
        selectors = {"fieldSelector": selector, "labelSelector": labels}
        self._selectors = {key: value for key, value in selectors.items() if value}
        self._list_query = self._selectors | ({"resourceVersion": "0"} if cached else {})
        self._keep = keep
        self._on_objects = on_objects
        self._on_error = on_error
        self._objects: dict[str, Json] = {}
        self._version: str | None = None
        self._retry = Backoff(0.5, 30)
        self._cut_off = False
        self._caught_up_to = 0

    def catch_up(self, found: Json) -> None:
        """Take an object from the answer to a write. What the watch brings from before that is left out."""
        self._caught_up_to = int(found["metadata"]["resourceVersion"])
        self._objects[_key(found)] = self._keep(found)
        self._on_objects(self._objects)

    async def run(self) -> None:
        is_first, self._version = True, None
        while True:
            try:
                await self._watch(self._version or await self._list())
            except ApiError as error:
                # Also after an outage: a server restored from a backup is silent on a watch from its future.
                self._version = None
                # The first list of a kind whose CRD is new is put off, while the server fills its cache.
                if error.status != _GONE and not (is_first and error.status == _BUSY):
                    self._on_error(error)
                await anyio.sleep(error.retry_after)
            spread = random.uniform(0, SPREAD_SECONDS if self._cut_off else 0)
            self._cut_off = is_first = False
            await anyio.sleep(self._retry.next() + spread)

    async def _list(self) -> str:
        self._caught_up_to = 0  # a server that was restored from a backup has lower versions
        listing = await self._api.call("list", self._target, **self._list_query)
        version = str(listing["metadata"]["resourceVersion"])
        if not self._is_outdated(version):
            self._objects = {_key(found): self._keep(found) for found in listing.get("items") or ()}
            self._on_objects(self._objects)
        self._version = version
        return version

    def _is_outdated(self, version: str) -> bool:
        return bool(self._caught_up_to) and int(version) < self._caught_up_to

    async def _watch(self, version: str) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = self._selectors | {"resourceVersion": version}
        async with self._api.watch(self._target, seconds, **query) as events:
            self._on_error(None)
            opened = anyio.current_time()
            try:
                await self._follow(events)
            finally:
                if (lasted := anyio.current_time() - opened) > _STEADY_SECONDS:
                    self._retry.reset()
                    self._cut_off = lasted < seconds - _STEADY_SECONDS

    async def _follow(self, events: AsyncIterator[Json]) -> None:
        """Handle events. A server that sends bookmarks sends one a minute, so silence is then a failure."""
        timeout = None
        while True:
            with anyio.fail_after(timeout):
                event = await anext(events, None)
            if event is None:
                return
            self._handle(event["type"], event["object"])
            timeout = SILENT_SECONDS if event["type"] == "BOOKMARK" else timeout

    def _handle(self, kind: str, found: Json) -> None:
        if kind == "ERROR":
            raise ApiError("watch", self._target.resource, found.get("message", ""), found.get("code"))
        self._version = version = found["metadata"]["resourceVersion"]
        if kind != "BOOKMARK" and not self._is_outdated(version):
            self._objects[_key(found)] = self._keep(found)
            if kind == "DELETED":
                del self._objects[_key(found)]
            self._on_objects(self._objects)


def _key(found: Json) -> str:
    metadata = found["metadata"]
    return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))


def node_watch(
    api: Api, name: str, on_node: Callable[[NodeView], None], on_error: Callable[[ApiError | None], None]
) -> Watch:
    def on_objects(nodes: Mapping[str, Json]) -> None:
        if name not in nodes:
            raise ApiError("list", "nodes", f"there is no Node named {name}; check NODE_NAME", 404)
        on_node(view_of(nodes[name]))

    return Watch(api, Target("nodes"), f"metadata.name={name}", on_objects, on_error)


def view_of(node: Json) -> NodeView:
    metadata, status = node["metadata"], node.get("status") or {}
    return NodeView(
        name=metadata["name"],
        uid=metadata.get("uid", ""),
        labels=metadata.get("labels") or {},
        annotations=metadata.get("annotations") or {},
        taints=tuple((node.get("spec") or {}).get("taints") or ()),
        conditions={
            condition["type"]: Condition(
                {"True": True, "False": False}.get(condition["status"]),
                condition.get("reason", ""),
                condition.get("message", ""),
                condition.get("lastTransitionTime"),
                condition.get("lastHeartbeatTime"),
            )
            for condition in status.get("conditions") or ()
        },
        allocatable=status.get("allocatable") or {},
        address=next(
            (it["address"] for it in status.get("addresses") or () if it["type"] == "InternalIP"), None
        ),
    )
