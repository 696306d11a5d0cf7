"""Keeps the inventory true while drivers come, go and change, and lets go of the driver when asked."""

import posixpath
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from time import monotonic

import anyio

from agent.core.errors import FatalError
from agent.core.log import Log
from agent.core.reconcile import Backoff, Trigger, next_round, reconcile, until, untracked
from agent.driver.layouts import CONTAINER_ROOT, OPERATOR_CONTAINER_READY
from agent.driver.scanner import Scanner
from agent.host.blocking import poll_off_loop
from agent.host.looks import UnreadableError, unreadable
from agent.host.programs import running_driver_programs
from agent.host.tree import Host
from agent.host.watch import DirectoryWatch
from agent.model import problems
from agent.model.controls import VGPU_HOST_LABEL
from agent.model.devices import Gpu
from agent.model.driver import Driver, Flaw
from agent.model.findings import Finding
from agent.model.inventory import DriverState, Snapshot
from agent.nvml.access import Nvml
from agent.nvml.session import Session
from agent.settings.core import DriverSettings
from agent.state.shared import State
from agent.state.vfio import set_apart, vfio_terms

_POLL_SECONDS = 0.5
_WAITING_POLL_SECONDS, _SETTLED_POLL_SECONDS = 0.2, 1
_RESCAN_SECONDS = 10
_RELEASE_SECONDS = 10
_WITHOUT_DRIVER = (DriverState.WAITING, DriverState.NO_GPU)

log = Log("driver")
# If the driver is still there after this long, the file went for another reason.
_STOP_SECONDS = 120


class DriverWatcher:
    """Owns the inventory: it scans the driver and the GPUs, and is the only one to publish a snapshot."""

    def __init__(self, state: State, host: Host, *, read_only: bool = False) -> None:
        self._state = state
        self._gpu_has_hung = Trigger()
        report = None if read_only else state.findings.report
        self._scanner = Scanner(host, self._gpu_has_hung.fire, report, lambda: state.has_published_slices)
        self.nvml = Nvml(self._scanner.workers, self._locate)
        self._scanned = Snapshot()
        self._container = DriverContainerWatch(host)
        self._recovered = False
        self._scanning = anyio.Lock()
        self._published = Snapshot()
        for cell in (state.settings, state.requests, state.rebound):
            cell.feeds(self._show)

    @property
    def latest(self) -> Snapshot:
        """Return the last scan. While the inventory is frozen, it can be newer than the published one."""
        return self._set_apart(self._scanned)

    @asynccontextmanager
    async def inventory_frozen(self, gpus: Collection[str]) -> AsyncIterator[None]:
        """Publish no snapshot and run no CUDA check inside. Afterwards, read these GPUs again and publish."""
        async with self._scanning, self._scanner.workers.without_cuda_checks(_RELEASE_SECONDS):
            try:
                yield
            except Exception:  # the inventory must show how far a failed change got
                self._publish(await self._scan_unless_released(gpus))
                raise
            self._publish(await self._scan_unless_released(gpus))

    @asynccontextmanager
    async def nvml_closed(self) -> AsyncIterator[None]:
        """Close every NVML handle inside, as a reset needs. The other GPUs stay on offer."""
        self.nvml.is_closed.set(True)
        try:
            await self._scanner.close(_RELEASE_SECONDS)
            try:
                yield
            finally:
                self._scanned = await self._scan_unless_released()  # a GPU's minor number can change
        finally:
            self.nvml.is_closed.set(False)

    def _locate(self, gpu: Gpu) -> tuple[Session, int] | None:
        """Find a GPU in NVML. When one leaves or returns, the others' indices shift before anybody knows."""
        with untracked():
            latest = self._state.inventory.current if self._scanned is self._published else self.latest
            is_closed = self.nvml.is_closed.current
        if is_closed or not self._scanner.session or any(it.uuid == gpu.uuid for it in latest.detached):
            return None
        return self._scanner.session, next((it for it in latest.gpus if it.uuid == gpu.uuid), gpu).nvml_index

    def reread_links(self, gpus: Iterable[str]) -> None:
        self._scanner.topology.doubt(gpus)

    async def first_scan(self) -> Snapshot:
        inventory = self._state.inventory
        await until(lambda: inventory.current.state is not DriverState.STARTING)
        return inventory.current

    async def run(self) -> None:
        try:
            while True:
                if not self._release_cause():
                    async with anyio.create_task_group() as tasks:
                        tasks.start_soon(self._follow)
                        tasks.start_soon(self._probe_unresponsive_gpus)
                        await self._until_asked(to_release=True)
                        tasks.cancel_scope.cancel()
                await self._release()
        finally:
            await self._scanner.close()

    def _release_cause(self) -> str | None:
        # With every GPU on VFIO the inventory names no driver, though NVML may still be open.
        in_use = self._state.inventory.current.driver or self._published.driver
        return self._state.controls.current.release or self._container.cause(in_use)

    async def _scan_unless_released(self, changed: Collection[str] | None = None) -> Snapshot:
        if not self._release_cause():
            snapshot = await self._scanner.scan(self._state.settings.current.driver, changed)
            if not self._release_cause():
                return snapshot
            await self._scanner.close()  # the request came during the scan, which has opened NVML again
        return await self._with_current_bus()

    async def _with_current_bus(self) -> Snapshot:
        """Return the published snapshot with the cards read again. GPUs on VFIO serve on under a release."""
        cards, known = await self._scanner.read_bus()
        kept = self._published
        if not (cards and any(card.vfio for card in (*cards, *kept.cards))):
            return kept
        listed = {gpu.uuid for gpu in kept.gpus}
        return replace(kept, cards=cards, absent=tuple(gpu for gpu in known if gpu.uuid not in listed))

    async def _until_asked(self, *, to_release: bool) -> None:
        def is_asked() -> bool:
            return bool(self._release_cause()) == to_release

        with self._container.watch() as changed:
            # No event tells that a stopping container has taken its driver away, so a release is polled.
            while not await until(is_asked, None if to_release else _POLL_SECONDS, wake_on=[changed]):
                pass

    async def _release(self) -> None:
        def say(state: DriverState, finding: Finding) -> None:
            kept = self._published
            is_upgrading = self._state.driver_release.current is not None
            self._publish(
                Snapshot(
                    state,
                    cards=kept.cards,
                    gpus=kept.gpus,
                    absent=kept.absent,
                    findings=(finding,),
                    is_upgrading=is_upgrading,
                    platform=kept.platform,
                )
            )

        began = anyio.current_time()
        if not self._published.cards:  # the agent has started under the release
            self._published = await self._with_current_bus()
        while cause := self._release_cause():
            await self._scanner.close(_POLL_SECONDS)
            holders = [f"NVML worker {worker.process.pid}" for worker in self._scanner.workers.alive()]
            holders += ["an MPS daemon"] if self._state.mps.current.daemons else []
            holders += [it.purpose for it in self._state.daemons.current.values() if it.blocks_resets]
            holders += running_driver_programs
            holders += [f"a change of {uuid}" for uuid in sorted(self._state.locked.current)]
            if not holders and cause == VGPU_HOST_LABEL:
                say(DriverState.NOT_NEEDED, problems.VGPU_HOST.found(evidence=[cause]))
                await self._until_asked(to_release=False)
            elif not holders:
                message = f"The agent has let go of the driver: {cause}."
                say(DriverState.RELEASED, problems.DRIVER_RELEASED.found(message))
                await self._until_asked(to_release=False)
            elif anyio.current_time() - began < _RELEASE_SECONDS:
                say(DriverState.RELEASING, problems.DRIVER_RELEASING.found())
                await anyio.sleep(0.05)
            else:
                message = f"The driver is to be released, but {' and '.join(holders)} still holds it."
                say(DriverState.RELEASING, problems.DRIVER_STILL_HELD.found(message))
                await anyio.sleep(_POLL_SECONDS)
        say(DriverState.STARTING, problems.DRIVER_RESUMING.found())  # before NVML is opened again

    async def _follow(self) -> None:
        # NVML can begin to work with no file to show for it, so a failure is also retried on a timer.
        retry = Backoff(0.5, 30)
        while True:
            settings = self._state.settings.current.driver
            try:
                snapshot = await self._scan(settings)
            except UnreadableError as error:  # what was last known stands
                self._state.findings.report("driver/host", [unreadable(error)])
                await anyio.sleep(retry.next())
                continue
            self._state.findings.report("driver/host")
            if snapshot.state is DriverState.READY:
                retry.reset()
            timeout = {DriverState.READY: next_round(_RESCAN_SECONDS), DriverState.NO_GPU: None}
            with anyio.move_on_after(timeout[snapshot.state] if snapshot.state in timeout else retry.next()):
                await self._until_outdated(snapshot, settings)
                retry.reset()

    async def _scan(self, settings: DriverSettings) -> Snapshot:
        async with self._scanning:
            with self._state.watchdog.step("reading the GPUs"):
                snapshot = await self._scanner.scan(settings)
            if settings.fail_on_init_error and self._set_apart(snapshot).state in _WITHOUT_DRIVER:
                cause = snapshot.findings[0]
                message = f"{cause.code}: {cause.message} Exiting, because FAIL_ON_INIT_ERROR is true."
                raise FatalError(message)
            self._publish(snapshot)
        return snapshot

    async def _until_outdated(self, snapshot: Snapshot, settings: DriverSettings) -> None:
        def is_outdated() -> bool:
            session, wanted = self._scanner.session, self._state.settings.current.driver
            if self._recovered or (session and (session.lost_worker or self._scanner.topology.doubted)):
                return True
            return (wanted is not settings and wanted != settings) or self._scanner.outdated()

        self._recovered = False
        waiting = snapshot.state is DriverState.WAITING
        await poll_off_loop(is_outdated, _WAITING_POLL_SECONDS if waiting else _SETTLED_POLL_SECONDS)

    async def _probe_unresponsive_gpus(self) -> None:
        async def probe() -> float | None:
            session = self._scanner.session
            if session and await session.probe_unresponsive_gpus():
                self._recovered = True
            return 1 if session and session.has_unresponsive_gpus else None

        await reconcile(probe, wake_on=[self._gpu_has_hung])

    def _publish(self, snapshot: Snapshot) -> None:
        self._scanned = self._published = snapshot
        self._show()

    def _show(self) -> None:
        with untracked():
            snapshot = self._set_apart(self._published)
            _log_transition(self._state.inventory.current, snapshot)
            self._state.findings.report("driver", snapshot.findings)
            self._state.inventory.set(snapshot)

    def _set_apart(self, snapshot: Snapshot) -> Snapshot:
        state = self._state
        return set_apart(
            snapshot, vfio_terms(state.settings.current, state.requests.current), state.rebound.current
        )


def _log_transition(before: Snapshot, now: Snapshot) -> None:
    was, driver = before.driver, now.driver
    if driver and (was is None or (was.nvml, before.dev_root) != (driver.nvml, now.dev_root)):
        log.info(
            "Found the driver",
            platform=now.platform.name,
            version=driver.version,
            root=driver.root,
            dev_root=now.dev_root,
            library=driver.nvml,
            gpus=len(now.gpus),
        )
        for rejection in now.rejected:
            write = log.debug if rejection.flaw in (Flaw.ABSENT, Flaw.EMPTY, Flaw.UNUSABLE_FILE) else log.info
            write("Passed over a candidate", path=rejection.path, reason=rejection.reason)


class DriverContainerWatch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._was_ready = False
        self._leaving: Driver | None = None
        self._until = 0.0

    def watch(self) -> DirectoryWatch:
        """Return a trigger that fires whenever the ready file may have come or gone."""
        directory = posixpath.dirname(OPERATOR_CONTAINER_READY)
        return DirectoryWatch(lambda: self._host.local(self._host.resolve_partly(directory)[0]))

    def cause(self, in_use: Driver | None) -> str | None:
        """Return why the agent must release the driver now, or None if it need not."""
        ready = bool(self._host.resolve(OPERATOR_CONTAINER_READY))
        if self._was_ready and not ready and in_use and in_use.root == CONTAINER_ROOT:
            self._leaving, self._until = in_use, monotonic() + _STOP_SECONDS
        self._was_ready = ready
        if self._leaving and (
            ready or monotonic() > self._until or not self._host.resolve(self._leaving.nvml)
        ):
            self._leaving = None
        return "the driver container is stopping" if self._leaving else None
