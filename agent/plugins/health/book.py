"""The faults that stand, and the rules by which they end. No I/O, and no clock of its own.

Time alone heals nothing. An incident ends on evidence of its remedy, a state ends when it is read as
clear, and in both cases the GPU must then look well for a while.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field, replace

from agent.plugins.health.reading import Reading
from agent.plugins.health.table import STATES, Remedy, Rule, Verdict

# Each withdrawal within this time doubles the hold, up to the same length.
FLAP_SECONDS = 3600
_MAX_STRIKES = 16


@dataclass(frozen=True, slots=True)
class Epoch:
    """What a reboot or a reload of the driver changes. None is unknown, and proves nothing."""

    boot_id: str | None = None
    module: str | None = None


@dataclass(frozen=True, slots=True)
class Fault:
    device: str
    gpu: str
    signal: str
    detail: str
    epoch: Epoch
    was_reset: bool = False
    action_seen: bool = False
    """The driver has asked for a recovery action since. When it stops asking, the GPU has been reset."""


@dataclass(frozen=True, slots=True)
class Memory:
    """The stored form."""

    boot_id: str | None = None
    log_position: int = -1
    faults: tuple[Fault, ...] = ()
    strikes: dict[str, tuple[float, ...]] = field(default_factory=dict)
    nvlinks: dict[str, int] = field(default_factory=dict)
    """The most that each GPU has had up in this boot."""
    cleared_by: str | None = None
    """The operator's annotation that has been acted on."""


class Book:
    def __init__(self, memory: Memory, rule: Callable[[str], Rule]) -> None:
        self.faults = {(fault.device, fault.signal): fault for fault in memory.faults}
        self.strikes = dict(memory.strikes)
        self._rule = rule
        self._well_since: dict[tuple[str, str], float] = {}

    def withdraws(self, fault: Fault) -> bool:
        return self._rule(fault.signal).verdict is Verdict.WITHDRAW

    def add(self, fault: Fault, now: float) -> None:
        """A fault that comes again starts over, without the evidence that it had gathered."""
        key = (fault.device, fault.signal)
        standing = [
            other for other in self.faults.values() if other.device == fault.device and self.withdraws(other)
        ]
        if self.withdraws(fault) and not standing:
            self.strikes[fault.device] = (*self._recent_strikes(fault.device, now), now)[-_MAX_STRIKES:]
        before = self.faults.get(key)
        asked = (
            before is not None and before.action_seen and not before.was_reset and before.epoch == fault.epoch
        )
        self.faults[key] = replace(fault, action_seen=asked)
        self._well_since.pop(key, None)

    def note(self, gpu: str | None, *, was_reset: bool = False, action_seen: bool = False) -> None:
        """Evidence about one GPU, or all."""
        for key, fault in self.faults.items():
            if gpu in (None, fault.gpu):
                self.faults[key] = replace(
                    fault,
                    was_reset=fault.was_reset or was_reset,
                    action_seen=fault.action_seen or action_seen,
                )

    def observe(
        self, gpu: str, signals: Mapping[str, str | None], reading: Reading | None, epoch: Epoch, now: float
    ) -> None:
        """`reading` is None if the GPU did not answer."""
        for signal, detail in signals.items():
            if detail is not None and self._rule(signal).verdict is not Verdict.IGNORE:
                self.add(Fault(gpu, gpu, signal, detail, epoch), now)
        if reading and reading.recovery_action:
            self.note(gpu, action_seen=True)

        raised = [signal for signal, detail in signals.items() if detail is not None]
        looks_well = not any(self._rule(signal).verdict is Verdict.WITHDRAW for signal in raised)
        for key, fault in self.faults.items():
            if fault.gpu != gpu:
                continue
            if fault.signal in STATES:
                # The flags behind a replacement never clear by themselves, so one that does was misread.
                over = (
                    signals.get(fault.signal, "") is None
                    and self._rule(fault.signal).remedy is not Remedy.REPLACE
                )
            else:
                over = reading is not None and looks_well and self._is_remedied(fault, reading, epoch)
            if over:
                self._well_since.setdefault(key, now)
            else:
                self._well_since.pop(key, None)

    def end_those_due(self, now: float, hold: float) -> list[Fault]:
        due = [key for key in self._well_since if self._due(key, hold) <= now]
        return [self._drop(key) for key in due]

    def next_due(self, hold: float) -> float | None:
        return min((self._due(key, hold) for key in self._well_since), default=None)

    def forget(self, condition: Callable[[Fault], bool]) -> list[Fault]:
        return [self._drop(key) for key, fault in list(self.faults.items()) if condition(fault)]

    def tidy(self, devices: Container[str], answering: Container[str], epoch: Epoch, now: float) -> None:
        """Drop what no longer applies: by the settings, or because the device has been taken away."""

        def obsolete(fault: Fault) -> bool:
            verdict = self._rule(fault.signal).verdict
            if verdict is Verdict.IGNORE or (verdict is Verdict.WARN and fault.signal not in STATES):
                return True
            gone_for_good = fault.gpu in answering or _differ(fault.epoch.boot_id, epoch.boot_id)
            return fault.device not in devices and gone_for_good

        self.forget(obsolete)
        self.strikes = {
            device: recent for device in self.strikes if (recent := self._recent_strikes(device, now))
        }

    def _is_remedied(self, fault: Fault, reading: Reading, epoch: Epoch) -> bool:
        remedy = self._rule(fault.signal).remedy
        if remedy is Remedy.REPLACE:
            return False
        rebooted = _differ(fault.epoch.boot_id, epoch.boot_id)
        if remedy is Remedy.REBOOT:
            return rebooted
        no_longer_asked = fault.action_seen and reading.recovery_action == 0
        return rebooted or fault.was_reset or no_longer_asked or _differ(fault.epoch.module, epoch.module)

    def _due(self, key: tuple[str, str], hold: float) -> float:
        strikes = len(self.strikes.get(key[0], ())) if self.withdraws(self.faults[key]) else 1
        base = min(hold * 2.0 ** max(0, strikes - 1), max(hold, FLAP_SECONDS))
        return self._well_since[key] + base

    def _recent_strikes(self, device: str, now: float) -> tuple[float, ...]:
        standing = any(fault.device == device and self.withdraws(fault) for fault in self.faults.values())
        return tuple(when for when in self.strikes.get(device, ()) if standing or now - when < FLAP_SECONDS)

    def _drop(self, key: tuple[str, str]) -> Fault:
        self._well_since.pop(key, None)
        return self.faults.pop(key)


def _differ(before: str | None, now: str | None) -> bool:
    return before is not None and now is not None and before != now
