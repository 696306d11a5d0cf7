"""This module stands in for the Kubernetes API server, on 127.0.0.1 and with no authentication."""

import asyncio
import json
import re
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from pathlib import Path
from typing import Self, TypeVar

import anyio
from aiohttp import web

from agent.core.errors import AgentError
from agent.sim.cluster.daemon_sets import DaemonSets
from agent.sim.cluster.domains import DomainObjects
from agent.sim.cluster.dra.group import ResourceGroup
from agent.sim.cluster.dra.releases import GROUP
from agent.sim.cluster.lists import is_chosen, listed
from agent.sim.cluster.objects import NOT_SERVED, Json, RefusalError, Request, merged, patched_node
from agent.sim.cluster.watches import WatchFeed
from agent.sim.demo.scrape import Scrape

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+))?(?P<part>/status|/eviction|/proxy)?(?:/metrics)?"
)


class StandInApiServer:
    """Serves one Node, its pods, Events, NodeFeatures, Leases, DaemonSets, ComputeDomains and DRA.

    Use it with `async with`, and start the agent with `env`. The kubeconfig is written into `directory`.
    """

    def __init__(self, directory: Path, name: str = "gpu-node") -> None:
        self.name = name
        self.requests: list[Request] = []
        self.pods: list[Json] = []
        self.objects: dict[str, dict[tuple[str, str], Json]] = {
            "events": {},
            "nodefeatures": {},
            "leases": {},
        }
        """Objects are stored by resource, then by namespace and name. Other resources are not served."""
        self.other_nodes: set[str] = set()
        """These Nodes have only a name."""
        self.neighbours: dict[str, StandInApiServer] = {}
        """This server also shows the Nodes of these others, and passes on patches. It does not watch them."""
        self.pod_urls: dict[str, str] = {}
        """By a pod's name, where the proxy finds its metrics."""
        self.forbidden: set[tuple[str, str]] = set()
        """RBAC refuses these pairs of verb and resource."""
        self.busy_for = 0
        """This many requests get status 429, as they do while a server fills its cache."""
        self.admission: Callable[[Request], None] = lambda _: None
        """This is called with each write. Like an admission webhook, it may raise RefusalError."""
        self.terminating: set[str] = set()
        """These namespaces are being deleted, so they accept no new object."""
        self.protected: set[str] = set()
        """A disruption budget keeps the pods with these names from being evicted."""
        self.evicted: list[str] = []
        """The server granted the eviction of these pods. The caller must end them itself."""
        self.directory = directory
        self._kubeconfig = directory / "kubeconfig"
        self._changed = asyncio.Event()
        self._down = False
        self._feed = WatchFeed(self._changed)
        self._pod_feed = WatchFeed(self._changed)
        self.dra = ResourceGroup(name, lambda: self.pods, self._changed)
        self.daemon_sets = DaemonSets(name, self._changed)
        self.domains = DomainObjects(self._changed)
        metadata = {"name": name, "uid": f"uid-of-{name}", "resourceVersion": "1"}
        self.node: Json = {"kind": "Node", "metadata": metadata, "spec": {}, "status": {}}

    async def __aenter__(self) -> Self:
        self._runner = web.ServerRunner(web.Server(self._serve, access_log=None, handler_cancellation=True))
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(self._runner, listener).start()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        cluster = {"server": self.url}
        config = {
            "current-context": "sim",
            "clusters": [{"name": "sim", "cluster": cluster}],
            "users": [{"name": "sim", "user": {"token": "none"}}],
            "contexts": [{"name": "sim", "context": {"cluster": "sim", "user": "sim"}}],
        }
        self._kubeconfig.write_text(json.dumps(config))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.go_down()
        await self._runner.cleanup()

    @property
    def env(self) -> dict[str, str]:
        return {"KUBECONFIG": str(self._kubeconfig), "NODE_NAME": self.name, "no_proxy": "127.0.0.1"}

    # Reading the current state

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.node["metadata"].get("labels", {}))

    @property
    def annotations(self) -> dict[str, str]:
        return dict(self.node["metadata"].get("annotations", {}))

    @property
    def taints(self) -> list[Json]:
        return list(self.node["spec"].get("taints", ()))

    @property
    def events(self) -> list[Json]:
        return list(self.objects["events"].values())

    @property
    def slots(self) -> dict[str, str]:
        """Return the holder of each slot that is held."""
        holders = {
            name: lease["spec"].get("holderIdentity") for (_, name), lease in self.objects["leases"].items()
        }
        return {name: holder for name, holder in holders.items() if holder}

    @property
    def writes(self) -> list[Request]:
        return [request for request in self.requests if request.verb in _VERBS.values()]

    @property
    def open_watches(self) -> int:
        return len(self._feed.watches)

    def condition(self, kind: str = "GPUReady") -> Json:
        """Return the Node's condition of this type, or an empty dictionary."""
        return next((each for each in self.node["status"].get("conditions", ()) if each["type"] == kind), {})

    async def until(self, condition: Callable[[], T], what: str = "a condition") -> T:
        """Wait for the condition, and return its first true value.

        It is evaluated again after each request and each change.
        """
        with anyio.move_on_after(_TIMEOUT_SECONDS):
            while not (value := condition()):
                self._changed.clear()
                await self._changed.wait()
            return value
        raise AgentError(f"The API server timed out waiting for {what}. It has {json.dumps(self.node)}.")

    async def labelled(self, labels: Mapping[str, str | None]) -> None:
        """Wait until the Node has these labels. A value of None waits for the label to be absent."""
        await self.until(lambda: all(self.labels.get(key) == labels[key] for key in labels), str(labels))

    async def reports(self, reason: str, kind: str = "GPUReady") -> Json:
        """Wait until the Node's condition has this reason, and return the condition."""
        await self.until(lambda: self.condition(kind).get("reason") == reason, f"{kind} to say {reason}")
        return self.condition(kind)

    # Changing the Node as another client would. A value of None removes the key.

    def set_labels(self, labels: Mapping[str, str | None]) -> None:
        self.change({"metadata": {"labels": dict(labels)}})

    def set_annotations(self, annotations: Mapping[str, str | None]) -> None:
        self.change({"metadata": {"annotations": dict(annotations)}})

    def set_allocatable(self, resources: Mapping[str, str | None]) -> None:
        self.change({"status": {"allocatable": dict(resources)}})

    def set_taints(self, taints: Sequence[Json]) -> None:
        self.change({"spec": {"taints": list(taints) or None}})

    def change(self, merge_patch: Json) -> None:
        self._store(merged(self.node, merge_patch))

    def put_pod(self, pod: Json) -> None:
        """Add a pod, or replace the one of its name and namespace, and tell the watches."""
        self._forget_pod(pod)
        self.pods.append(self._pod_feed.publish("MODIFIED", pod))

    def _forget_pod(self, pod: Json) -> None:
        name = itemgetter("namespace", "name")
        self.pods[:] = [each for each in self.pods if name(each["metadata"]) != name(pod["metadata"])]

    def add_slots(self, namespace: str = "default", **pools: int) -> None:
        """Make so many slots in each pool, as the chart does."""
        for pool, count in pools.items():
            for name in (f"{pool}-{number}" for number in range(count)):
                metadata = {"name": name, "resourceVersion": "1", "labels": {"gpu-node-agent/slot": pool}}
                self.objects["leases"][namespace, name] = {"metadata": metadata, "spec": {}}

    def hold_slot(self, name: str, node: str | None, namespace: str = "default") -> None:
        """Give a slot to a Node, which then exists. None frees it."""
        lease = self.objects["leases"][namespace, name]
        version = str(int(lease["metadata"]["resourceVersion"]) + 1)
        changes = {"metadata": {"resourceVersion": version}, "spec": {"holderIdentity": node}}
        self.objects["leases"][namespace, name] = merged(lease, changes)
        self.other_nodes |= {node} if node and node != self.name else set()

    # Injecting faults

    def go_down(self) -> None:
        """Cut every connection, new ones too, until `come_back` is called."""
        self._down = True
        self.end_watches()

    def come_back(self) -> None:
        self._down = False

    def end_watches(self) -> None:
        self._feed.end_watches()
        self._pod_feed.end_watches()
        self.dra.feed.end_watches()
        self.daemon_sets.end_watches()
        self.domains.end_watches()

    def watches_lagging(self) -> AbstractContextManager[None]:
        """Send the Node's watches nothing until the block ends, as a server whose cache is behind."""
        return self._feed.lagging()

    def bookmark(self) -> str:
        """Advance the resource version, as writes to other objects do, and send each watch a bookmark."""
        self.dra.feed.bookmark()
        return self._feed.bookmark()

    def forget_history(self) -> None:
        """End the watches, and answer 410 when they resume from an old resource version."""
        self._feed.forget()
        self.dra.feed.forget()

    def _store(self, node: Json) -> None:
        if node != self.node:
            self.node = self._feed.publish("MODIFIED", node)

    async def _serve(self, http: web.BaseRequest) -> web.StreamResponse:
        path = _PATH.fullmatch(http.path)
        if path is None:
            if self._down and http.transport:
                http.transport.abort()
            document = self.dra.discover(http.path)
            return web.json_response(document) if document else web.Response(status=404)
        read_verb = "get" if path["name"] else "list"
        if "watch" in http.query:
            read_verb = "watch"
        request = Request(
            _VERBS.get(http.method, read_verb),
            path["plural"] + (path["part"] or ""),
            path["namespace"] or "",
            path["name"] or "",
            dict(http.query),
            await http.json() if http.can_read_body else None,
            path["version"],
        )
        self.requests.append(request)
        self._changed.set()
        try:
            if self._down and http.transport:
                http.transport.abort()
                raise RefusalError(503, "down")
            if self.busy_for:
                self.busy_for -= 1
                raise RefusalError(429, "storage is (re)initializing")
            if (request.verb, request.resource) in self.forbidden:
                raise RefusalError(403, f'User "agent" cannot {request.verb} resource "{request.resource}"')
            if request.verb in _VERBS.values():
                self.admission(request)
            if (request.verb, request.resource) == ("watch", "nodes"):
                return await self._feed.serve(
                    http, [self.node], lambda node: node if is_chosen(request.query, node) else None
                )
            if request.resource == "pods/proxy" and (url := self.pod_urls.get(request.name)):
                return web.Response(text=(await anyio.to_thread.run_sync(Scrape.of, url)).text)
            if part := next((it for it in (self.daemon_sets, self.domains) if it.serves(request)), None):
                return await part.answer(http, request)
            if (request.verb, request.resource) == ("watch", "pods"):
                return await self._pod_feed.serve(
                    http, self.pods, lambda pod: pod if is_chosen(request.query, pod) else None
                )
            if path["group"] == GROUP:
                if request.verb == "watch":
                    return await self.dra.watch(http, request)
                return web.json_response(self.dra.answer(request))
            if request.verb == "list" and request.resource in ("nodes", "pods"):
                return web.json_response(self._list(request, "as=Table" in http.headers.get("Accept", "")))
            return web.json_response(self._answer(request, http.content_type.removeprefix("application/")))
        except RefusalError as refusal:
            request.refused = refusal.code
            return web.json_response(refusal.status, status=refusal.code)

    def _list(self, request: Request, as_table: bool) -> Json:
        nodes = [self.node, *(each.node for each in self.neighbours.values())]
        nodes += [{"metadata": {"name": name}} for name in self.other_nodes]
        objects = nodes if request.resource == "nodes" else self._pods_in(request.namespace)
        return listed(objects, request.query, self._feed.version, as_table=as_table)

    def _pods_in(self, namespace: str) -> list[Json]:
        return [pod for pod in self.pods if namespace in ("", pod["metadata"].get("namespace", namespace))]

    def _answer(self, request: Request, content: str) -> Json:
        if request.resource == "nodes" and request.name in self.neighbours:
            return self.neighbours[request.name]._answer(request, content)
        if request.verb in ("get", "delete") and request.resource == "pods":
            for pod in self._pods_in(request.namespace):
                if pod["metadata"]["name"] == request.name:
                    if request.verb == "delete":
                        self.pods.remove(pod)
                    return pod
        if request.resource in ("nodes", "nodes/status") and request.name == self.name:
            if request.verb == "patch":
                patched = patched_node(self.node, request.resource, content, request.body)
                if "dryRun" in request.query:
                    return patched
                self._store(patched)
            return self.node
        if request.resource == "pods/eviction":
            if request.name in self.protected:
                raise RefusalError(429, "Cannot evict pod as it would violate the pod's disruption budget.")
            self.evicted.append(request.name)
            return {"kind": "Status", "status": "Success"}
        if request.verb == "create" and request.namespace in self.terminating:
            raise RefusalError(403, f"nothing new in {request.namespace} because it is being terminated")
        if request.resource in self.objects:
            return _answer_from_storage(self.objects[request.resource], request)
        if request.resource in ("nodes", "pods"):
            raise RefusalError(404, f'{request.resource} "{request.name}" not found')
        raise RefusalError(404, NOT_SERVED)


def _answer_from_storage(stored: dict[tuple[str, str], Json], request: Request) -> Json:
    """Answer a request for a resource that is only stored, with no rules of its own."""
    if request.verb == "list":
        items = [item for (namespace, _), item in stored.items() if request.namespace in ("", namespace)]
        return {"items": [item for item in items if is_chosen(request.query, item)]}
    key = (request.namespace, request.name or request.body["metadata"]["name"])
    if request.verb == "create" and key in stored:
        raise RefusalError(409, "already exists")
    # An update with no resourceVersion makes a Lease, and is invalid if that exists.
    is_new_lease = (request.verb, request.resource) == ("update", "leases") and (
        "resourceVersion" not in request.body["metadata"]
    )
    if is_new_lease and key in stored:
        raise RefusalError(422, "metadata.resourceVersion: must be specified for an update")
    if request.verb != "create" and key not in stored and not is_new_lease:
        raise RefusalError(404, "not found")
    if request.verb == "get":
        return stored[key]
    if request.verb == "delete":
        return stored.pop(key)
    version = int(stored[key]["metadata"]["resourceVersion"]) if key in stored else 0
    if request.verb == "update" and request.body["metadata"].get("resourceVersion", "0") != str(version):
        raise RefusalError(409, "the object has been modified")
    body = merged(stored[key], request.body) if request.verb == "patch" else request.body
    stored[key] = merged(body, {"metadata": {"resourceVersion": str(version + 1)}})
    return stored[key]
