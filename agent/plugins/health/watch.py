"""Three sources fill the book: NVML's events, the kernel log, and readings. One task tells and stores it."""

from time import time

import anyio
import anyio.lowlevel

from agent.host.kernel_log import PATH, KernelLog
from agent.host.store import Store
from agent.model import problems
from agent.model.coordination import Requests
from agent.model.devices import Gpu
from agent.model.findings import Finding
from agent.model.holders import Holders
from agent.model.node import NodeView
from agent.nvml.process import GPU_IS_LOST, NODE_WIDE_ERRORS, RESET_REQUIRED, NvmlError
from agent.nvml.session import GpuUnresponsiveError, StartError
from agent.plugin import Context, Snapshot
from agent.plugins.health.book import Book, Epoch, Memory
from agent.plugins.health.explain import CLEAR
from agent.plugins.health.intake import Intake
from agent.plugins.health.reading import Reading, judge
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.tell import Teller
from agent.settings.core import Settings
from agent.state.bus import Subscription
from agent.state.offers import all_devices, read_selector, selected

# After telling, so that the kubelet hears before the disk is waited for, and a storm is told in batches.
_BREATH_SECONDS = 0.02
# A MIG device's error may be logged without its instance. Its event has that, and should come first.
_EVENT_HEAD_START_SECONDS = 0.1
_LEAST_PAUSE_SECONDS = 0.1


async def watch_health(context: Context[HealthSettings]) -> None:
    await _Watcher(context).run()


def _is_the_drivers(answer: Reading | NvmlError) -> bool:
    return isinstance(answer, StartError) or (
        isinstance(answer, NvmlError) and answer.code in NODE_WIDE_ERRORS
    )


class _Watcher:
    def __init__(self, context: Context[HealthSettings]) -> None:
        self._context = context
        self._store = Store(context.host, "health.json", Memory, context.state.findings.report)
        self._memory = memory = self._store.load() or Memory()
        self._book = Book(memory, lambda signal: context.settings.rule(signal))
        self._teller = Teller(context, self._book)
        self._intake = Intake(context, self._book, self._teller.warn)
        self._log = KernelLog(context.host)
        self._readings: dict[str, Reading] = {}
        self._boot_id, self._cleared_by = memory.boot_id, memory.cleared_by
        self._nvlinks, self._intake.log_position = dict(memory.nvlinks), memory.log_position
        self._caught_up = anyio.Event()
        self._to_tell, self._to_read = Subscription(), Subscription()

    async def run(self) -> None:
        bus = self._context.bus
        self._teller.publish({}, [])
        try:
            with (
                bus.subscribe(Snapshot, Settings, Requests, Holders, NodeView) as self._to_tell,
                bus.subscribe(Snapshot, Settings) as self._to_read,
            ):
                async with anyio.create_task_group() as tasks:
                    for job in (
                        self._follow_events,
                        self._follow_log,
                        self._keep_reading,
                        self._keep_telling,
                    ):
                        tasks.start_soon(job)
        finally:
            self._log.close()

    def _taken(self) -> None:
        self._to_tell.wake()
        if self._intake.wants_reading:
            self._to_read.wake()

    async def _follow_events(self) -> None:
        while True:
            for event in await self._context.nvml.events():
                self._intake.take_event(event)
            self._taken()

    async def _follow_log(self) -> None:
        await self._caught_up.wait()
        while True:
            await self._log.wait()
            while (records := self._log.read()) is not None:
                split = any(gpu.mig_devices for gpu in self._context.inventory.gpus)
                await anyio.sleep(_EVENT_HEAD_START_SECONDS if split and len(records) < 10 else 0)
                self._refresh_epoch()
                position = self._intake.log_position
                self._intake.take_records(records, past=False)
                if self._intake.log_position != position:
                    self._taken()

    async def _keep_reading(self) -> None:
        context = self._context
        while True:
            if context.inventory.driver:
                await self._read_all(context.inventory.gpus)
            else:
                context.vetted(())  # after a new driver, the fabric takes a while to come up
            self._to_tell.wake()
            await anyio.sleep(_LEAST_PAUSE_SECONDS if self._caught_up.is_set() else 0)
            due = self._book.next_due(context.settings.hold)
            await self._to_read.wait(min(context.settings.interval, max(0, due - time()) if due else 1e9))

    async def _read_all(self, gpus: tuple[Gpu, ...]) -> None:
        context, first = self._context, not self._caught_up.is_set()
        self._refresh_epoch()
        while first and (records := self._log.read()) is not None:
            self._intake.take_records(records, past=True)
            await anyio.lowlevel.checkpoint()
        self._intake.wants_reading = False
        answers = {gpu.uuid: await self._read(gpu) for gpu in gpus}
        if context.inventory.driver is None or any(map(_is_the_drivers, answers.values())):
            self._caught_up.set()
            context.vetted(gpu.uuid for gpu in gpus if context.inventory.driver)
            return  # the driver's trouble is no GPU's fault

        readings = {uuid: answer for uuid, answer in answers.items() if isinstance(answer, Reading)}
        epoch, now = self._intake.epoch, time()
        for gpu in gpus:
            if reading := readings.get(gpu.uuid):
                signals = judge(
                    reading, self._readings.get(gpu.uuid), self._expected_nvlinks(gpu, gpus, readings)
                )
                self._book.observe(gpu.uuid, signals, reading, epoch, now)
            else:
                self._book.observe(
                    gpu.uuid, self._signals_of_failure(gpu, answers[gpu.uuid]), None, epoch, now
                )
        self._readings |= readings
        self._book.tidy({device.uuid for _, device in all_devices(gpus)}, readings, epoch, now)
        # What was mended while the agent was away needs no hold, unless it keeps coming back.
        mended = self._book.end_those_due(now + context.settings.hold * first, context.settings.hold)
        self._teller.recovered(
            [f for f in mended if not first or f in self._memory.faults], "it has passed its checks"
        )
        self._tell()
        self._caught_up.set()
        context.vetted(gpu.uuid for gpu in gpus)

    async def _read(self, gpu: Gpu) -> Reading | NvmlError:
        try:
            return Reading(**await self._context.nvml.ask(gpu, "health"))
        except NvmlError as error:
            return error

    def _signals_of_failure(self, gpu: Gpu, error: object) -> dict[str, str | None]:
        code = error.code if isinstance(error, NvmlError) else None
        if code == GPU_IS_LOST:
            self._intake.incident(gpu, "gpu-lost")
            return {}
        if isinstance(error, GpuUnresponsiveError):
            return {"gpu-hung": ""}
        return {"needs-reset": ""} if code == RESET_REQUIRED else {"gpu-missing": str(error)}

    def _expected_nvlinks(self, gpu: Gpu, gpus: tuple[Gpu, ...], readings: dict[str, Reading]) -> int:
        """Links that are down can be normal: on PCIe cards with no bridge, and while MIG is on."""
        own = readings[gpu.uuid]
        if gpu.mig_enabled or own.nvlinks is None:
            return 0
        self._nvlinks[gpu.uuid] = max(self._nvlinks.get(gpu.uuid, 0), own.nvlinks)
        peers = [readings[other.uuid] for other in gpus if other.name == gpu.name and other.uuid in readings]
        return max([self._nvlinks[gpu.uuid], *(peer.nvlinks or 0 for peer in peers if peer.on_nvswitch)])

    def _refresh_epoch(self) -> None:
        host, driver = self._context.host, self._context.inventory.driver
        boot_id = host.text("/proc/sys/kernel/random/boot_id") or None
        module = host.entry("/sys/module/nvidia")
        self._intake.epoch = Epoch(boot_id, f"{driver.version}/{module.inode}" if module and driver else None)
        if boot_id != self._boot_id:
            self._boot_id, self._intake.log_position, self._nvlinks = boot_id, -1, {}

    async def _keep_telling(self) -> None:
        async for _ in self._to_tell:
            if self._caught_up.is_set() or not self._context.inventory.driver:
                self._tell()
            await anyio.sleep(_BREATH_SECONDS)
            if self._caught_up.is_set():
                faults = tuple(fault for fault in self._book.faults.values() if self._book.withdraws(fault))
                position = self._intake.log_position
                self._store.save(
                    Memory(
                        self._boot_id,
                        position,
                        faults,
                        dict(self._book.strikes),
                        dict(self._nvlinks),
                        self._cleared_by,
                    )
                )

    def _tell(self) -> None:
        consumed, complaints = self._obey_operator()
        if self._log.error:
            complaints.append(problems.KERNEL_LOG_UNREADABLE.found(f"Cannot read {PATH}: {self._log.error}."))
        self._teller.publish(consumed, complaints)
        self._context.state.errors.set(self._intake.tally.counts())

    def _obey_operator(self) -> tuple[dict[str, str], list[Finding]]:
        """The annotation is acted on once, and then removed, so that it cannot hide a later fault."""
        node, gpus = self._context.state.node.current, self._context.inventory.gpus
        if node is None or not gpus:
            return {}, []
        asked = node.annotations.get(CLEAR)
        terms, complaints = read_selector(node.annotations, CLEAR, gpus)
        if asked != self._cleared_by:
            self._cleared_by = asked
            chosen = {device.uuid for _, device in selected(terms, gpus)} | set(terms)
            cleared = self._book.forget(lambda fault: bool({fault.device, fault.gpu, "all"} & chosen))
            for fault in cleared:
                self._book.strikes.pop(fault.device, None)
            self._teller.recovered(cleared, "an operator cleared its faults")
            self._to_read.wake()
        return ({CLEAR: asked} if asked is not None and not complaints else {}), complaints
