"""What has been done to each GPU, and how far its repair has got. This is the format of `repair.json`."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from agent.plugin import Context, FileFormat
from agent.plugin.gpus import NothingChangedError
from agent.plugin.kube import Pool
from agent.plugin.loops import Cell, untracked
from agent.plugins.repair.settings import RebootMeans, RepairSettings

_MAX_ATTEMPTS = 50


class Step(StrEnum):
    NONE = "none"
    RESETTING = "resetting"
    REBOOTING = "rebooting"
    CHECKING = "checking"
    FAILED = "failed"
    """The last attempt has not brought the GPU back."""


class Result(StrEnum):
    UNDER_WAY = "under-way"
    REPAIRED = "repaired"
    NOT_HEALED = "not-healed"
    NOT_CHECKED = "not-checked"
    """A failed check still stands, since it could not be run again."""
    REFUSED = "refused"
    """Something had the GPU open."""
    NOT_POSSIBLE = "not-possible"
    FAILED = "failed"
    """It ended with an error or hung, and may have been half done."""
    INTERRUPTED = "interrupted"

    @property
    def had_no_effect(self) -> bool:
        return self in (Result.REFUSED, Result.NOT_POSSIBLE)


@dataclass(frozen=True, slots=True)
class Attempt:
    """One reset or reboot."""

    time: Annotated[float, Field(ge=0, lt=2**37)]
    """In Unix time, since it must outlast a reboot and goes into a report for the vendor."""
    action: Literal["reset", "reboot"]
    fault: str | None
    """The code that called for it, or None if an operator did."""
    boot_id: str | None = None
    result: Result = Result.UNDER_WAY
    detail: str = ""


@dataclass(frozen=True, slots=True)
class GpuRecord:
    serial: str | None = None
    step: Step = Step.NONE
    attempts: tuple[Attempt, ...] = ()
    slots: frozenset[Pool] = frozenset()
    """The slots of attempts that have not helped, or not yet. Keeping them stops a fault of the fleet."""
    unchecked: bool = False
    """The GPU may have been reset or rebooted since it was last checked."""
    replace_because: str = ""
    stop_because: str = ""

    @property
    def last(self) -> Attempt:
        return self.attempts[-1] if self.attempts else Attempt(0, "reset", None, result=Result.INTERRUPTED)

    def before_reboot(self) -> "GpuRecord":
        """Work out the record as it was before its last attempt, a reboot, from the attempt before that."""
        attempts = self.attempts[:-1]
        has_failed = bool(attempts) and attempts[-1].result is not Result.REPAIRED
        return replace(
            self,
            step=Step.FAILED if has_failed else Step.NONE,
            attempts=attempts,
            slots=self.slots - {"node"},
            unchecked=has_failed and not attempts[-1].result.had_no_effect,
        )


@dataclass(frozen=True, slots=True)
class Reboot:
    """A reboot that is being prepared, or has been asked for."""

    boot_id: str | None
    means: RebootMeans
    fault: str
    is_reported: bool = False
    """The Node has had GKE's label, which must not be set twice."""


@dataclass(frozen=True, slots=True)
class StoredRepairs:
    gpus: dict[str, GpuRecord] = field(default_factory=dict)
    may_hold: frozenset[Pool] = frozenset()
    """A pool is entered here before a slot is taken, and leaves after that is freed."""
    reboot: Reboot | None = None
    request: str | None = None
    """The value of the reset annotation, and in `served` the GPUs that are done for it."""
    served: frozenset[str] = frozenset()
    cleared_by: str | None = None


REPAIRS_FILE = FileFormat("repair.json", StoredRepairs, write_ahead=True, has_copy=True)


class Records(Cell[StoredRepairs]):
    """Keeps the records, and stores each change."""

    def __init__(self, context: Context[RepairSettings]) -> None:
        self._store, self._clock = context.store(REPAIRS_FILE), context.api.clock
        self._before: dict[str, GpuRecord] = {}
        super().__init__(self._store.load() or StoredRepairs())

    def of(self, gpu: str) -> GpuRecord:
        return self.current.gpus.get(gpu, GpuRecord())

    def update(self, **changes: Any) -> None:
        with untracked():
            if (new := replace(self.current, **changes)) != self.current:
                self._store.save(new)
                self.set(new)

    def update_gpu(self, gpu: str, **changes: Any) -> None:
        if (new := replace(self.of(gpu), **changes)) != self.of(gpu):
            self.update(gpus=self.current.gpus | {gpu: new})

    def begin(
        self, gpu: str, action: Literal["reset", "reboot"], fault: str | None, boot_id: str | None
    ) -> None:
        """Record an attempt, before it is made. One for a fault has a slot."""
        record = self._before[gpu] = self.of(gpu)
        pool, step = ("reset", Step.RESETTING) if action == "reset" else ("node", Step.REBOOTING)
        attempts = (*record.attempts, Attempt(self._clock.now(), action, fault, boot_id))[-_MAX_ATTEMPTS:]
        slots = record.slots | {pool} if fault else record.slots
        self.update_gpu(gpu, attempts=attempts, step=step, slots=slots, unchecked=True)

    def cancel(self, gpu: str) -> None:
        """Take back the last `begin`, since the attempt was never made."""
        record = self.of(gpu)
        # After a restart, only a reboot that was asked for can still be called off.
        before = self._before.get(gpu) or record.before_reboot()
        self.update_gpu(
            gpu,
            attempts=record.attempts[:-1],
            step=before.step,
            slots=before.slots,
            unchecked=before.unchecked,
        )

    def end(self, gpu: str, result: Result, detail: str) -> None:
        """Record how the GPU's last attempt went."""
        record = self.of(gpu)
        attempts = (*record.attempts[:-1], replace(record.last, result=result, detail=detail))
        if result is Result.REPAIRED:
            record = replace(record, slots=frozenset(), stop_because="")
        elif result.had_no_effect and (before := self._before.get(gpu)):
            record = before
        step = Step.NONE if result is Result.REPAIRED else Step.FAILED
        kept = {"slots": record.slots, "unchecked": record.unchecked, "stop_because": record.stop_because}
        self.update_gpu(gpu, attempts=attempts, step=step, **kept)

    async def require_on_disk(self) -> None:
        """Wait for the write, since no step may be taken that a crash would forget. Raises ChangeError."""
        while not await self._store.commit(wanted := self.current):
            if wanted == self.current:
                raise NothingChangedError(f"{self._store.path} cannot be written")
