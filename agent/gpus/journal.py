"""The one record of what the agent has changed on GPUs. An entry is on disk before its change is made.

Entries that a reboot makes void are kept in /run, where they cost no sync and need no writable disk.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from agent.core.reconcile import Cell, untracked
from agent.gpus.change import Change, GpuControl, NothingChangedError
from agent.host.boot import DriverLoadId, read_load_id
from agent.host.looks import UnreadableError
from agent.host.store import FileFormat, Report, Store, adapter
from agent.host.tree import Host
from agent.model.findings import Finding, Severity
from agent.model.paths import RUN_DIR, STATE_DIR, under

C = TypeVar("C", bound=Change, covariant=True)


@dataclass(frozen=True, slots=True)
class JournalEntry(Generic[C]):
    """A change that has been made on a GPU, or may have been."""

    gpu: str
    change: C
    owner: str = ""
    """Who undoes it later. With no owner, the entry ends with its reservation."""
    reason: Finding | None = field(default=None, compare=False)
    """Why its devices are withheld. It is None once the reservation has ended well."""
    spared: frozenset[str] = field(default=frozenset(), compare=False)
    """The GPU's MIG devices that were not reserved, and so stay on offer."""
    undoing: str | None = field(default=None, compare=False)
    """Why it is being undone."""
    load: DriverLoadId = field(default=DriverLoadId(), compare=False)
    bus_id: str | None = field(default=None, compare=False)
    """Finds the GPU while the driver does not have it."""

    @property
    def is_open(self) -> bool:
        """Say whether the entry's reservation is under way, or was interrupted."""
        return self.reason is not None or not self.owner


@dataclass(frozen=True, slots=True)
class StoredEntry:
    gpu: str
    kind: str
    change: dict[str, Any]
    lost_at: str
    owner: str = ""
    resumable: bool = False
    reason: tuple[str, str, str] | None = None
    """A finding's code, message and fix."""
    spared: tuple[str, ...] = ()
    undoing: str | None = None
    boot_id: str | None = None
    module: str | None = None
    bus_id: str | None = None


LASTING = FileFormat("journal.json", tuple[StoredEntry, ...], write_ahead=True)
UNTIL_REBOOT = FileFormat(under(RUN_DIR, "journal.json"), tuple[StoredEntry, ...], durable=False)
EARLIER_FILES = (f"{STATE_DIR}/compute-modes.json", f"{RUN_DIR}/dra.json", f"{STATE_DIR}/mig.json")


class _UnknownChange(Change):
    """A change of a plugin that is not on. It is kept as it was stored."""

    def __init__(self, stored: StoredEntry) -> None:
        self.data = stored.change
        vars(self).update(kind=stored.kind, lost_at=stored.lost_at, resumable=stored.resumable)

    async def apply(self, control: GpuControl) -> None:
        raise NothingChangedError("no plugin that is on knows this kind of change")

    undo = apply


class Journal:
    """The entries, and their two files. Opening raises UnreadableError. With no `report` it is only read."""

    def __init__(self, host: Host, kinds: Iterable[type[Change]], report: Report | None) -> None:
        self.report = report
        self._host = host
        self._kinds = {kind.kind: kind for kind in reversed([*kinds])}  # the first of a name counts
        self._lasting, self._until_reboot = Store(host, LASTING, report), Store(host, UNTIL_REBOOT, report)
        lasting, until_reboot = self._lasting.load(), self._until_reboot.load()
        self.may_have_gaps = until_reboot is None
        """The part in /run was missing or damaged. Owners then add what they know of."""
        self._entries = tuple(map(self.decode, (*(lasting or ()), *(until_reboot or ()))))
        # Entries compare equal whatever their state, so a number tells of each change.
        self.revision = Cell(0)

    def open_entries(self) -> list[JournalEntry[Change]]:
        return [entry for entry in self.all() if entry.is_open]

    def all(self) -> tuple[JournalEntry[Change], ...]:
        """Return every entry, oldest first."""
        self.revision.watch()
        return self._entries

    def entries(self, kind: type[C]) -> list[JournalEntry[C]]:
        """Return the entries of one kind, oldest first."""
        return [entry for entry in self.all() if isinstance(entry.change, kind)]  # type: ignore[misc]

    def temporary_layout(self, gpu: str) -> list[Change]:
        """Return the changes of the GPU's MIG mode and instances that the end of its claims will undo."""
        return [it.change for it in self.all() if it.gpu == gpu and it.owner and it.change.is_claims_layout]

    def check(self, change: Change) -> None:
        """Raise NothingChangedError unless the change can be stored, and read back after a crash."""
        kind = type(change)
        if self._kinds.get(getattr(kind, "kind", "")) is not kind:
            raise NothingChangedError(
                f"{kind.__name__} is not in its plugin's `changes`, or its kind is taken"
            )
        try:
            adapter(kind).validate_json(adapter(kind).dump_json(change))
        except (TypeError, ValueError) as error:
            raise NothingChangedError(f"{kind.__name__} cannot be stored: {error}") from None

    def adopt(self, gpu: str, change: Change, owner: str) -> None:
        """Add the entry of a change that was made earlier, and whose record is lost."""
        self.update([JournalEntry(gpu, change, owner, load=read_load_id(self._host))])

    def update(
        self, put: Collection[JournalEntry[Change]] = (), drop: Collection[JournalEntry[Change]] = ()
    ) -> None:
        """Add or replace the entries in `put`, and remove those in `drop`. The write follows soon."""
        if not (put or drop):
            return
        kept = (entry for entry in self._entries if entry not in put and entry not in drop)
        self._entries = (*kept, *put)
        self._save()
        with untracked():
            self.revision.set(self.revision.current + 1)

    async def is_on_disk(self, entries: Iterable[JournalEntry[Change]] = ()) -> bool:
        """Wait for the writes that are under way, and return whether these entries were among them."""
        self._save()
        saved = (*(await self._lasting.written() or ()), *(await self._until_reboot.written() or ()))
        saved += tuple(replace(it, module=None) for it in saved)  # the module may have been filled in since
        return all(_encode(entry) in saved for entry in entries)

    def drop_void_entries(self) -> None:
        """Drop what a reboot or a reload of the driver has undone. Its successor would not be ours."""
        if self._entries:
            with suppress(UnreadableError):
                now = read_load_id(self._host)
                if now.module and not all(entry.load.module for entry in self._entries):
                    self._entries = tuple(replace(it, load=it.load.or_module_of(now)) for it in self._entries)
                    self._save()
                self.update(drop=list(_void(self._entries, now)))

    def decode(self, stored: StoredEntry) -> JournalEntry[Change]:
        change: Change = _UnknownChange(stored)
        if stored.kind in self._kinds:
            with suppress(ValidationError):
                change = adapter(self._kinds[stored.kind]).validate_python(stored.change)
        reason = None
        if stored.reason:
            code, message, fix = stored.reason
            reason = Finding(code, Severity.INFO, message, fix)
        spared, load = frozenset(stored.spared), DriverLoadId(stored.boot_id, stored.module)
        return JournalEntry(
            stored.gpu, change, stored.owner, reason, spared, stored.undoing, load, stored.bus_id
        )

    def _save(self) -> None:
        stored = list(map(_encode, self._entries))
        for store, lasts in ((self._lasting, True), (self._until_reboot, False)):
            part = tuple(entry for entry in stored if (entry.lost_at == "never") == lasts)
            if part or store.has_content:  # most nodes never need the files
                store.save(part)


def _encode(entry: JournalEntry[Change]) -> StoredEntry:
    change, reason = entry.change, entry.reason
    if isinstance(change, _UnknownChange):
        data = change.data
    else:
        data = adapter(type(change)).dump_python(change, mode="json")
    return StoredEntry(
        entry.gpu,
        change.kind,
        data,
        change.lost_at,
        entry.owner,
        change.resumable,
        (reason.code, reason.message, reason.fix) if reason else None,
        tuple(sorted(entry.spared)),
        entry.undoing,
        entry.load.boot_id,
        entry.load.module,
        entry.bus_id,
    )


def _void(entries: Iterable[JournalEntry[Change]], now: DriverLoadId) -> Iterator[JournalEntry[Change]]:
    for entry in entries:
        passed = {"reload": now.reloaded_since(entry.load), "reboot": now.rebooted_since(entry.load)}
        if passed.get(entry.change.lost_at):
            yield entry
