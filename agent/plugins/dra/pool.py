"""Keeps the node's ResourceSlices equal to what is on offer, whoever deletes or edits them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from time import monotonic

import anyio

from agent.kube.api import Json, Target
from agent.kube.errors import ApiError
from agent.kube.watch import Watch
from agent.model.backoff import Backoff
from agent.model.inventory import DriverState
from agent.model.node import NodeView
from agent.model.problems.dra import DRA_API_MISSING, DRA_FEATURE_OFF
from agent.model.roles import DRA_DRIVER
from agent.plugin import Context, Offers, Snapshot
from agent.plugins.dra.catalog import Catalog, Doubted
from agent.plugins.dra.cluster import Cluster, NoDraError
from agent.plugins.dra.dialect import narrowed, probe_dialect
from agent.plugins.dra.slices import Counters, Dialect, fields_of, render_slices
from agent.settings.core import Settings
from agent.settings.dra import DraSettings
from agent.state.bus import Cell

_MAX_NODE_NAME = 200
_STALE = (404, 409)
# For the GPUs to be vetted after a start. Until then the slices of the last run stand.
_START_SECONDS = 10
_RELEARN_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Published:
    """The GPUs and MIG devices that the stored slices offer. None until they have been brought up to date."""

    uuids: frozenset[str] | None = None


class _SlicesChanged: ...


class Pool:
    def __init__(self, context: Context[DraSettings], cluster: Cluster, catalog: Catalog, node: str) -> None:
        self.published = Cell(context.bus, Published())
        self._context = context
        self._cluster = cluster
        self._catalog = catalog
        self._node = node
        self._began = monotonic()
        self._stored: dict[str, Json] | None = None
        self._dialect = Dialect("")
        self._probed = False
        self._normalised: dict[str, tuple[Json, Json]] = {}
        """By name, a spec as it was sent and as it was stored. A webhook's edit must not start a fight."""

    async def run(self) -> None:
        retry = Backoff(0.5, 30)
        while True:
            try:
                version = await self._cluster.version(afresh=True)
            except ApiError as error:
                self._complain("watch", error)
            else:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._keep, version)
                    await self._watch(version, tasks.cancel_scope)
            await anyio.sleep(retry.next())

    async def _watch(self, version: str, scope: anyio.CancelScope) -> None:
        def on_slices(slices: Mapping[str, Json]) -> None:
            self._stored = dict(slices)
            self._context.bus.publish(_SlicesChanged())

        def on_error(error: ApiError | None) -> None:
            self._complain("watch", error)
            if error:  # the server may come back as another release, or with other gates
                self._stored, self._probed = None, False
                if error.status == 404:
                    scope.cancel()

        selector = f"spec.nodeName={self._node},spec.driver={DRA_DRIVER}"
        self._stored, self._probed = None, False
        await Watch(
            self._context.api, Target("resourceslices", group_version=version), selector, on_slices, on_error
        ).run()

    async def _keep(self, version: str) -> None:
        context, retry = self._context, Backoff(0.1, 30)
        patience: float | None = None
        with context.bus.subscribe(Offers, Snapshot, Settings, NodeView, Doubted, _SlicesChanged) as changes:
            while True:
                await changes.wait(patience)
                if self._stored is None or (node := context.state.node.current) is None:
                    continue
                if self._is_starting():
                    patience = 1
                    continue
                offered = [gpu for gpu in context.inventory.gpus if gpu.uuid in self._catalog.offers]
                learned = [await self._catalog.learn(gpu) for gpu in offered]
                patience = None if all(learned) else _RELEARN_SECONDS
                if any(uuid not in {gpu.uuid for gpu in offered} for uuid in self._catalog.offers):
                    continue
                try:
                    written = await self._converge(version, node)
                except ApiError as error:
                    if error.status not in _STALE:  # or else the watch is about to tell
                        self._complain("write", error)
                        self._probed &= error.is_outage  # it may have become another release
                    await anyio.sleep(max(error.retry_after, retry.next()))
                    changes.wake()
                else:
                    if written:
                        self._complain("write", None)
                        retry.reset()

    def _is_starting(self) -> bool:
        snapshot, roles = self._context.inventory, self._context.state.roles.current.by_uuid
        if self.published.current.uuids is not None or monotonic() - self._began > _START_SECONDS:
            return False
        ours = {uuid for uuid, role in roles.items() if role.resource == DRA_DRIVER}
        settled = bool(roles) and ours <= self._catalog.offers.keys()
        return snapshot.state is DriverState.STARTING or (snapshot.driver is not None and not settled)

    async def _converge(self, version: str, node: NodeView) -> bool:
        """False if it has learned something about the server instead."""
        offers = self._catalog.offers
        if not self._probed and offers:
            probe = self._slice(version, node, "probe", {}, generation=1, count=1)
            self._speak(await probe_dialect(self._context.api, version, probe))
            self._probed = True
            self._context.log.info(
                "Learned what the API server keeps",
                version=version,
                taints=self._dialect.taints,
                counters=self._dialect.counters.value,
                shares=self._dialect.shares,
            )
            return False
        self._explain_fallbacks()
        cards = self._catalog.entries()
        uuids = frozenset(
            offer.uuid for gpu in offers.values() for offer in (gpu, *gpu.parts) if not offer.withheld
        )
        exposed = self._context.state.exposed
        exposed.set(replace(exposed.current, uuids=exposed.current.uuids | uuids))
        specs = {self._name(key): spec for key, spec in render_slices(cards, self._dialect).items()}
        if written := await self._write(version, node, specs):
            self.published.set(Published(uuids))
        return written

    async def _write(self, version: str, node: NodeView, specs: dict[str, Json]) -> bool:
        """False if the server dropped fields, and the slices have to be worked out again."""
        api, stored = self._context.api, self._stored if self._stored is not None else {}
        stored = dict(stored)
        pools = [found["spec"]["pool"] for found in stored.values()]
        generation = max((pool["generation"] for pool in pools), default=0)
        changed = [
            name for name in specs if name not in stored or not self._has(stored[name], specs[name], node)
        ]
        whole = stored.keys() == specs.keys() and all(
            (pool["generation"], pool["resourceSliceCount"]) == (generation, len(specs)) for pool in pools
        )
        if not whole or len(changed) > 1:  # the scheduler must not mix old and new
            generation, changed = generation + 1, list(specs)

        for name in stored.keys() - specs.keys():
            await api.call("delete", Target("resourceslices", name, group_version=version))
            self._note(name, None)
        for name in changed:
            body = self._slice(version, node, name, specs[name], generation, len(specs))
            if old := stored.get(name):
                body["metadata"] = old["metadata"] | body["metadata"]
                _keep_taint_times(body["spec"], old["spec"])
                reply = await api.call("update", Target("resourceslices", name, group_version=version), body)
            else:
                reply = await api.call("create", Target("resourceslices", group_version=version), body)
            self._note(name, reply)
            self._normalised[name] = (_content(body["spec"]), _content(reply["spec"]))
            if (dialect := narrowed(self._dialect, body["spec"], reply["spec"])) != self._dialect:
                self._speak(dialect)
                return False
        if changed:
            count = sum(len(spec.get("devices", ())) for spec in specs.values())
            self._context.log.info("Published", devices=count, slices=len(specs), generation=generation)
        return True

    def _speak(self, dialect: Dialect) -> None:
        """The slices are then worked out anew."""
        self._dialect, exposed = dialect, self._context.state.exposed
        exposed.set(replace(exposed.current, no_counters=dialect.counters is Counters.DROPPED))
        self._context.bus.publish(_SlicesChanged())

    def _note(self, name: str, found: Json | None) -> None:
        if self._stored is not None:
            self._stored = {key: value for key, value in (self._stored | {name: found}).items() if value}

    def _has(self, found: Json, spec: Json, node: NodeView) -> bool:
        owners = [owner.get("uid") for owner in found["metadata"].get("ownerReferences") or ()]
        pair = (spec, _content(found["spec"]))
        return owners == [node.uid] and (
            pair[0] == pair[1] or self._normalised.get(found["metadata"]["name"]) == pair
        )

    def _name(self, key: str) -> str:
        node = self._node
        if len(node) > _MAX_NODE_NAME:
            node = node[:_MAX_NODE_NAME].rstrip(".-") + "-" + sha256(node.encode()).hexdigest()[:8]
        return f"{node}-{DRA_DRIVER}-{key}"

    def _slice(
        self, version: str, node: NodeView, name: str, spec: Json, generation: int, count: int
    ) -> Json:
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid, "controller": True}
        pool = {"name": node.name, "generation": generation, "resourceSliceCount": count}
        return {
            "apiVersion": version,
            "kind": "ResourceSlice",
            "metadata": {"name": self._name(name) if name == "probe" else name, "ownerReferences": [owner]},
            "spec": {"driver": DRA_DRIVER, "nodeName": node.name, "pool": pool, **spec},
        }

    def _explain_fallbacks(self) -> None:
        settings, dialect = self._context.settings, self._dialect
        wanted = (
            (
                settings.dynamic_mig and dialect.counters is Counters.DROPPED,
                "dra.dynamicMig",
                "DRAPartitionableDevices",
                "Only MIG devices that exist are offered.",
            ),
            (
                settings.share_memory and not dialect.shares,
                "dra.shareMemory",
                "DRAConsumableCapacity",
                "Each GPU goes to one claim.",
            ),
        )
        findings = [
            DRA_FEATURE_OFF.found(f"{setting} needs the feature gate {gate}, which is off. {instead}")
            for lacking, setting, gate, instead in wanted
            if lacking and self._probed
        ]
        self._context.report(findings, topic="gates")

    def _complain(self, topic: str, error: ApiError | None) -> None:
        finding = DRA_API_MISSING.found() if isinstance(error, NoDraError) else error and error.finding()
        self._context.report([finding] if finding else [], topic=topic)


def _content(spec: Json) -> Json:
    """What `render_slices` decides."""

    def timeless(device: Json) -> Json:
        if not (taints := fields_of(device).get("taints")):
            return device
        bare = {
            "taints": [{key: value for key, value in taint.items() if key != "timeAdded"} for taint in taints]
        }
        return device | ({"basic": device["basic"] | bare} if "basic" in device else bare)

    content = {
        "sharedCounters": spec.get("sharedCounters"),
        "devices": list(map(timeless, spec.get("devices") or ())),
    }
    return {key: value for key, value in content.items() if value}


def _keep_taint_times(spec: Json, before: Json) -> None:
    def taints(of: Json) -> dict[tuple[str, str, str], Json]:
        return {
            (device["name"], taint["key"], taint.get("value", "")): taint
            for device in of.get("devices") or ()
            for taint in fields_of(device).get("taints") or ()
        }

    old = taints(before)
    for key, taint in taints(spec).items():
        if added := old.get(key, {}).get("timeAdded"):
            taint["timeAdded"] = added
