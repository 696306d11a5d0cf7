"""Turns NVML's events and the kernel log's lines into faults, and counts the errors among them."""

from collections import Counter
from collections.abc import Iterable
from time import monotonic
from typing import Any, Literal

from agent.plugin import Context, Gpu
from agent.plugin.host import read_load_id, since_boot
from agent.plugin.loops import Trigger
from agent.plugin.model import ErrorCounts
from agent.plugins.health.faults import Fault, FaultTracker
from agent.plugins.health.lines import RECOVERY_CHANGED, OffTheBus, Reset, Sxid, Xid, parse_line
from agent.plugins.health.policy import Verdict
from agent.plugins.health.reporter import FaultReporter
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.xids import OTHER_XID, XIDS, xid

XidSource = Literal["event", "log"]

_FALLEN_OFF_THE_BUS = 79
# An event and a log line that are further apart than this are two errors.
_PAIR_SECONDS = 10
_MAX_CODES = 4096


class XidCounter:
    """Counts Xids and SXids. An Xid that arrives both as an NVML event and as a log line counts once."""

    def __init__(self, counts: ErrorCounts) -> None:
        self._xids = Counter(counts.xids)
        self._sxids = Counter(counts.sxids)
        self._last = dict(counts.last_xid)
        # By GPU and code, then by source and instance: how many have come from one source only, and when.
        self._unpaired: dict[tuple[str, int], dict[tuple[str, tuple[int, ...]], tuple[int, float]]] = {}

    def count_xid(self, gpu: str, error: Xid, meaning: str, source: XidSource, now: float) -> bool:
        """Count an Xid and return True, or return False if the other source has reported it already."""
        key = (gpu, error.code)
        if key not in self._xids and len(self._xids) >= _MAX_CODES:
            return True
        waiting = self._unpaired[key] = {
            origin: (count, when)
            for origin, (count, when) in self._unpaired.get(key, {}).items()
            if count and now - when <= _PAIR_SECONDS
        }
        for (other, instance), (count, _) in waiting.items():
            # One source may name a MIG device less exactly than the other, or not at all.
            if other != source and all(a == b for a, b in zip(instance, error.instance, strict=False)):
                waiting[other, instance] = (count - 1, now)
                return False
        count, _ = waiting.get((source, error.instance), (0, now))
        waiting[source, error.instance] = (count + 1, now)
        self._xids[key] += 1
        if error.code != RECOVERY_CHANGED or gpu not in self._last:  # it only follows the real error
            self._last[gpu] = (error.code, meaning)
        return True

    def end_pairs(self, gpu: str | None) -> None:
        """Take this GPU's next Xids for new errors. None is every GPU."""
        self._unpaired = {key: it for key, it in self._unpaired.items() if gpu not in (None, key[0])}

    def count_sxid(self, code: int) -> None:
        if code in self._sxids or len(self._sxids) < _MAX_CODES:
            self._sxids[code] += 1

    def counts(self, faults: Iterable[Fault] = ()) -> ErrorCounts:
        """Return the counts. An Xid whose fault stands is its GPU's last one, also after a restart."""
        standing = {
            fault.gpu: (int(fault.signal.removeprefix("xid-")), XIDS.get(fault.signal, OTHER_XID).meaning)
            for fault in faults
            if fault.signal.startswith("xid-")
        }
        return ErrorCounts(dict(self._xids), self._last | standing, dict(self._sxids))


class EventHandler:
    """Adds a fault, or gives a warning, for each NVML event and kernel log line that calls for one.

    A line is `past` if it was logged before the plugin started. Such a line can withdraw a device or show
    a reset, but it is not counted and gives no warning.
    """

    def __init__(
        self, context: Context[HealthSettings], tracker: FaultTracker, reporter: FaultReporter
    ) -> None:
        self.counter = XidCounter(context.state.errors.current)
        self.poll_needed = Trigger()
        """Fires when something has happened that the next reading will say more about."""
        self._context, self._tracker, self._reporter = context, tracker, reporter

    def handle_events(self, events: Iterable[dict[str, Any]]) -> None:
        self._tracker.set_load_id(read_load_id(self._context.host))
        gpus = {gpu.uuid: gpu for gpu in self._context.inventory.gpus}
        for event in events:
            gpu, kind = gpus.get(event.get("gpu", "")), event["kind"]
            if gpu and kind == "xid":
                self._handle_xid(gpu, Xid("", event["data"], tuple(event["instance"])), "event")
                continue
            if gpu and kind == "unavailable":
                # The kernel names the Xid, though nvml.h does not promise to pass it on.
                is_named = XIDS.get(xid(event["data"]), OTHER_XID).verdict is Verdict.WITHDRAW
                self._raise(gpu, xid(event["data"]) if is_named else "gpu-unavailable")
            elif gpu and kind == "recovery-action":
                self._tracker.record_recovery_action(gpu.uuid, event["data"])
            self.poll_needed.fire()

    def handle_records(self, records: Iterable[tuple[int, str]], *, past: bool) -> bool:
        """Handle records of the kernel log, and return True if any was a new line about a GPU."""
        self._tracker.set_load_id(read_load_id(self._context.host))
        self._take_early_xids()  # first, since one of these records may tell of their GPU's reset
        before = self._tracker.log_position
        for sequence, text in records:
            if sequence > self._tracker.log_position and (line := parse_line(text)):
                self._tracker.log_position = sequence
                self._handle_line(line, text, past=past)
        return self._tracker.log_position != before

    def handle_early_xids(self) -> None:
        """Handle the Xids that were logged before their GPU was in the inventory."""
        if self._tracker.early_xids.lines:
            self._tracker.set_load_id(read_load_id(self._context.host))
            self._take_early_xids()

    def _take_early_xids(self) -> None:
        for gpu in self._context.inventory.gpus:
            for error in self._tracker.early_xids.take(gpu.bus_id):
                self._handle_xid(gpu, error, "log", past=True)

    def _handle_line(self, line: Xid | OffTheBus | Sxid | Reset, text: str, *, past: bool) -> None:
        gpus = (*self._context.inventory.gpus, *self._context.inventory.absent)
        if isinstance(line, Reset):
            self._tracker.record_reset(line.uuid)
            self.counter.end_pairs(line.uuid)
            if all(gpu.uuid != line.uuid for gpu in gpus):
                self._tracker.early_xids.clear()
            self.poll_needed.fire()
        elif isinstance(line, Sxid):
            self._handle_sxid(line, past=past)
        elif gpu := next((gpu for gpu in gpus if gpu.bus_id == line.bus_id), None):
            if isinstance(line, OffTheBus):
                self._raise(gpu, xid(_FALLEN_OFF_THE_BUS), past=past)
            else:
                self._handle_xid(gpu, line, "log", past=past)
        elif isinstance(line, Xid):
            self._tracker.early_xids.add(line, text, self._tracker.load_id)

    def _handle_xid(self, gpu: Gpu, error: Xid, source: XidSource, *, past: bool = False) -> None:
        policy = self._context.settings.policy(xid(error.code))
        is_new = past or self.counter.count_xid(gpu.uuid, error, policy.meaning, source, monotonic())
        # What looks like the second report of a fault that has ended may be a new error.
        standing = ((fault.gpu, fault.signal) for fault in self._tracker.faults.values())
        if is_new or (policy.verdict is Verdict.WITHDRAW and (gpu.uuid, xid(error.code)) not in standing):
            self._raise(gpu, xid(error.code), instance=error.instance, past=past)
        if error.is_fatal_nvlink and policy.verdict is not Verdict.IGNORE:
            self._raise(gpu, "nvlink-fatal", f"Xid {error.code}", past=past)
        if error.asks_for_reset and policy.verdict is not Verdict.IGNORE:
            self._raise(gpu, "ecc-needs-reset", past=past)
        if error.code == RECOVERY_CHANGED:
            self._tracker.record_recovery_action(gpu.uuid, error.recovery_action)
            self.poll_needed.fire()

    def _handle_sxid(self, error: Sxid, *, past: bool) -> None:
        """Withdraw every GPU that uses the fabric, or warn once for all, since an SXid names no GPU."""
        snapshot, verdict = self._context.inventory, self._context.settings.policy(error.signal).verdict
        if not past:
            self.counter.count_sxid(error.code)
        if verdict.affects_offers:
            # Links can come up after they were read. The SXid itself shows that the node has some.
            linked = {uuid for pair, link in snapshot.links.items() if link.nvlinks for uuid in pair}
            models = {gpu.name for gpu in snapshot.gpus if gpu.uuid in linked or not linked}
            for gpu in snapshot.gpus:
                if gpu.name in models and not gpu.mig_enabled:
                    self._raise(gpu, error.signal, error.text, past=past)
        elif verdict is Verdict.WARN and not past:
            fault = Fault("The NVLink fabric", "", error.signal, error.text, self._tracker.load_id)
            self._reporter.warn(fault)

    def _raise(
        self, gpu: Gpu, signal: str, detail: str = "", instance: tuple[int, ...] = (), *, past: bool = False
    ) -> None:
        """Raise a signal on the MIG devices that match `instance`, or on the whole GPU if none does."""
        verdict = self._context.settings.policy(signal).verdict
        parts = [
            part.uuid
            for part in gpu.mig_devices
            if instance and (part.gpu_instance, part.compute_instance)[: len(instance)] == instance
        ]
        for device in parts or [gpu.uuid]:
            if verdict.affects_offers:
                self.poll_needed.fire()  # a reset shows only against counters that were read after the fault
                self._tracker.add(device, gpu.uuid, signal, detail, since_boot())
            elif verdict is Verdict.WARN and not past:
                self._reporter.warn(Fault(device, gpu.uuid, signal, detail, self._tracker.load_id))
