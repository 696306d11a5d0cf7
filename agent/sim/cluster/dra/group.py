"""This module serves the API group `resource.k8s.io`. No scheduler runs: a test allocates each claim."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from uuid import uuid4

from aiohttp import web

from agent.sim.cluster.dra import claims, limits, shapes
from agent.sim.cluster.dra.claims import Claim
from agent.sim.cluster.dra.releases import DRIVER, GATES, GROUP, VERSION_SINCE
from agent.sim.cluster.objects import NOT_SERVED, Json, RefusalError, Request, selects
from agent.sim.cluster.watches import WatchFeed

_SELECTABLE = {"metadata.name", "spec.nodeName", "spec.driver"}
_GENERATED_PREFIX = 58


class ResourceGroup:
    """Stores and serves ResourceSlices, ResourceClaims and DeviceClasses. Tests reach it as `api.dra`."""

    def __init__(self, node: str, pods: Callable[[], list[Json]], changed: asyncio.Event) -> None:
        self.feed = WatchFeed(changed)
        self.classes: dict[str, Json] = {name: {} for name in (DRIVER, "mig.nvidia.com")}
        """This maps each DeviceClass's name to its spec."""
        self._node = node
        self._pods = pods
        self._slices: dict[str, Json] = {}
        self._claims: dict[tuple[str, str], Claim] = {}
        self._numbers = count(1)
        self.act_as(34)

    def act_as(
        self, minor: int = 34, *, versions: Sequence[str] | None = None, gates: Collection[str] | None = None
    ) -> None:
        """Behave like Kubernetes 1.`minor`, by default with all its API versions and its default gates."""
        self.minor = minor
        known = [version for version, since in VERSION_SINCE.items() if since <= minor]
        self.versions = known if versions is None else list(versions)
        if gates is None:
            gates = [name for name, gate in GATES.items() if gate.on_since <= minor]
        self.gates = {name for name in gates if GATES[name].exists_since <= minor}

    # Slices, in the form of v1

    @property
    def slices(self) -> list[Json]:
        return deepcopy(list(self._slices.values()))

    @property
    def pool(self) -> list[Json]:
        """Return the specs that a scheduler would use: those of the newest generation, once all exist."""
        specs = [each["spec"] for each in self.slices if each["spec"]["driver"] == DRIVER]
        newest = max((spec["pool"].get("generation", 0) for spec in specs), default=0)
        specs = [spec for spec in specs if spec["pool"].get("generation", 0) == newest]
        return specs if all(spec["pool"]["resourceSliceCount"] == len(specs) for spec in specs) else []

    @property
    def devices(self) -> dict[str, Json]:
        """Return the pool's devices by name, or none if a duplicate name makes the pool unusable."""
        devices = [device for spec in self.pool for device in spec.get("devices", ())]
        by_name = {device["name"]: device for device in devices}
        return by_name if len(by_name) == len(devices) else {}

    def put_slice(self, body: Json) -> Json:
        """Create or replace a slice, as another client would."""
        return self._write(body, "v1", self._slices.get(body["metadata"].get("name")), dry_run=False)

    def wipe_slices(self) -> None:
        """Delete every slice, as a kubelet does when it starts."""
        for name in list(self._slices):
            self.feed.publish("DELETED", self._slices.pop(name))

    # Claims

    def add_claim(
        self,
        *devices: str | Json,
        name: str | None = None,
        namespace: str = "default",
        configs: Sequence[Json] = (),
        admin: bool = False,
        consumes: Mapping[str, str] | None = None,
        pods: Sequence[str] | None = None,
    ) -> Claim:
        """Add a claim that is allocated these devices, and the pods that it is reserved for.

        A device is a name, or the fields of an allocation result. A claim with no device is not allocated.
        """
        name = name or f"claim-{next(self._numbers)}"
        status: Json = {}
        if devices:
            allocated = {"results": [claims.result(self._node, each, admin, consumes) for each in devices]}
            if configs:
                allocated["config"] = [claims.config(each) for each in configs]
            status["allocation"] = {"devices": allocated}
            status["reservedFor"] = [
                claims.consumer(self._pods(), self._node, namespace, pod, name)
                for pod in ([f"pod-of-{name}"] if pods is None else pods)
            ]
        claim = self._claims[namespace, name] = Claim(namespace, name, str(uuid4()), status)
        return claim

    def allocate_anew(self, claim: Claim, *devices: str) -> Claim:
        """Give a claim other devices and another pod. It keeps its UID, as a standalone claim does."""
        if (claim.namespace, claim.name) in self._claims:
            self.delete_claim(claim)
        new = self.add_claim(
            *devices, name=claim.name, namespace=claim.namespace, pods=[f"next-of-{claim.name}"]
        )
        new = self._claims[claim.namespace, claim.name] = replace(new, uid=claim.uid)
        return new

    def delete_claim(self, claim: Claim) -> None:
        """Delete the claim and the pods that it is reserved for."""
        del self._claims[claim.namespace, claim.name]
        uids = {consumer["uid"] for consumer in claim.status.get("reservedFor", ())}
        self._pods()[:] = [pod for pod in self._pods() if pod["metadata"].get("uid") not in uids]

    # Requests

    def discover(self, path: str) -> Json | None:
        """Return the discovery or version document at this path, if there is one."""
        versions = [{"groupVersion": f"{GROUP}/{version}", "version": version} for version in self.versions]
        groups = [{"name": GROUP, "versions": versions, "preferredVersion": first} for first in versions[:1]]
        resources = [{"name": name} for name in ("deviceclasses", "resourceclaims", "resourceslices")]
        documents: dict[str, Json] = {
            "/version": {"major": "1", "minor": str(self.minor), "gitVersion": f"v1.{self.minor}.0"},
            "/apis": {"groups": groups},
            **{f"/apis/{GROUP}": group for group in groups},
            **{f"/apis/{each['groupVersion']}": each | {"resources": resources} for each in versions},
        }
        return documents.get(path.rstrip("/"))

    async def watch(self, http: web.BaseRequest, request: Request) -> web.StreamResponse:
        if request.version not in self.versions or request.resource != "resourceslices":
            raise RefusalError(404, NOT_SERVED)
        selector = _selector(request)
        return await self.feed.serve(
            http,
            self.slices,
            lambda each: _in_version(each, request.version) if selects(selector, each) else None,
        )

    def answer(self, request: Request) -> Json:
        if request.version not in self.versions:
            raise RefusalError(404, NOT_SERVED)
        match request.verb, request.resource:
            case "get", "resourceclaims" if claim := self._claims.get((request.namespace, request.name)):
                return claim.body(request.version)
            case "list", "resourceclaims":
                found = (each for each in self._claims.values() if request.namespace in ("", each.namespace))
                return {"metadata": {}, "items": [claim.body(request.version) for claim in found]}
            case "get", "deviceclasses" if request.name in self.classes:
                return {"metadata": {"name": request.name}, "spec": self.classes[request.name]}
            case "list", "resourceslices":
                selector = _selector(request)
                items = [
                    _in_version(each, request.version) for each in self.slices if selects(selector, each)
                ]
                return {"metadata": {"resourceVersion": str(self.feed.version)}, "items": items}
            case verb, "resourceslices" if verb == "create" or request.name in self._slices:
                return _in_version(self._change(request), request.version)
        raise RefusalError(404, f'{request.resource}.{GROUP} "{request.name}" not found')

    def _change(self, request: Request) -> Json:
        body, stored, dry_run = request.body or {}, self._slices.get(request.name), "dryRun" in request.query
        if request.verb in ("create", "update"):
            if body.get("apiVersion", f"{GROUP}/{request.version}") != f"{GROUP}/{request.version}":
                raise RefusalError(400, "the API version in the data does not match the expected one")
            return self._write(body, request.version, stored, dry_run)
        if stored is None or request.verb == "patch":
            raise RefusalError(405, "the stand-in does not patch slices")
        if request.verb == "delete":
            _require_current(body.get("preconditions", {}), stored)
            if not dry_run:
                self.feed.publish("DELETED", self._slices.pop(request.name))
        return stored

    def _write(self, body: Json, version: str, stored: Json | None, dry_run: bool) -> Json:
        spec, now = shapes.decoded(body.get("spec", {}), version), time.strftime("%FT%TZ", time.gmtime())
        shapes.drop_gated(spec, stored["spec"] if stored else {}, self.gates)
        limits.check(spec, self.minor)
        for device in spec.get("devices", ()):
            for taint in device.get("taints", ()):
                taint.setdefault("timeAdded", now)
        given = body.get("metadata", {})
        if stored:
            server_fields = _updated_metadata(given, spec, stored)
        else:
            server_fields = self._created_metadata(given) | {"creationTimestamp": now}
        written = {"metadata": given | server_fields, "spec": spec}
        if not dry_run and written != stored:
            written = self.feed.publish("MODIFIED" if stored else "ADDED", written)
            self._slices[server_fields["name"]] = written
        return written

    def _created_metadata(self, given: Json) -> Json:
        """Validate a new slice's metadata, and return the fields that the server sets."""
        prefix = given.get("generateName", "")[:_GENERATED_PREFIX]
        name = given.get("name") or (prefix and prefix + uuid4().hex[:5])
        if not limits.SUBDOMAIN.fullmatch(name):
            raise shapes.invalid("metadata.name", "name or generateName must be a DNS subdomain")
        if name in self._slices:
            raise RefusalError(409, f'resourceslices.{GROUP} "{name}" already exists')
        if given.get("resourceVersion"):
            raise RefusalError(400, "resourceVersion should not be set on objects to be created")
        if not all(owner.get("uid") for owner in given.get("ownerReferences", ())):
            raise shapes.invalid("metadata.ownerReferences.uid", "must not be empty")
        return {"name": name, "uid": str(uuid4()), "generation": 1}


def _updated_metadata(given: Json, spec: Json, stored: Json) -> Json:
    """Validate an update of a slice, and return the metadata fields that the server sets."""
    old, metadata = stored["spec"], stored["metadata"]
    if given.get("name") != metadata["name"]:
        raise RefusalError(400, "the name of the object does not match the name on the URL")
    _require_current(given, stored)
    if len({(each["driver"], each["nodeName"], each["pool"]["name"]) for each in (spec, old)}) > 1:
        raise shapes.invalid("spec", "driver, nodeName and pool.name are immutable")
    kept = {key: metadata[key] for key in ("name", "uid", "creationTimestamp", "resourceVersion")}
    return kept | {"generation": metadata["generation"] + (spec != old)}


def _require_current(expected: Json, stored: Json) -> None:
    for key in ("uid", "resourceVersion"):
        if expected.get(key) not in (None, "", stored["metadata"][key]):
            raise RefusalError(409, "the object has been modified")


def _selector(request: Request) -> str:
    selector = request.query.get("fieldSelector", "")
    if unknown := {term.partition("=")[0] for term in selector.split(",") if term} - _SELECTABLE:
        raise RefusalError(400, f"field label not supported: {min(unknown)}")
    return selector


def _in_version(stored: Json, version: str) -> Json:
    """Return a stored slice in the form of the requested API version."""
    kind = {"apiVersion": f"{GROUP}/{version}", "kind": "ResourceSlice"}
    return kind | stored | {"spec": shapes.encoded(stored["spec"], version)}
