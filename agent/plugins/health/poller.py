"""Reads each GPU's state, compares it with the past and with the other GPUs, and tells the tracker."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from agent.plugin import Context, Gpu, NvmlError
from agent.plugin.gpus import GpuUnresponsiveError, StartError
from agent.plugin.host import read_load_id, since_boot
from agent.plugin.loops import untracked
from agent.plugin.model import problems
from agent.plugin.tuning import clock_ceiling
from agent.plugins.health import stragglers
from agent.plugins.health.counters import Counters
from agent.plugins.health.faults import FaultTracker
from agent.plugins.health.links import LinkHistory
from agent.plugins.health.policy import Signals
from agent.plugins.health.reading import Reading
from agent.plugins.health.reporter import FaultReporter
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.stored import StoredFaults
from agent.plugins.health.table import signals_of

_LINK_SIGNALS = ("nvlink-down", "fabric-down", "pcie-narrow")
# These are NVML's return codes.
_SIGNAL_BY_ERROR = {15: "gpu-lost", 16: "reset-required"}
_POWER_OR_IRQ_ERRORS = (8, 11)
_NODE_WIDE_ERRORS = (1, 4, 9, 17, 18)  # not initialised, no permission, no driver, blocked, wrong version


class Poller:
    """Polls the GPUs, and keeps their last readings."""

    def __init__(
        self,
        context: Context[HealthSettings],
        tracker: FaultTracker,
        reporter: FaultReporter,
        stored: StoredFaults,
    ) -> None:
        self.links = LinkHistory(stored)
        self.vetted: set[str] = set()
        """The GPUs that have been polled through the NVML library in use."""
        self.is_complete = False
        """Whether the last poll reached every GPU, if only to hear an error."""
        self._context, self._tracker, self._reporter = context, tracker, reporter
        known = ((f.gpu, f.signal, f.detail) for f in stored.faults if f.signal in stragglers.SIGNALS)
        self._stragglers = stragglers.StragglerDetector(known)
        self._library: str | None = None
        self._client: str | None = None
        self._readings: dict[str, Reading] = {}
        self._ever_polled: set[str] = set()

    async def read_all(self, on_fault: Callable[[], None]) -> bool:
        """Poll every GPU. Return True if another poll at once would say more."""
        context, driver = self._context, self._context.inventory.driver
        library = driver.nvml if driver else None
        if library != self._library:
            # The fabric takes a while to come up under a new driver, so every GPU is vetted again.
            self._library, self.vetted, self._readings = library, set(), {}
            self._tracker.restart_hold_times()
            context.vetted(())
        self.is_complete = driver is not None
        if driver is None:
            return False
        before, readings = dict(self._readings), {}
        self._client = None
        self._tracker.set_load_id(read_load_id(context.host))
        self._tracker.begin_poll()
        for gpu in context.inventory.gpus:
            if reading := await self._read(gpu):
                readings[gpu.uuid] = reading
            if self._tracker.faults:
                on_fault()  # at once, since the next GPU may hang
        self._readings = readings
        counters = {uuid: Counters.of(reading) for uuid, reading in readings.items()}
        shows_reset = self._tracker.end_poll(counters, await self._idle_gpus(before))
        snapshot = context.inventory
        devices = {device.uuid for gpu in snapshot.gpus for device in gpu.devices}
        self._tracker.drop_obsolete(devices, readings, since_boot(), {gpu.uuid for gpu in snapshot.absent})
        # The first GPUs of a first poll had no peers to be compared with.
        return shows_reset or bool(readings.keys() - before.keys())

    def forget(self, gpu: str) -> None:
        """Drop what comparisons have shown about a GPU, since an operator has cleared its faults."""
        if any((gpu, signal) in self._tracker.faults for signal in _LINK_SIGNALS):
            self.links.accept(gpu)
        self._stragglers.forget(gpu)

    async def _read(self, gpu: Gpu) -> Reading | None:
        """Read one GPU into the tracker. Return None if it does not answer."""
        context, reading, load_id = self._context, None, self._tracker.load_id
        try:
            reading = Reading(**await context.nvml.ask(gpu, "health"))
        except StartError:
            self.is_complete = False
            self._tracker.restart_hold_times()
            return None
        except NvmlError as error:
            signals = self._signals_of_failure(gpu, error)
        # A reload of the driver ends the NVML client, so one look serves the readings of one client.
        if not reading or reading.client != self._client:
            self._tracker.set_load_id(read_load_id(context.host))
        self._client = reading.client if reading else None
        clearing = reading if reading and not await self._lists_former_devices(gpu, reading) else None
        if self._tracker.load_id.reloaded_since(load_id):
            return await self._read(gpu)  # either module may have given that answer
        if reading:
            signals = self._signals_of(gpu, reading)
        first = gpu.uuid not in self._ever_polled
        ended = self._tracker.observe(
            gpu.uuid, signals, clearing, since_boot(), context.settings.hold, first=first
        )
        self._reporter.announce_recovery(ended, "it has passed its checks")
        self._ever_polled.add(gpu.uuid)
        self.vetted.add(gpu.uuid)
        return reading

    async def _lists_former_devices(self, gpu: Gpu, reading: Reading) -> bool:
        """Say whether a fault must last, since the inventory has yet to see what its remedy did to MIG."""
        faults = (fault for fault in self._tracker.faults.values() if fault.gpu == gpu.uuid)
        if not (gpu.mig_enabled or reading.mig_enabled) or not any(map(self._tracker.is_mended, faults)):
            return False
        try:
            now = await self._context.nvml.ask(gpu, "gpu")
        except NvmlError:
            return True
        found = now["mig_enabled"], {device["uuid"] for device in now["mig_devices"]}
        return found != (gpu.mig_enabled, {device.uuid for device in gpu.mig_devices})

    def _signals_of(self, gpu: Gpu, reading: Reading) -> Signals:
        context, before = self._context, self._readings.get(gpu.uuid)
        alike = (peer.uuid for peer in context.inventory.gpus if peer.name == gpu.name)
        peers = {uuid: self._readings[uuid] for uuid in alike if uuid in self._readings and uuid != gpu.uuid}
        self._readings[gpu.uuid] = reading
        if self._has_other_links(gpu, reading, before):
            context.gpus.reread_links([gpu.uuid])
        judged = self.links.with_expectations(gpu.uuid, reading, before or Reading(), peers)
        lasting = context.settings.straggler_seconds
        with untracked():
            tuning = context.state.tuning.current.get(gpu.uuid, {})
        reading = replace(reading, clock_ceiling_mhz=clock_ceiling(tuning))
        return signals_of(judged) | self._stragglers.observe(gpu.uuid, reading, peers, since_boot(), lasting)

    def _has_other_links(self, gpu: Gpu, reading: Reading, before: Reading | None) -> bool:
        """Say whether the GPU's NVLinks have changed since the inventory read them."""
        if before:
            return reading.nvlinks != before.nvlinks
        links = self._context.inventory.links.items()
        return bool(reading.nvlinks) and not any(link.nvlinks for pair, link in links if gpu.uuid in pair)

    def _signals_of_failure(self, gpu: Gpu, error: NvmlError) -> Signals:
        """Return the signal that a failed query raises. Trouble with the driver as a whole raises none."""
        if isinstance(error, GpuUnresponsiveError):
            return {"gpu-hung": ""}
        if error.code in _SIGNAL_BY_ERROR:
            return {_SIGNAL_BY_ERROR[error.code]: ""}
        # When a GPU goes missing its neighbours' indices shift, and only the inventory knows which went.
        is_gone = error.code not in _NODE_WIDE_ERRORS and any(
            (finding.code, finding.device) == (problems.GPU_FAILED.code, gpu.uuid)
            for finding in self._context.inventory.findings
        )
        return {"gpu-missing": str(error)} if is_gone or error.code in _POWER_OR_IRQ_ERRORS else {}

    async def _idle_gpus(self, before: dict[str, Reading]) -> set[str]:
        """Return the GPUs that nothing holds. That matters only to a fault, and after a gap in the polls."""
        context, idle = self._context, set()
        for gpu in context.inventory.gpus if self._tracker.awaits_reset() else ():
            if (
                gpu.uuid in self._readings
                and before.get(gpu.uuid, Reading()).client != self._readings[gpu.uuid].client
            ):
                with suppress(NvmlError):
                    if not await context.nvml.processes(gpu):
                        idle.add(gpu.uuid)
        return idle
