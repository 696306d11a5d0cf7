"""Elects one agent of the cluster by a Lease. Two leaders at once do no harm, so no clock is trusted."""

import random
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic

import anyio

from agent.plugin import Context, Finding, RetryLaterError, reconcile
from agent.plugin.domains import ComputeDomainSettings
from agent.plugin.kube import ApiError, Json, Target, served_version
from agent.plugin.loops import Backoff, Cell
from agent.plugin.model import PREFIX, problems

LEASE = "gpu-node-agent-compute-domains"
_FLEET = f"{PREFIX}nodes"
# Only NVIDIA's chart makes this class, for the daemon pods of its controller.
_NVIDIAS_CLASS = "compute-domain-daemon.nvidia.com"
_FLEET_READS_PER_SECOND = 10
_MAX_PAUSE_SECONDS = 1000
_RESIGN_SECONDS = 2


class Election:
    """Keeps `is_leader` true while this agent holds the Lease. Followers read it, and watch nothing."""

    def __init__(self, context: Context[ComputeDomainSettings], node: str) -> None:
        self.is_leader = Cell(False)
        self.has_rival = Cell(False)
        """Whether NVIDIA's class exists. The Lease is then free, so each agent comes to look."""
        self._context = context
        self._node = node
        namespace = context.state.settings.current.namespace
        self._target = Target("leases", LEASE, namespace, "coordination.k8s.io/v1")
        self._held: Json | None = None
        self._seen: tuple[str, float] = "", 0

    async def run(self) -> None:
        try:
            await reconcile(self._step, retry=Backoff(1, 300), report=self._report)
        finally:
            await self._resign()

    async def _resign(self) -> None:
        """Free the Lease, so that the others need not wait out the term."""
        held, self._held = self._held, None
        self.is_leader.set(False)
        if held:
            with anyio.move_on_after(_RESIGN_SECONDS, shield=True), suppress(ApiError):
                await self._context.api.call("update", self._target, held | {"spec": {}})

    async def _step(self) -> float:
        term, lease = self._context.settings.lease_seconds, None
        try:
            lease = await self._read()
            if lease and (pause := self._pause(lease, term)):
                self._held = None
                self.has_rival.set(False)
                return pause
            self.has_rival.set(has_rival := await self._finds_rival())
            if has_rival:
                await self._resign()
                raise RetryLaterError(problems.DOMAINS_TAKEN.found(), after=self._follow_seconds(lease, term))
            self._held = await self._write(lease, term)
        except ApiError as error:
            # While nobody can lead, every agent gets this far.
            pause = self._follow_seconds(lease, term) if error.verb == "update" and not self._held else 0
            raise RetryLaterError(error.finding(), after=max(error.retry_after, pause)) from None
        finally:
            self.is_leader.set(self._held is not None)
        return term / 3

    def _pause(self, lease: Json, term: float) -> float:
        """Return how long to wait before the next look, or 0 if this agent may write the Lease."""
        spec, version = lease.get("spec") or {}, lease["metadata"]["resourceVersion"]
        if spec.get("holderIdentity") in (None, "", self._node):
            return 0
        if version != self._seen[0]:
            self._seen = version, monotonic()
        # A leader renews three times in a term. Whoever sees it late looks again as the term ends, but
        # watches for half a term in any case, since the clocks may differ.
        term = min(spec.get("leaseDurationSeconds") or term, _MAX_PAUSE_SECONDS)
        age = self._context.api.clock.seconds_since(spec.get("renewTime"))
        watched = monotonic() - self._seen[1]
        left = min(term - watched, max(term / 2 - watched, term - age))
        return 0 if left <= 0 else left if age > term / 2 else self._follow_seconds(lease, term)

    def _follow_seconds(self, lease: Json | None, term: float) -> float:
        """Return a pause with which all followers together stay below a fixed rate."""
        nodes = str(((lease or {}).get("metadata", {}).get("annotations") or {}).get(_FLEET, ""))
        spread = int(nodes) / _FLEET_READS_PER_SECOND if nodes.isdecimal() and len(nodes) < 9 else 0
        return min(max(term / 3, spread), _MAX_PAUSE_SECONDS) * random.uniform(0.5, 1.5)

    async def _read(self) -> Json | None:
        try:
            return await self._context.api.call("get", self._target)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def _finds_rival(self) -> bool:
        if not (version := await served_version(self._context.api)):
            raise RetryLaterError(problems.DOMAIN_API_MISSING.found(), after=60)
        try:
            await self._context.api.call("get", Target("deviceclasses", _NVIDIAS_CLASS, "", version))
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return True

    async def _write(self, lease: Json | None, term: int) -> Json | None:
        """Take or renew the Lease, and return it. Return None if another was quicker."""
        api = self._context.api
        page = await api.call("list", Target("nodes"), limit="1")
        nodes = 1 + (page["metadata"].get("remainingItemCount") or 0)
        metadata: Json = dict(lease["metadata"]) if lease else {"name": LEASE}
        metadata["annotations"] = (metadata.get("annotations") or {}) | {_FLEET: str(nodes)}
        now = datetime.fromtimestamp(api.clock.now(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._node, "leaseDurationSeconds": term, "renewTime": now}
        body = {"apiVersion": self._target.group_version, "kind": "Lease", "metadata": metadata, "spec": spec}
        try:
            return await api.call("update", self._target, body)  # which makes a missing one
        except ApiError as error:
            # Making one that has come to exist gives 422, but so does an admission policy.
            if error.status == 409 or (error.status == 422 and not lease and await self._read()):
                return None
            raise

    def _report(self, findings: list[Finding]) -> None:
        self._context.report(findings, topic="leader")
