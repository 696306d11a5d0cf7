"""Keeps this node in the domain of its claim: the entry in the clique, the IMEX daemon, and its peers."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio

from agent.plugin import Context, Event, Finding, RetryLaterError, off_loop, reconcile
from agent.plugin.domains import (
    ComputeDomainSettings,
    DaemonError,
    DriverFiles,
    ImexDaemon,
    Member,
    lost_peers,
    service_in_the_way,
)
from agent.plugin.dra import ClaimError
from agent.plugin.kube import ApiError, Json, Watch
from agent.plugin.loops import Backoff, Cell, Trigger, untracked
from agent.plugin.model import Subject, problems
from agent.plugins.compute_domains import objects
from agent.plugins.compute_domains.clique import Clique
from agent.plugins.compute_domains.stored import ChannelClaim

# The daemon ignores a second signal within 5 s.
_SIGNAL_SECONDS = 5.5
_POLL_SECONDS = 1
_PEERS_SECONDS = 10
_START_SECONDS = 20


class Membership:
    """Runs while a claim is prepared. A cancellation leaves the daemon running, and the entry in place."""

    def __init__(self, context: Context[ComputeDomainSettings], node: str, claim: Cell[ChannelClaim]) -> None:
        self.is_ready = Cell(False)
        self.claim_uid = claim.current.uid
        self.obstacle: str | None = None
        self._context = context
        self._node = node
        self._claim = claim
        domain, self._clique_id = claim.current.domain, claim.current.clique
        namespace = context.state.settings.current.namespace
        self._clique = Clique(context.api, namespace, domain, self._clique_id or objects.no_clique(node))
        self._target = objects.cliques(namespace)
        self._object = Cell[Json | None](None)
        self._entry_is_stale = Trigger()
        self._daemon = ImexDaemon(context.state, context.host, domain)
        self._is_up = Cell[bool | None](None if self._clique_id else True)
        """Whether the daemon is ready. None until it has been asked."""
        self._has_served = bool(self._daemon.members)
        """Whether a job may count on the daemon. One that hangs before it ends is no longer ready by then."""
        # The last agent may have signalled just now, or may have died before it could.
        self._signalled_at, self._owes_signal = anyio.current_time(), self._daemon.process.pid is not None
        self._peers_at, self._unreached = 0.0, list[Member]()

    async def run(self) -> None:
        def on_objects(found: Mapping[str, Json]) -> None:
            self._object.set(next(iter(found.values()), {}))

        watch = Watch(
            self._context.api, self._target, f"metadata.name={self._clique.name}", on_objects, lambda _: None
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch.run)
            if self._clique_id:
                report = partial(self._report, "daemon")
                tasks.start_soon(partial(reconcile, self._keep_daemon, retry=Backoff(0.5, 30), report=report))
            await reconcile(
                self._keep_entry, wake_on=[self._entry_is_stale], report=partial(self._report, "entry")
            )

    def _address(self) -> str:
        node = self._context.state.node.current
        return str(self._context.settings.address or (node and node.address) or "")

    async def _keep_entry(self) -> None:
        found, address, claim = self._object.current, self._address(), self._claim.current
        if not address:
            self.obstacle = "the Node has no InternalIP. Set computeDomains.address"
            return
        running = self._daemon.own if self._daemon.process.pid else None
        address, index = (running.address, running.number) if running else (address, claim.index)
        is_up, entries = self._is_up.current, objects.entries_of(found or {})
        present = next((entry for entry in entries if entry["nodeName"] == self._node), None)
        if is_up is None and claim.ready_in and (present or found is None):
            return  # a new agent must not make a running member look NotReady
        own = {"nodeName": self._node, "ipAddress": address, "cliqueID": self._clique_id or ""}
        is_displaced = bool(running and present and present.get("index") != index)
        own["status"] = "Ready" if is_up and not is_displaced else "NotReady"
        try:
            if not (present and own.items() <= present.items()):
                found = await self._clique.join(own, index)
                present = next(
                    entry for entry in objects.entries_of(found) if entry["nodeName"] == self._node
                )
                self._object.set(found)
        except ApiError as error:
            raise RetryLaterError(error.finding(), after=error.retry_after) from None
        except ClaimError as error:
            raise RetryLaterError(
                problems.IMEX_FAILED.found(f"This node cannot join its domain: {error}.")
            ) from None
        self._claim.set(replace(self._claim.current, index=present.get("index")))
        self.is_ready.set(bool(is_up))
        message = "This node's entry was removed from its clique, and another node has taken its place."
        self._report("place", [problems.IMEX_INTERRUPTED.found(message)] if is_displaced else [])

    async def _keep_daemon(self) -> float | None:
        state, process = self._context.state, self._daemon.process
        try:
            if state.controls.current.release and process.pid and await self._is_unused():
                await self._daemon.stop()
                self._has_served = False
            elif process.pid:
                await self._attend()
                self._daemon.report()
                return _POLL_SECONDS
            elif await self._start():
                return 0
        except (DaemonError, OSError) as error:
            self._is_up.set(False)
            in_the_way = [] if process.pid else await off_loop(service_in_the_way, self._context.host)
            failed = problems.IMEX_FAILED.found(
                f"The IMEX daemon fails: {error}.", evidence=[f"Its log is {process.log}"]
            )
            raise RetryLaterError((*in_the_way, failed)[0]) from None
        self._is_up.set(False)
        return None

    async def _is_unused(self) -> bool:
        """Say whether no job can be using the daemon. Under a release, nobody else asks who holds a GPU."""
        holders = await self._context.ledger.refresh(processes=False)
        # Virtual machines and network cards do not count. With no GPU listed, nothing tells them apart.
        devices = {device.uuid for gpu in self._context.inventory.gpus for device in gpu.devices}
        held = holders.allocations_on(devices) if devices else holders.allocations
        return not (held or holders.unknowns())

    async def _start(self) -> bool:
        """Start the daemon, and wait for its first answer. Return False if something must come first."""
        process, snapshot, settings = self._daemon.process, self._context.inventory, self._context.settings
        if self._has_served:
            self._has_served = False
            self._daemon.report()
            self._is_up.set(False)
            if not self._context.state.controls.current.release:
                message = f"The IMEX daemon has ended under its job: {process.last_words()}"
                self._report(
                    "ended",
                    [problems.IMEX_INTERRUPTED.found(message, evidence=[f"Its log is {process.log}"])],
                )
        members = objects.members_of(self._object.current or {})
        own = next((each for each in members if each.node == self._node), None)
        if not (own and snapshot.driver) or self._context.state.controls.current.release:
            return False
        entries = objects.entries_of(self._object.current or {})
        # A daemon keeps the address that it starts with, and the entry would follow it.
        if (self._node, self._address()) not in [(each["nodeName"], each["ipAddress"]) for each in entries]:
            self._entry_is_stale.fire()
            return False
        if await off_loop(service_in_the_way, self._context.host):
            raise DaemonError("another one runs")
        files, ports = DriverFiles.of(snapshot, snapshot.driver), (settings.port, settings.command_port)
        await self._daemon.start(snapshot.driver, files, members, own, ports)
        self._signalled_at, self._owes_signal = -_SIGNAL_SECONDS, False
        self._peers_at = anyio.current_time()
        with anyio.move_on_after(_START_SECONDS):
            while process.pid:
                with suppress(DaemonError):
                    if await self._daemon.state() == "READY":
                        return True
                await anyio.sleep(0.05)
            raise DaemonError(f"it ends at once: {process.last_words()}")
        return True

    async def _attend(self) -> None:
        now = anyio.current_time()
        is_due = now - self._peers_at > _PEERS_SECONDS
        # A signal before its first answer could end it.
        if (is_due or not self._is_up.current) and (answer := await self._daemon.state()) != "READY":
            self._tell_of_members(now)
            raise DaemonError(f"it says {answer[:100]}")
        self._has_served = True
        self._is_up.set(True)
        self._tell_of_members(now)
        if is_due and not self._owes_signal:
            self._peers_at = now
            await self._check_peers()

    async def _check_peers(self) -> None:
        try:
            earlier, self._unreached = self._unreached, await self._daemon.unreached()
        except DaemonError as error:  # that asks every peer, so it says nothing about this daemon
            self._report(
                "peers",
                [problems.IMEX_PEER_LOST.found(f"The IMEX daemon's peers cannot be listed: {error}.")],
            )
        else:  # a peer that has only just joined gets one round to connect
            self._report("peers", list(lost_peers([each for each in self._unreached if each in earlier])))

    def _tell_of_members(self, now: float) -> None:
        if (own := self._daemon.own) and (found := self._object.current) is not None:
            self._owes_signal |= self._daemon.write_members(objects.members_of(found), own)
        if self._owes_signal and now - self._signalled_at > _SIGNAL_SECONDS:
            self._daemon.look_names_up()
            self._signalled_at, self._owes_signal = now, False

    def _report(self, topic: str, findings: list[Finding]) -> None:
        with untracked():
            claim, standing = self._claim.current, self._context.state.findings.current.all
        for finding in findings:
            self.obstacle = f"{finding.message} {finding.fix}"
            for name, uid in claim.pods if finding not in standing else ():
                self._context.announce(replace(Event.of(finding), pod=Subject(claim.namespace, name, uid)))
        self._context.report(findings, topic=f"member/{topic}")
