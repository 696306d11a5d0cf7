"""Slots limit how many nodes of a fleet repair or upgrade themselves at once. Each is a Lease.

The chart makes the Leases. Argo CD applies none, so an agent that takes a missing slot makes its Lease.

A slot never expires: a node that reboots cannot renew one, and one that never returns is the reason to stop.
"""

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from random import shuffle
from time import monotonic
from typing import Literal

from agent.kube.api import Api, Json, Target
from agent.kube.errors import ApiError
from agent.model.node import PREFIX
from agent.model.text import printable

Pool = Literal["reset", "node"]
"""A `reset` slot is for resetting GPUs, and a `node` slot for taking a whole node out of service."""

POOL_LABEL = f"{PREFIX}slot"
_PURPOSE, _STARTS = f"{PREFIX}purpose", f"{PREFIX}starts"
_HOUR = 3600
_LOOK_FOR_NODES_SECONDS = 120
_HOLDERS_SHOWN = 5


class Slot:
    """This node's claim on one pool, for one purpose. Only the Leases say whether it holds a slot."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        node: str,
        pool: Pool,
        purpose: str,
        names: Sequence[str] | None = None,
    ) -> None:
        """`names` are the pool's slots. Without them, the pool is the Leases that have its label."""
        self._names = names
        self._api, self._namespace, self._node = api, namespace, node
        self._pool, self._purpose = pool, purpose
        self._looked_for_nodes = -inf
        self.is_held: bool | None = None
        """Whether the node held a slot when it last looked. None until it has."""

    async def take(self, starts_per_hour: int | None = None) -> str | None:
        """Try once to hold a slot. Return None if the node holds one now, and otherwise why it does not.

        A slot that has been taken `starts_per_hour` times in the last hour is passed over.
        """
        try:
            leases = await self._list()
            if self.is_held:
                return None
            free = [lease for lease in leases if not _holder(lease)] or await self._of_deleted_nodes(leases)
            shuffle(free)  # so that waiting nodes seldom try the same one
            now = self._api.clock.now()
            rested = [lease for lease in free if len(_starts(lease, now)) < (starts_per_hour or inf)]
            if await self._take_one(rested, counted=starts_per_hour is not None):
                self.is_held = True
                return None
        except ApiError as error:
            return f"No {self._pool} slot can be taken. {error.finding().message}"
        if not leases:
            return f"The namespace {self._namespace} has no {self._pool} slot; see docs/repair.md#slots."
        if free and not rested:
            return f"Each free {self._pool} slot has been taken {starts_per_hour} times within an hour."
        holders = ", ".join(sorted(filter(None, map(_holder, leases)))[:_HOLDERS_SHOWN]) or "other nodes"
        return printable(f"Every {self._pool} slot is held, by {holders}.")

    async def free(self) -> None:
        """Free the slot, if the node holds one. Raises ApiError."""
        for lease in filter(self._is_ours, await self._list()):
            annotations = {key: value for key, value in _annotations(lease).items() if key != _PURPOSE}
            await self._update(lease, {}, annotations)
        self.is_held = False

    async def _take_one(self, leases: list[Json], *, counted: bool) -> bool:
        for lease in leases:
            annotations = _annotations(lease) | {_PURPOSE: self._purpose}
            if counted:
                now = self._api.clock.now()
                annotations[_STARTS] = " ".join(map(str, [*_starts(lease, now), int(now)]))
            try:
                await self._update(lease, {"holderIdentity": self._node}, annotations)
            except ApiError as error:
                # Another node was quicker, or the slot belongs to another release in this namespace.
                lost = (409,) if "resourceVersion" in lease["metadata"] else (409, 422)
                if error.status not in lost and (error.status != 403 or lease is leases[-1]):
                    raise
            else:
                return True
        return False

    async def _of_deleted_nodes(self, leases: list[Json]) -> list[Json]:
        if monotonic() - self._looked_for_nodes < _LOOK_FOR_NODES_SECONDS:
            return []
        self._looked_for_nodes, orphans = monotonic(), []
        for lease in leases:
            with suppress(ApiError):  # a holder that is no Node's name is refused as a selector
                nodes = await self._api.call(
                    "list", Target("nodes"), fieldSelector=f"metadata.name={_holder(lease)}"
                )
                orphans += [] if nodes.get("items") else [lease]
        return orphans

    async def _list(self) -> list[Json]:
        found = await self._api.call("list", self._target(), labelSelector=f"{POOL_LABEL}={self._pool}")
        leases: list[Json] = found.get("items") or []
        if self._names is not None:
            existing = {lease["metadata"]["name"]: lease for lease in leases}
            labels = {POOL_LABEL: self._pool}
            leases = [
                existing.get(name) or {"metadata": {"name": name, "labels": labels}} for name in self._names
            ]
        self.is_held = any(map(self._is_ours, leases))
        return leases

    async def _update(self, lease: Json, spec: Json, annotations: dict[str, str]) -> None:
        """Write the Lease. Its resourceVersion makes that fail if somebody else has written it meanwhile.

        With no resourceVersion, this makes a missing Lease and fails on any other. Unlike a POST, such a
        request has the name in its path, so RBAC can limit it to the names of the slots.
        """
        kind = {"apiVersion": self._target().group_version, "kind": "Lease"}
        body = lease | kind | {"metadata": lease["metadata"] | {"annotations": annotations}, "spec": spec}
        await self._api.call("update", self._target(lease["metadata"]["name"]), body)

    def _is_ours(self, lease: Json) -> bool:
        return _holder(lease) == self._node and _annotations(lease).get(_PURPOSE) == self._purpose

    def _target(self, name: str = "") -> Target:
        return Target("leases", name, self._namespace, "coordination.k8s.io/v1")


def _holder(lease: Json) -> str:
    return str(lease.get("spec", {}).get("holderIdentity") or "")


def _annotations(lease: Json) -> dict[str, str]:
    return dict(lease["metadata"].get("annotations") or {})


def _starts(lease: Json, now: float) -> list[int]:
    """Return when the slot was taken in the last hour. A time far ahead comes from a wrong clock."""
    words = _annotations(lease).get(_STARTS, "").split()
    return [
        int(word) for word in words if word.isdecimal() and len(word) < 12 and abs(now - int(word)) < _HOUR
    ]
