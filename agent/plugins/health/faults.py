"""The active faults, and the rules by which they end. This module does no I/O and reads no clock.

Time alone ends no fault. An incident, such as an Xid, ends on evidence of its remedy. A polled signal ends
when it is read as clear. In both cases the GPU must then stay healthy for the hold time (`health.hold`).
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

from agent.plugin.host import DriverLoadId, StoredLoadId
from agent.plugins.health.counters import Counters, were_reset
from agent.plugins.health.early import EarlyXids
from agent.plugins.health.policy import Policy, Remedy, Signals, Verdict
from agent.plugins.health.reading import Reading, asks_for_reset
from agent.plugins.health.stored import StoredFault, StoredFaults
from agent.plugins.health.table import POLLED

# Each withdrawal within this time doubles the hold time, up to this same length.
FLAP_SECONDS = 3600
_MAX_WITHDRAWALS = 16

_DeviceAndSignal = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Fault:
    """A signal that was raised on a GPU or MIG device, with the evidence of a repair seen since."""

    device: str
    gpu: str
    signal: str
    detail: str
    load_id: DriverLoadId
    was_reset: bool = False
    reset_requested: bool = False
    """The driver has asked for a reset since. When it stops asking, the GPU has been reset."""
    has_baseline: bool = False
    """The GPU's counters have been read since. Only then does their fall show a later reset."""

    @classmethod
    def from_stored(cls, f: StoredFault) -> "Fault":
        evidence = f.was_reset, f.action_seen, f.has_baseline
        return cls(f.device, f.gpu, f.signal, f.detail, f.epoch.restore(), *evidence)

    def to_stored(self) -> StoredFault:
        evidence = self.was_reset, self.reset_requested, self.has_baseline
        return StoredFault(
            self.device, self.gpu, self.signal, self.detail, StoredLoadId.of(self.load_id), *evidence
        )


class FaultTracker:
    """Keeps the active faults, and decides when each one ends. `policy` gives a signal's current policy."""

    def __init__(self, stored: StoredFaults, policy: Callable[[str], Policy]) -> None:
        self.faults = {(fault.device, fault.signal): Fault.from_stored(fault) for fault in stored.faults}
        self.load_id = DriverLoadId(stored.boot_id)
        self.log_position = stored.log_position
        """The sequence number of the last kernel log record that was handled."""
        self.early_xids = EarlyXids(stored.early_xids, stored.early_epoch.restore())
        self._counters = dict(stored.counters)
        self._older_than_poll: set[_DeviceAndSignal] = set()
        self._withdrawals = dict(stored.strikes)
        self._policy = policy
        self._healthy_since: dict[_DeviceAndSignal, float] = {}
        self._raised: dict[str, set[str]] = {}  # by GPU, the signals of its last reading

    def to_stored(self) -> StoredFaults:
        lasting = (
            fault for fault in self.faults.values() if self._policy(fault.signal).verdict.affects_offers
        )
        return StoredFaults(
            self.load_id.boot_id,
            self.log_position,
            tuple(fault.to_stored() for fault in lasting),
            dict(self._withdrawals),
            since_boot=True,
            counters=dict(self._counters) if self.awaits_reset() else {},
            early_xids=self.early_xids.lines,
            early_epoch=StoredLoadId.of(self.early_xids.load_id),
        )

    def set_load_id(self, load_id: DriverLoadId) -> None:
        """Record the current boot and module load. A new boot has a new kernel log."""
        if load_id.boot_id != self.load_id.boot_id:
            self.log_position = -1
        if load_id.reloaded_since(self.early_xids.load_id):
            self.early_xids.clear()
        # What is heard while no module is loaded comes from the last one.
        self.load_id = load_id.or_module_of(self.load_id)
        for key, fault in self.faults.items():
            if fault.load_id.module is None:
                self.faults[key] = replace(fault, load_id=fault.load_id.or_module_of(load_id))

    def withdrawn(self) -> set[str]:
        """Return the devices that a fault takes off offer."""
        return {fault.device for fault in self.faults.values() if self._withdraws(fault.signal)}

    def add(self, device: str, gpu: str, signal: str, detail: str, now: float) -> None:
        """Add a fault. One that happens again loses the evidence of a repair that it had."""
        fault, key = Fault(device, gpu, signal, detail, self.load_id), (device, signal)
        before = self.faults.get(key)
        self._older_than_poll.discard(key)
        if before is None and self._withdraws(signal) and device not in self.withdrawn():
            self._withdrawals[device] = (*self._recent_withdrawals(device, now), now)[-_MAX_WITHDRAWALS:]
        was_recovering = self._healthy_since.pop(key, None) is not None
        # The driver says only once that it asks for a reset, however often the fault repeats.
        if before and before.load_id == self.load_id and not before.was_reset and not was_recovering:
            fault = replace(fault, reset_requested=before.reset_requested)
        self.faults[key] = fault

    def record_reset(self, gpu: str | None) -> None:
        """Record that a GPU was reset, or with None that all were."""
        for key, fault in self.faults.items():
            if gpu in (None, fault.gpu):
                self.faults[key] = replace(fault, was_reset=True)

    def record_recovery_action(self, gpu: str, action: int | None) -> None:
        """Record the recovery action that the driver asks for, if it takes a reset."""
        for key, fault in self.faults.items():
            if fault.gpu == gpu and asks_for_reset(action):
                self.faults[key] = replace(fault, reset_requested=True)

    def awaits_reset(self) -> bool:
        return any(fault.signal not in POLLED and not fault.was_reset for fault in self.faults.values())

    def begin_poll(self) -> None:
        self._older_than_poll = set(self.faults)

    def end_poll(self, counters: Mapping[str, Counters], idle: Container[str]) -> bool:
        """Compare the poll's counters with the last ones, and return True if they show a fault's remedy."""
        reset, is_news = were_reset(self._counters, counters, idle), False
        self._counters |= counters
        for key in self._older_than_poll & self.faults.keys():
            if (fault := self.faults[key]).gpu in counters and not fault.was_reset:
                was_reset = fault.has_baseline and fault.gpu in reset
                self.faults[key] = replace(fault, was_reset=was_reset, has_baseline=True)
                is_news |= was_reset
        return is_news

    def observe(
        self, gpu: str, signals: Signals, reading: Reading | None, now: float, hold: float, *, first: bool
    ) -> list[Fault]:
        """Apply one poll of a GPU, and return the faults that end. `reading` is None if it did not answer.

        A reading may be older than a fault, so it takes two to end one. The exception is the `first` since
        the agent started: a GPU that was repaired meanwhile need not wait, unless it keeps failing.
        """
        raised = {signal: detail for signal, detail in signals.items() if detail is not None}
        self._raised[gpu] = set(raised)
        for signal, detail in sorted(raised.items()):
            if self._policy(signal).verdict is not Verdict.IGNORE:
                self.add(gpu, gpu, signal, detail, now)
        if reading:
            self.record_recovery_action(gpu, reading.recovery_action)

        ended = []
        for key, fault in list(self.faults.items()):
            if fault.gpu != gpu:
                continue
            if not (reading and self._is_repaired(fault, signals, reading)):
                self._healthy_since.pop(key, None)
                continue
            confirmed = first or key in self._healthy_since
            self._healthy_since.setdefault(key, now - hold if first else now)
            if confirmed and now - self._healthy_since[key] >= self._hold_time(key, hold) - 0.001:
                ended.append(self._remove(key))
        return ended

    def is_mended(self, fault: Fault) -> bool:
        """Say whether the fault has had its remedy, though it may not have ended yet."""
        remedy = self._policy(fault.signal).remedy
        if remedy is Remedy.REPLACE:
            return False
        if fault.signal in POLLED:
            return not self._is_raised(fault)
        return (fault.device, fault.signal) in self._healthy_since or self._has_had(remedy, fault)

    def restart_hold_times(self) -> None:
        """Start every hold time again. No GPU counts as healthy while none can be read."""
        self._healthy_since.clear()

    def hold_deadlines(self, hold: float) -> list[float]:
        """Return the times at which a reading may end a fault."""
        return [since + self._hold_time(key, hold) for key, since in self._healthy_since.items()]

    def clear(self, is_chosen: Callable[[Fault], bool]) -> list[Fault]:
        """Remove and return the faults that an operator has cleared.

        A signal of the last reading stays, or its device would be on offer until the next reading.
        """
        for fault in filter(is_chosen, self.faults.values()):
            self._withdrawals.pop(fault.device, None)
        return self._remove_if(lambda fault: is_chosen(fault) and not self._is_raised(fault))

    def drop_obsolete(
        self, devices: Container[str], answering: Container[str], now: float, absent: Container[str] = ()
    ) -> None:
        """Drop the faults that the settings now excuse, and those of GPUs that are gone for good.

        A fault of a MIG device that has been destroyed passes to its GPU, since that mends nothing.
        """
        for key, fault in list(self.faults.items()):
            if fault.gpu in answering and fault.device not in devices:
                self._remove(key)
                inherited = replace(fault, device=fault.gpu, detail=f"on the former {fault.device}")
                self.faults.setdefault((fault.gpu, fault.signal), inherited)

        def is_obsolete(fault: Fault) -> bool:
            policy = self._policy(fault.signal)
            lasts = fault.signal in POLLED or self._is_raised(fault)
            if policy.verdict is Verdict.IGNORE or (policy.verdict is Verdict.WARN and not lasts):
                return True
            may_return = fault.gpu in absent and policy.remedy is Remedy.REPLACE
            return fault.gpu not in devices and self.load_id.rebooted_since(fault.load_id) and not may_return

        self._remove_if(is_obsolete)
        withdrawn = self.withdrawn()
        for device in list(self._withdrawals):
            if device not in withdrawn and not self._recent_withdrawals(device, now):
                del self._withdrawals[device]

    def stop_reading(self, gpus: Container[str]) -> None:
        """Drop what only a reading would end, for GPUs on VFIO: warnings, and faults from before a reboot."""
        self._raised = {gpu: signals for gpu, signals in self._raised.items() if gpu not in gpus}

        def is_obsolete(fault: Fault) -> bool:
            policy = self._policy(fault.signal)
            is_mended = policy.remedy is not Remedy.REPLACE and self.load_id.rebooted_since(fault.load_id)
            return is_mended or not policy.verdict.affects_offers

        self._remove_if(lambda fault: fault.gpu in gpus and is_obsolete(fault))

    def _is_repaired(self, fault: Fault, signals: Signals, reading: Reading) -> bool:
        remedy = self._policy(fault.signal).remedy
        if remedy is Remedy.REPLACE:  # such flags never clear, so one that seems to was misread
            return False
        if fault.signal in POLLED:
            reloaded = self.load_id.reloaded_since(fault.load_id)
            # The fault outlasts a failed query, but not a new driver, which may never answer that query.
            return signals[fault.signal] is None if fault.signal in signals else reloaded
        if any(map(self._withdraws, self._raised[fault.gpu])):
            return False
        is_no_longer_asked = fault.reset_requested and _asks_for_no_reset(reading)
        return self._has_had(remedy, fault) or (is_no_longer_asked and remedy is not Remedy.REBOOT)

    def _has_had(self, remedy: Remedy, fault: Fault) -> bool:
        if remedy is Remedy.REBOOT:
            return self.load_id.rebooted_since(fault.load_id)
        return fault.was_reset or self.load_id.reloaded_since(fault.load_id)

    def _withdraws(self, signal: str) -> bool:
        return self._policy(signal).verdict is Verdict.WITHDRAW

    def _is_raised(self, fault: Fault) -> bool:
        return fault.signal in self._raised.get(fault.gpu, ())

    def _hold_time(self, key: _DeviceAndSignal, hold: float) -> float:
        device, signal = key
        withdrawals = len(self._withdrawals.get(device, ())) if self._withdraws(signal) else 1
        return min(hold * 2.0 ** max(0, withdrawals - 1), max(hold, FLAP_SECONDS))

    def _recent_withdrawals(self, device: str, now: float) -> list[float]:
        return [when for when in self._withdrawals.get(device, ()) if now - when < FLAP_SECONDS]

    def _remove_if(self, condition: Callable[[Fault], bool]) -> list[Fault]:
        return [self._remove(key) for key, fault in list(self.faults.items()) if condition(fault)]

    def _remove(self, key: _DeviceAndSignal) -> Fault:
        self._healthy_since.pop(key, None)
        return self.faults.pop(key)


def _asks_for_no_reset(reading: Reading) -> bool:
    return reading.recovery_action is not None and not asks_for_reset(reading.recovery_action)
