"""Turns NVML's events and the kernel's lines into entries of the book."""

from collections.abc import Callable, Iterable
from time import time
from typing import Any

from agent.host.kernel_log import Record
from agent.model.devices import Gpu
from agent.plugin import Context
from agent.plugins.health import lines
from agent.plugins.health.book import Book, Epoch, Fault
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.table import Verdict, xid
from agent.plugins.health.tally import Source, Tally

_FALLEN_OFF = 79


class Intake:
    def __init__(self, context: Context[HealthSettings], book: Book, warn: Callable[[Fault], None]) -> None:
        self.epoch = Epoch()
        self.log_position = -1
        self.tally = Tally(context.state.errors.current)
        self.wants_reading = False
        """Something has happened that a fresh reading would tell more about."""
        self._context = context
        self._book = book
        self._warn = warn

    def take_event(self, event: dict[str, Any]) -> None:
        gpu = self._gpu(lambda gpu: gpu.uuid == event.get("gpu"))
        if gpu and event["kind"] == "xid":
            self._xid(gpu, lines.Xid("", event["data"], tuple(event["instance"])), "event")
        elif gpu and event["kind"] == "recovery-action" and event["data"]:
            self._book.note(gpu.uuid, action_seen=True)
        self.wants_reading |= event["kind"] != "xid"

    def take_records(self, records: Iterable[Record], *, past: bool) -> None:
        """Of the past, only what still matters is taken: faults, and what has mended them."""
        for sequence, text in records:
            if sequence > self.log_position and (line := lines.parse_line(text)):
                self.log_position = sequence
                self._take_line(line, past=past)

    def incident(
        self, gpu: Gpu, signal: str, detail: str = "", instance: tuple[int, ...] = (), *, past: bool = False
    ) -> None:
        verdict = self._context.settings.rule(signal).verdict
        # An instance that is not known is no reason to leave the GPU on offer.
        parts = [
            d.uuid
            for d in gpu.mig_devices
            if instance and (d.gpu_instance, d.compute_instance)[: len(instance)] == instance
        ]
        for device in parts or [gpu.uuid]:
            fault = Fault(device, gpu.uuid, signal, detail, self.epoch)
            if verdict is Verdict.WITHDRAW:
                self.wants_reading |= (device, signal) not in self._book.faults
                self._book.add(fault, time())
            elif verdict is Verdict.WARN and not past:
                self._warn(fault)

    def _take_line(self, line: lines.Xid | lines.OffTheBus | lines.Sxid | lines.Reset, *, past: bool) -> None:
        if isinstance(line, lines.Reset):
            self._book.note(line.uuid, was_reset=True)
            self.wants_reading = True
        elif isinstance(line, lines.Sxid):
            if not past:
                self.tally.sxid(line.code)
            self._sxid(line, past=past)
        elif gpu := self._gpu(lambda gpu: gpu.bus_id == line.bus_id):
            if isinstance(line, lines.OffTheBus):
                self.incident(gpu, xid(_FALLEN_OFF), past=past)
            else:
                self._xid(gpu, line, None if past else "log")

    def _xid(self, gpu: Gpu, error: lines.Xid, source: Source | None) -> None:
        signal = xid(error.code)
        meaning = self._context.settings.rule(signal).meaning
        if source is None or self.tally.xid(gpu.uuid, error.code, meaning, source, time()):
            self.incident(gpu, signal, instance=error.instance, past=source is None)
        if error.is_fatal_nvlink and error.code not in (147, 148):
            self.incident(gpu, "nvlink-fatal", f"Xid {error.code}", past=source is None)
        if error.asks_for_recovery:
            self._book.note(gpu.uuid, action_seen=True)
        self.wants_reading |= error.code == 154

    def _sxid(self, error: lines.Sxid, *, past: bool) -> None:
        """A switch names no GPU. The fabric is every GPU with an NVLink, and its trouble is told once."""
        snapshot = self._context.inventory
        linked = {uuid for pair, link in snapshot.links.items() if link.nvlinks for uuid in pair}
        if self._context.settings.rule(error.signal).verdict is Verdict.WITHDRAW:
            for gpu in snapshot.gpus:
                if gpu.uuid in linked:
                    self.incident(gpu, error.signal, error.text, past=past)
        elif self._context.settings.rule(error.signal).verdict is Verdict.WARN and not past:
            self._warn(Fault("The NVLink fabric", "", error.signal, error.text, self.epoch))

    def _gpu(self, condition: Callable[[Gpu], bool]) -> Gpu | None:
        return next(filter(condition, self._context.inventory.gpus), None)
