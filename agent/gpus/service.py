"""Hands out reservations, and undoes those that a crash or a stop has interrupted."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio

from agent.core.reconcile import Backoff, RetryLaterError, reconcile, untracked
from agent.driver.watcher import DriverWatcher
from agent.gpus.change import Change, NothingChangedError
from agent.gpus.holders import HolderTracker
from agent.gpus.journal import Journal, JournalEntry
from agent.gpus.reservation import Failures, Reservation
from agent.gpus.stored import KnownProfiles
from agent.gpus.withholding import Scope, Withheld
from agent.host.programs import running_driver_programs
from agent.host.tree import Host
from agent.model import problems
from agent.model.devices import Gpu
from agent.model.findings import Finding
from agent.model.mig.layout import MigState
from agent.nvml.mig import read_mig
from agent.state.shared import State

_PROGRAM_POLL_SECONDS = 0.1


class Gpus:
    """What services and plugins get in order to change GPUs."""

    def __init__(
        self, state: State, host: Host, driver: DriverWatcher, holders: HolderTracker, journal: Journal
    ) -> None:
        self.journal = journal
        self._state = state
        self._host = host
        self._driver = driver
        self._holders = holders
        self._profiles = KnownProfiles(host, journal.report)
        state.inventory.feeds(journal.drop_void_entries)
        journal.drop_void_entries()
        self._withheld = Withheld(state, journal)

    def reservation(self, *, for_reset: bool = False) -> Reservation:
        """Return an empty reservation, for a caller that takes the steps one by one."""
        return Reservation(
            self._state,
            self._host,
            self._driver,
            self._holders,
            self.journal,
            self._withheld,
            for_reset=for_reset,
        )

    @asynccontextmanager
    async def reserve(
        self,
        devices: Iterable[str],
        reason: Finding | None,
        *,
        on_wait: Callable[[Reservation], Awaitable[bool]] | None = None,
        for_reset: bool = False,
        detached: bool = False,
    ) -> AsyncIterator[Reservation]:
        """Withhold these GPUs and MIG devices for `reason`, wait until they are free, and lock them.

        Changes stand if the block ends well. An error undoes them, newest first, and so does the agent
        after a cancellation or a crash. With no reason nothing is withheld or waited for, which is only
        for a caller that owns the devices already, or whose change disturbs no holder.

        `on_wait` is called on each round of the wait. It returns True to go on waiting, or raises to give up.
        `for_reset` does not wait for a GPU that cannot list its processes: the driver itself refuses a reset
        while it has any. `detached` allows whole GPUs that NVIDIA's driver does not have.
        """
        reservation = self.reservation(for_reset=for_reset)
        scope = dict.fromkeys(devices) if detached else self.scope_of(devices)

        async def make_way(_scheduler_has_seen: bool) -> bool:
            return bool(on_wait and await on_wait(reservation))

        try:
            if reason:
                reservation.withhold(scope, reason)
                await reservation.wait(make_way=make_way)
            async with reservation.locked(scope, spare_pods=reason is not None):
                for entry, failure in await self._undo_interrupted(reservation, scope):
                    if entry.is_open and not for_reset:  # the reset may be what lets it be undone
                        raise failure
                try:
                    yield reservation
                except Exception as error:
                    await reservation.undo(why=str(error))
                    raise
                await reservation.commit()
        finally:
            reservation.release()

    def scope_of(self, devices: Iterable[str]) -> Scope:
        """Group the devices by GPU. Raises ChangeError for a device that the node does not have."""
        scope, left = dict[str, frozenset[str] | None](), set(devices)
        for gpu in self._state.inventory.current.gpus:
            parts = frozenset(device.uuid for device in gpu.mig_devices if device.uuid in left)
            if parts or gpu.uuid in left:
                scope[gpu.uuid] = None if gpu.uuid in left else parts
            left -= {gpu.uuid, *parts}
        if left:
            raise NothingChangedError(f"{min(left)} is no longer on this node")
        return scope

    async def read_mig(self, gpu: Gpu) -> MigState:
        """Read a GPU's MIG layout and profiles. Raises NvmlError."""
        held = self._state.holders.current.devices
        return self._profiles.complete(await read_mig(self._driver.nvml, gpu, held))

    def reread_links(self, gpus: Iterable[str]) -> None:
        """Have the NVLinks of these GPUs read again. The inventory follows within a second."""
        self._driver.reread_links(gpus)

    async def undo_interrupted(self) -> None:
        """Undo the changes whose reservation was cut short, or whose plugin is off. Runs until cancelled."""

        async def step() -> None:
            failures = []
            for gpu in self._state.inventory.current.all_gpus if self.unsettled() else ():
                if self._interrupted([gpu.uuid]):
                    if gpu.uuid in self._state.locked.current:  # its reservation is still under way
                        continue
                    reservation = self.reservation()
                    async with reservation.locked([gpu.uuid]):
                        errors = await self._undo_interrupted(reservation, [gpu.uuid])
                    for entry, error in errors:
                        message = f"{entry.change.kind} cannot be undone on GPU {gpu.index}: {error}."
                        finding = problems.CHANGE_NOT_UNDONE.found(message, device=gpu.uuid)
                        failures.append(replace(finding, withholds=entry.is_open))
            self._state.findings.report("gpus/undo", failures)
            if failures:
                raise RetryLaterError

        await reconcile(step, retry=Backoff(1, 60))

    def without_mps(self) -> set[str]:
        """Return the GPUs whose MPS daemon must stop, since a reservation waits for nothing else."""
        return self._withheld.without_mps()

    async def _undo_interrupted(self, reservation: Reservation, gpus: Collection[str]) -> Failures:
        # A cancelled change may have left its nvidia-smi running, which would make the change after all.
        while self._interrupted(gpus) and running_driver_programs:  # noqa: ASYNC110
            await anyio.sleep(_PROGRAM_POLL_SECONDS)
        return await reservation.undo(self._interrupted(gpus), "it was interrupted")

    def _interrupted(self, gpus: Collection[str]) -> list[JournalEntry[Change]]:
        """Return the entries that the agent must undo on these GPUs, and can."""
        latest = self._driver.latest
        in_nvml = {gpu.uuid for gpu in latest.gpus if latest.driver}
        # A card that had no driver was known by its address, and may have got its UUID since.
        addresses = {gpu.bus_id for gpu in self._state.inventory.current.all_gpus if gpu.uuid in gpus}

        def is_in_reach(entry: JournalEntry[Change]) -> bool:
            if entry.change.detaches:
                return latest.knows_bus and entry.bus_id in addresses
            return entry.gpu in gpus and entry.gpu in in_nvml

        return [entry for entry in self.unsettled() if not entry.change.resumable and is_in_reach(entry)]

    def unsettled(self) -> list[JournalEntry[Change]]:
        """Return the open entries, and those that end with a plugin that is off."""
        with untracked():  # it cannot change while the agent runs
            is_off = self._state.plugins.current.is_off
        entries = self.journal.all()
        return [e for e in entries if e.is_open or (not e.change.outlasts_plugin and is_off(e.owner))]
