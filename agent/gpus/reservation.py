"""The one way to take a GPU from its users, change it, and give it back.

1. Withhold the devices, so that no new pod gets them.
2. Wait until the scheduler has seen that, and then until nobody holds them.
3. Lock the GPUs, write each change into the journal, and make it.
4. Read the GPUs again, close the journal's entries, and offer the devices.

`Gpus.reserve` takes all four steps. Callers that replan while they wait take them one by one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from agent.core.log import Log
from agent.core.reconcile import until, untracked
from agent.driver.watcher import DriverWatcher
from agent.gpus.change import Change, ChangeError, GpuControl, NothingChangedError, ResetError
from agent.gpus.holders import HolderTracker
from agent.gpus.journal import Journal, JournalEntry
from agent.gpus.reset import PersistenceOff, Reset, is_persistent, run_reset
from agent.gpus.withholding import Withheld, Withholding
from agent.host.boot import read_load_id
from agent.host.tree import Host
from agent.model.holders import Allocation
from agent.nvml.process import NvmlError
from agent.state.shared import State

C = TypeVar("C", bound=Change)
Failures = list[tuple[JournalEntry[Change], ChangeError]]

log = Log("gpus")


class Reservation(Withholding):
    """One caller's claim on some devices, from withholding them to offering them again."""

    def __init__(
        self,
        state: State,
        host: Host,
        driver: DriverWatcher,
        holders: HolderTracker,
        journal: Journal,
        withheld: Withheld,
        *,
        for_reset: bool,
    ) -> None:
        super().__init__(state, holders, withheld, for_reset=for_reset)
        self._host = host
        self._driver = driver
        self._journal = journal
        self._locked: Collection[str] = ()
        self._held: dict[str, Allocation] = {}
        self._progress: Callable[[str], None] = log.info
        self._entries: list[JournalEntry[Change]] = []
        self._undone: list[JournalEntry[Change]] | None = None
        """While the inventory stands still, the entries that go once it has been read again."""

    def release(self) -> None:
        self._entries = []
        super().release()

    @asynccontextmanager
    async def locked(
        self, gpus: Collection[str], *, spare_pods: bool = True, progress: Callable[[str], None] = log.info
    ) -> AsyncIterator[None]:
        """Keep others from changing these GPUs inside the block. The driver does not count as released.

        With `spare_pods`, no MIG change touches a device that a pod holds.
        """
        locked = self._state.locked
        with untracked():
            await until(lambda: locked.current.isdisjoint(gpus))
            locked.set(locked.current.union(gpus))
        try:
            self._journal.drop_void_entries()
            if spare_pods:
                allocations = (await self._holders.refresh(processes=False)).allocations
                self._held = {device: each for each in allocations for device in each.devices}
            self._progress, self._locked = progress, gpus
            yield
        finally:
            self._locked = ()
            with untracked():
                locked.set(locked.current.difference(gpus))

    async def apply(self, gpu: str, change: Change, *, owner: str = "") -> None:
        """Record a change and make it. Raises ChangeError.

        With an `owner`, the entry stays in the journal after the reservation, until the owner undoes it.
        """
        if gpu not in self._locked:
            raise NothingChangedError(f"this reservation has not locked {gpu}")
        is_new = JournalEntry(gpu, change, owner) not in self._journal.all()
        [entry] = await self.record({gpu: change}, owner=owner)
        try:
            await self.make(entry)
        except ChangeError as error:
            is_refused = isinstance(change, Reset) and isinstance(error, ResetError) and error.had_no_effect
            if is_new and (is_refused or isinstance(error, NothingChangedError)):
                self._journal.update(drop=[entry])
            raise

    async def is_persistent(self, gpu: str) -> bool:
        """Say whether a reserved GPU has persistence mode on, also if it is too faulty to tell."""
        return await is_persistent(self._control(gpu), self._driver.latest.driver, self._journal)

    async def ask(self, gpu: str, query: str) -> Any:
        """Run a built-in query on a reserved GPU. Raises NvmlError."""
        return await self._control(gpu).ask(query)

    async def reset(self, gpu: str) -> None:
        """Reset one locked GPU, and read it again. The others stay on offer.

        Persistence mode is off meanwhile. Raises ResetError, which is a ChangeError.
        """
        if gpu not in self._locked:
            raise NothingChangedError(f"this reservation has not locked {gpu}")
        driver, control, change = self._driver, self._control(gpu), PersistenceOff()
        self._progress(f"GPU {control.gpu.index}: reset")
        async with self.inventory_frozen():
            was_persistent = await self.is_persistent(gpu)
            async with driver.nvml_closed():
                try:
                    if was_persistent:
                        await self.apply(gpu, change)
                except ChangeError as error:  # the reset may work all the same
                    log.warning("Cannot turn persistence mode off", gpu=gpu, reason=str(error))
                entries = [entry for entry in self._own_open_entries() if entry == JournalEntry(gpu, change)]
                # An entry that cannot be undone here stays in the journal, and is tried again.
                try:
                    await run_reset(control)
                except ChangeError:
                    await self.undo(entries, "the reset has failed")
                    raise
                control.note_reset()
                await self.undo(entries, "the reset is over")

    async def record(
        self, changes: Mapping[str, C], *, owner: str = "", replacing: Collection[JournalEntry[Change]] = ()
    ) -> list[JournalEntry[C]]:
        """Write these changes, by GPU, into the journal together. Raises ChangeError."""
        load, entries = read_load_id(self._host), []
        for uuid, change in changes.items():
            self._journal.check(change)
            gpu, parts = self._control(uuid).gpu, self._scope.get(uuid)
            others = () if parts is None else (d.uuid for d in gpu.mig_devices if d.uuid not in parts)
            spared = frozenset(others)
            entries.append(JournalEntry(uuid, change, owner, self._reason, spared, None, load, gpu.bus_id))
        replaced = [entry for entry in self._journal.all() if entry in entries or entry in replacing]
        self._journal.update(entries, drop=replacing)
        if not await self._journal.is_on_disk(entries):
            self._journal.update(replaced, drop=entries)
            raise NothingChangedError("the journal cannot be written")
        self._entries += entries
        if self._undone:  # a change that is made again is no longer undone
            self._undone[:] = [entry for entry in self._undone if entry not in entries]
        return entries

    async def make(self, entry: JournalEntry[Change]) -> None:
        """Make a change that is in the journal. Raises ChangeError."""
        async with self.inventory_frozen(entry.change.alters_inventory):
            await _as_change(entry.change.apply(self._control(entry.gpu)))

    async def undo(
        self, entries: Iterable[JournalEntry[Change]] | None = None, why: str = "it is no longer needed"
    ) -> Failures:
        """Undo these entries, or else this reservation's open ones, newest first.

        Returns those that could not be undone, with their errors. They stay in the journal.
        """
        entries = list(self._own_open_entries() if entries is None else entries)
        marked = [replace(entry, undoing=why) for entry in entries if entry.is_open and not entry.undoing]
        if marked:
            self._journal.update(marked)
            await self._journal.is_on_disk()  # or a crash would turn the rollback round again
        failures = []
        async with self.inventory_frozen(any(entry.change.alters_inventory for entry in entries)):
            for entry in reversed(entries):
                try:
                    # A GPU that has been taken out of the node has nothing to undo.
                    listed = (gpu.uuid for gpu in self._driver.latest.gpus)
                    if entry.change.detaches or entry.gpu in listed:
                        await _as_change(entry.change.undo(self._control(entry.gpu)))
                except ChangeError as error:
                    failures.append((entry, error))
                else:
                    await self._forget([entry])
        return failures

    async def commit(self, entries: Iterable[JournalEntry[Change]] | None = None) -> None:
        """Let these changes, or else this reservation's, stand. Those with an owner stay in the journal."""
        entries = [entry for entry in entries or self._own_open_entries() if not entry.undoing]
        if entries:
            owned = [replace(entry, reason=None) for entry in entries if entry.owner]
            self._journal.update(owned, drop=entries)
            await self._journal.is_on_disk()

    @asynccontextmanager
    async def inventory_frozen(self, needed: bool = True) -> AsyncIterator[None]:
        """Keep the inventory unchanged inside the block, so that a half-made device is never listed."""
        if self._undone is not None or not needed:
            yield
            return
        self._undone = undone = list[JournalEntry[Change]]()
        try:
            async with self._driver.inventory_frozen(self._locked):
                yield
        finally:
            self._undone = None
        await self._forget(undone)

    async def _forget(self, entries: list[JournalEntry[Change]]) -> None:
        if self._undone is not None:  # the inventory may still list what has just been taken away
            self._undone += entries
        elif entries:
            self._journal.update(drop=entries)
            await self._journal.is_on_disk()

    def _own_open_entries(self) -> list[JournalEntry[Change]]:
        return [entry for entry in self._journal.open_entries() if entry in self._entries]

    def _control(self, gpu: str) -> GpuControl:
        driver, host, is_frozen = self._driver, self._host, self._undone is not None
        return GpuControl(gpu, driver, host, self._held, self._progress, is_frozen, self.reset, self._state)


async def _as_change(work: Awaitable[Any]) -> None:
    """Run `work`, and turn any error into a ChangeError, so that the other changes are still undone."""
    try:
        await work
    except ChangeError:
        raise
    except (NvmlError, OSError) as error:
        raise ChangeError(str(error)) from error
    except Exception as error:
        log.exception("A change has a fault of its own")
        raise ChangeError(f"{type(error).__name__}: {error}") from error
