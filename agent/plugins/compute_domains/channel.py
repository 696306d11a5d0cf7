"""Prepares and unprepares the claim for this node's IMEX channel. Neither needs the leader."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import anyio
import orjson

from agent.plugin import Context, NvmlError, RetryLaterError, Wish, reconcile, until
from agent.plugin.domains import (
    ComputeDomainSettings,
    ImexDaemon,
    character_majors,
    disagreement,
    imex_channel_count,
    imex_domains_on_host,
    service_state,
)
from agent.plugin.dra import ClaimError, ClaimReader, Prepared, is_abandoned, require_ended
from agent.plugin.injection import cdi_directory, cdi_objection, is_agents_claim_spec
from agent.plugin.kube import ApiError, Json
from agent.plugin.loops import Cell, untracked
from agent.plugin.model import BOOT_ID, DriverState, HostPath, Runtime, Subject, problems, under
from agent.plugins.compute_domains import objects
from agent.plugins.compute_domains.clique import Clique
from agent.plugins.compute_domains.member import Membership
from agent.plugins.compute_domains.objects import CHANNEL, DOMAIN_KEY, DRIVER
from agent.plugins.compute_domains.stored import ChannelClaim, ChannelClaims

CHANNELS = "nvidia-caps-imex-channels"
_KIND = f"k8s.{DRIVER}/claim"
_MOST_CHANNELS = 2048
# The kubelet gives up after 45 s, and asks again a minute later.
_WAIT_SECONDS = 40
_LEAVE_SECONDS = 5
_STALE_SECONDS = 30


class Channel:
    """A node has one channel, so one claim and one domain at a time."""

    def __init__(self, context: Context[ComputeDomainSettings], reader: ClaimReader) -> None:
        self.pool = reader.node
        self._context = context
        self._reader = reader
        self._claims = ChannelClaims(context)
        self._membership = Cell[Membership | None](None)
        self._turn = anyio.Lock()
        self._label_node()
        self._claims.feeds(self._label_node)

    @property
    def claim(self) -> ChannelClaim | None:
        return next((claim for claim in self._claims.current if not claim.is_ending), None)

    @property
    def has_claims(self) -> bool:
        return bool(self._claims.current)

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reconcile, self._leave_cliques)
            tasks.start_soon(reconcile, self._remove_other_specs)
            tasks.start_soon(reconcile, self._drop_if_stale)
            while True:
                await self._end_other_daemons()
                if (claim := self._membership_claim()) is None:
                    await until(self._membership_claim)
                else:
                    await self._be_member(claim)

    async def prepare(self, subject: Subject) -> Sequence[Prepared]:
        boot = self._context.host.text(BOOT_ID)
        with anyio.move_on_after(_WAIT_SECONDS):
            async with self._turn:
                claim = self.claim
                if not (claim and claim.uid == subject.uid and claim.ready_in == boot):
                    claim = await self._admit(subject)
                    await self._wait_for_imex(claim)
                name = self._write_spec(claim)
                self._put(replace(self.claim or claim, ready_in=boot))
                await self._claims.written()
                self._context.log.info("Prepared", claim=claim, domain=claim.domain, clique=claim.clique)
                return [Prepared(claim.request, CHANNEL, name, None)]
        membership = self._membership.current
        raise ClaimError(
            f"IMEX is not ready: {(membership and membership.obstacle) or 'it is still starting'}"
        )

    async def unprepare(self, subject: Subject) -> None:
        """End the daemon, and then leave the clique. Without an API server, the leaving happens later."""
        await require_ended(self._context, subject, (each.as_claim() for each in self._claims.current))
        async with self._turn:
            await self._end(subject.uid or "")

    async def _end(self, uid: str) -> None:
        remove_spec(self._context, uid)
        if (claim := self.claim) and claim.uid == uid:
            self._put(replace(claim, is_ending=True))
            await until(lambda: all(each.uid != uid for each in self._claims.current), _LEAVE_SECONDS)
            await self._claims.written()
            self._context.log.info("Unprepared", claim=claim)
        elif not self._claims.current:  # both records are lost, and a node has only one claim
            for domain in imex_domains_on_host(self._context.host):
                await end_daemon(self._context, domain)

    async def _drop_if_stale(self) -> float | None:
        """End a claim that this boot has not prepared and no pod wants. The kubelet may not know of it."""
        claim = self.claim
        if not claim or claim.ready_in == self._context.host.text(BOOT_ID):
            return None
        if not self._turn.locked() and await self._is_stale(claim):
            async with self._turn:
                if self.claim == claim:
                    await self._end(claim.uid)
        return _STALE_SECONDS

    async def _is_stale(self, claim: ChannelClaim) -> bool:
        try:
            document = await self._reader.claim(Subject(claim.namespace, claim.name, claim.uid))
        except ApiError as error:
            raise RetryLaterError(after=error.retry_after) from None
        return await is_abandoned(self._context, claim.as_claim(), document)

    async def _admit(self, subject: Subject) -> ChannelClaim:
        try:
            document = await self._reader.claim(subject)
            request = self._request_in(document)
            domain, has_all = objects.channel_config(document or {})
            listing = await self._context.api.call("list", objects.domains(subject.namespace))
        except ApiError as error:
            raise ClaimError(f"the claim or its ComputeDomain cannot be read: {error}") from None
        # This is also what keeps one tenant out of another's domain.
        if all(each["metadata"]["uid"] != domain for each in listing.get("items") or ()):
            raise ClaimError(
                f"the namespace {subject.namespace} has no ComputeDomain with the UID {domain[:64]}"
            )
        consumers = (document or {})["status"].get("reservedFor") or ()
        pods = tuple((each["name"], each["uid"]) for each in consumers if each.get("resource") == "pods")
        clique, host_managed = await self._read_clique(), self._context.settings.host_managed
        claim = ChannelClaim(
            subject.uid or "",
            subject.namespace,
            subject.name,
            request,
            pods,
            domain,
            has_all and not host_managed,  # the host's service may give the others to other users
            clique,
            host_managed,
        )
        if (other := self.claim) and replace(other, index=None, ready_in=None, pods=pods) != claim:
            if other.uid != claim.uid and await self._context.ledger.is_running(other.as_claim()):
                raise ClaimError(f"this node's channel is still held by claim {other}")
            await self._end(other.uid)
        self._put(replace(claim, index=self.claim.index if self.claim else None))
        await self._claims.written()
        return claim

    def _request_in(self, document: Json | None) -> str:
        allocation = ((document or {}).get("status") or {}).get("allocation") or {}
        for result in (allocation.get("devices") or {}).get("results") or ():
            if (result["driver"], result["pool"], result["device"]) == (DRIVER, self.pool, CHANNEL):
                return str(result["request"]).partition("/")[0]
        raise ClaimError(f"the claim is gone, or does not have the channel of {self.pool}")

    async def _read_clique(self) -> str | None:
        """Return the clique of the node's GPUs. One that is late must not be taken for none."""
        context = self._context
        await until(
            lambda: context.inventory.state is not DriverState.STARTING and context.state.runtime.current
        )
        runtime = context.state.runtime.current or Runtime()
        if objection := cdi_objection(context.state.settings.current.injection, runtime):
            raise ClaimError(f"no claim can be prepared, because {objection.reason}")
        if context.inventory.driver is None:
            raise ClaimError("the driver is not in use on this node")
        await until(lambda: not context.nvml.is_closed.current)
        gpus = []
        for gpu in context.inventory.gpus:
            with suppress(NvmlError):  # a GPU that does not answer is not on offer either
                clique, is_settled = await context.nvml.ask(gpu, "clique")
                if not is_settled:
                    raise ClaimError(f"GPU {gpu.index} has not joined its NVLink fabric")
                gpus.append(replace(gpu, clique=clique))
        if not gpus or len({gpu.clique for gpu in gpus}) > 1:
            finding = next(disagreement(gpus), None)
            raise ClaimError(
                finding.in_words if finding else "not all of this node's GPUs tell their NVLink clique"
            )
        return gpus[0].clique

    async def _wait_for_imex(self, claim: ChannelClaim) -> None:
        if not claim.host_managed:
            await until(
                lambda: (it := self._membership.current) and it.claim_uid == claim.uid and it.is_ready.current
            )
        elif claim.clique and (driver := self._context.inventory.driver):
            state = await service_state(self._context.host, driver)
            if state != "READY":
                raise ClaimError(f"{problems.IMEX_SERVICE_NOT_READY.found().in_words} It says: {state}")

    def _membership_claim(self) -> ChannelClaim | None:
        return claim if (claim := self.claim) and not claim.host_managed else None

    async def _be_member(self, claim: ChannelClaim) -> None:
        own = Cell(claim)
        own.feeds(
            lambda: (
                self._put(replace(it, index=own.current.index))
                if (it := self.claim) and it.uid == claim.uid
                else None
            )
        )
        self._membership.set(membership := Membership(self._context, self.pool, own))
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(membership.run)
                await until(
                    lambda: not (it := self.claim) or (it.uid, it.clique) != (claim.uid, claim.clique)
                )
                tasks.cancel_scope.cancel()
        finally:
            self._membership.set(None)
        self._context.state.findings.withdraw(f"{self._context.name}/member/")
        await end_daemon(self._context, claim.domain)

    async def _end_other_daemons(self) -> None:
        """End what a crash has left. A daemon with no record at all may still have a job."""
        for domain in imex_domains_on_host(self._context.host) - {(it := self.claim) and it.domain}:
            if self.claim or any(each.domain == domain for each in self._claims.current):
                await end_daemon(self._context, domain)

    def _remove_other_specs(self) -> None:
        """Remove what an earlier agent could not. A spec with no record at all may still have a job."""
        own, host = self.claim and _spec_path(self._context, self.claim.uid), self._context.host
        try:
            for path in host.glob(_spec_path(self._context, "*")) if self._claims.are_on_record else ():
                if path != own and is_agents_claim_spec(host.text(path)):
                    self._context.files.discard(path)
        except OSError:
            raise RetryLaterError from None

    async def _leave_cliques(self) -> float | None:
        namespace = self._context.state.settings.current.namespace
        for claim in [each for each in self._claims.current if each.is_ending]:
            current = self.claim
            is_taken_over = current and (current.domain, current.clique) == (claim.domain, claim.clique)
            if not is_taken_over and claim.domain in imex_domains_on_host(self._context.host):
                return 0.05  # its daemon goes first
            if not (is_taken_over or claim.host_managed):
                clique = Clique(
                    self._context.api, namespace, claim.domain, claim.clique or objects.no_clique(self.pool)
                )
                try:
                    await clique.leave(self.pool)
                except ApiError as error:
                    raise RetryLaterError(after=error.retry_after) from None
            self._claims.set(tuple(each for each in self._claims.current if each != claim))
        return None

    def _put(self, claim: ChannelClaim) -> None:
        """Record the claim in place of the one that has the channel."""
        self._claims.set((*(each for each in self._claims.current if each.is_ending), claim))

    def _label_node(self) -> None:
        with untracked():
            claim = self.claim
        self._context.wish(Wish(labels={DOMAIN_KEY: claim.domain} if claim else {}))

    def _write_spec(self, claim: ChannelClaim) -> str | None:
        """Write the CDI spec, and return its device's name. With no clique, a container gets nothing."""
        if not claim.clique:
            return None
        if (count := imex_channel_count(self._context.host)) == 0:
            raise ClaimError("the kernel module has no IMEX channels, since it has NVreg_ImexChannelCount=0")
        if not (major := character_majors(self._context.host).get(CHANNELS)):
            raise ClaimError(f"/proc/devices has no {CHANNELS}. The driver is not loaded, or is too old")
        nodes = [
            {
                "path": f"/dev/{CHANNELS}/channel{n}",
                "type": "c",
                "major": major,
                "minor": n,
                "fileMode": 0o666,
            }
            for n in range(min(count or _MOST_CHANNELS, _MOST_CHANNELS) if claim.has_all_channels else 1)
        ]
        device = {"name": f"{claim.uid}-{CHANNEL}", "containerEdits": {"deviceNodes": nodes}}
        spec = {"cdiVersion": "0.5.0", "kind": _KIND, "devices": [device]}
        path = _spec_path(self._context, claim.uid)
        try:
            self._context.files.write(path, orjson.dumps(spec))
        except OSError as error:
            raise ClaimError(f"{path} cannot be written: {error.strerror}") from None
        return f"{_KIND}={device['name']}"


async def end_daemon(context: Context[ComputeDomainSettings], domain: str) -> None:
    daemon = ImexDaemon(context.state, context.host, domain)
    await daemon.stop()
    await daemon.process.remove()


def remove_spec(context: Context[ComputeDomainSettings], uid: str) -> None:
    context.files.discard(_spec_path(context, uid))


def _spec_path(context: Context[ComputeDomainSettings], uid: str) -> HostPath:
    state = context.state
    directory = cdi_directory(state.settings.current.injection, state.runtime.current or Runtime())
    return under(directory, f"k8s.{DRIVER}-claim_{uid}.yaml")
