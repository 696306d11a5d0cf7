"""Finds the driver and reads the GPUs into a snapshot, for the agent and for `doctor`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeVar

from agent.driver.evidence import Evidence, explain_absence, gather, state_without_driver, unreadable_paths
from agent.driver.files import missing_libraries
from agent.driver.gpus import GpuReader, as_devices
from agent.driver.known_gpus import (
    GPUS_FILE,
    dra_minors,
    not_taken,
    numbered,
    stored_gpu,
    with_dra_minors,
    with_failed,
)
from agent.driver.nodes import check_nodes, find_dev_root
from agent.driver.prepare import CHAR_LINKS, prepare_host, prepare_pod
from agent.driver.unified_memory import with_unified_memory
from agent.driver.vgpu import unlicensed
from agent.host import pci
from agent.host.blocking import off_loop
from agent.host.cgroups import cgroup_of
from agent.host.looks import UnreadableError
from agent.host.store import Report, Store
from agent.host.tree import Host, TracedHost
from agent.host.watch import ChangeDetector
from agent.model import problems
from agent.model.devices import Gpu, PciCard
from agent.model.driver import UNKNOWN_VERSION, Driver, Flaw, Rejection
from agent.model.findings import Finding
from agent.model.inventory import DriverState, Snapshot
from agent.model.paths import HostPath
from agent.nvml.process import DRIVER_NOT_LOADED, VERSION_MISMATCH, NvmlError, Workers
from agent.nvml.session import NOT_IN_USE, Session
from agent.nvml.topology import Topology
from agent.settings.core import DriverSettings

T = TypeVar("T")

_MAX_HUNG_PATHS = 4
_TO_RETRY = (
    problems.PREPARATION_FAILED.code,
    problems.DEVICE_NODE_MISSING.code,
    problems.UVM_MISSING.code,
    problems.VGPU_UNLICENSED.code,
)


class _NoGpuListedError(NvmlError):
    """NVML works, but it lists no GPU and never has."""


class _Settled(NamedTuple):
    """A snapshot with nothing to retry. It is reused while the host's files and these inputs are the same."""

    snapshot: Snapshot
    settings: DriverSettings
    answering: list[Gpu]


class Scanner:
    """Scans the node, and keeps the NVML session of the driver that it has found."""

    def __init__(
        self,
        host: Host,
        on_unresponsive: Callable[[], None] = lambda: None,
        report: Report | None = None,
        has_published: Callable[[], bool] = lambda: False,
    ) -> None:
        """Set up the scanner. Without `report`, it reads gpus.json but does not write it."""
        self._store = Store(host, GPUS_FILE, report)
        self._known: tuple[Gpu, ...] | None = None
        self._has_published = has_published
        # Until DRA names are published, they follow the minors, as those of NVIDIA's driver do.
        self._dra_minors: dict[int, int] = {}
        self.workers = Workers()
        self._reader: GpuReader | None = None
        self._closed_session: Session | None = None
        self._host = host
        self._on_unresponsive = on_unresponsive
        self._changes = ChangeDetector()
        self._evidence: Evidence | None = None
        self._node_trace = host.traced()
        self._relied_on: tuple[TracedHost, ...] = ()
        self._loaded: object = None
        self.topology = Topology()
        self._answering: list[Gpu] = []
        self._read_in_session: dict[str, Gpu] = {}
        self._last = Snapshot()
        self._settled: _Settled | None = None

    @property
    def session(self) -> Session | None:
        reader = self._reader  # read once, since another thread calls this
        return reader.session if reader else None

    def outdated(self) -> bool:
        """Return whether a host file has changed that the last scan relied on. This blocks."""
        return not self._relied_on or self._changes.changed(*self._relied_on)

    async def scan(self, settings: DriverSettings, changed: Collection[str] | None = None) -> Snapshot:
        """Scan the node. Raises UnreadableError if an unreadable file leaves the result unknown.

        Given the UUIDs of the GPUs that have `changed`, it asks NVML about no other that has answered before.
        """
        self._answering = [gpu for gpu in self._answering if changed is not None and gpu.uuid not in changed]
        self._recall()
        evidence, settled = self._evidence, self._settled
        if not (evidence and settled and settled.settings == settings) or await _skipping_hung_paths(
            self.outdated
        ):
            self._settled = None
            evidence = self._evidence = await _skipping_hung_paths(
                partial(self._fresh_evidence, settings.root)
            )
            self._node_trace = self._host.traced()
        self._last = replace(await self._conclude(evidence, settings), platform=evidence.platform_name)
        self._relied_on = (evidence.host, self._node_trace)
        if self._last.driver:
            self._known = (*self._last.gpus, *self._last.absent)
            if self._dra_minors or self._has_published():
                self._dra_minors = dra_minors(self._last.gpus, self._dra_minors)
            self._store.save(tuple(stored_gpu(gpu, self._dra_minors.get(gpu.index)) for gpu in self._known))
        return self._last

    async def read_bus(self) -> tuple[tuple[PciCard, ...], tuple[Gpu, ...]]:
        """Return the cards and the GPUs that were ever known, without NVML. Both are empty if unreadable."""
        with suppress(UnreadableError):
            return await off_loop(pci.find_cards, self._host) or (), self._recall()
        return (), ()

    def _recall(self) -> tuple[Gpu, ...]:
        if self._known is None:
            stored = self._store.load() or ()
            self._known = tuple(gpu.to_model() for gpu in stored)
            self._dra_minors = {gpu.index: gpu.dra_minor for gpu in stored if gpu.dra_minor is not None}
        return self._known

    async def _conclude(self, evidence: Evidence, settings: DriverSettings) -> Snapshot:
        rejected = list(evidence.rejected)
        # The driver in use is tried first, so that trying a broken one never ends its worker.
        in_use = self._last.driver.nvml if self._last.driver else None
        candidates = sorted(evidence.candidates, key=lambda driver: driver.nvml != in_use)
        while candidates:
            driver = candidates.pop(0)
            try:
                snapshot = await self._with_driver(driver, evidence, settings)
            except NvmlError as error:
                self.drop_session()
                rejected.append(_rejection(driver, error))
                continue
            reason = (
                f"{'is not needed, since' if driver.start_check else 'would do, but'} {driver.nvml} is in use"
            )
            rejected += [Rejection(other.nvml, Flaw.NOT_NEEDED, reason) for other in candidates]
            findings = (
                *snapshot.findings,
                *evidence.findings,
                *unreadable_paths(evidence, driver),
                *_root_unused(driver, evidence),
                *missing_libraries(driver),
            )
            return replace(snapshot, rejected=tuple(rejected), findings=findings)

        self.drop_session()
        cause = explain_absence(evidence, rejected)
        return Snapshot(
            state_without_driver(cause),
            rejected=tuple(rejected),
            cards=evidence.cards or (),
            gpus=self._last.gpus,
            absent=tuple(gpu for gpu in self._known or () if gpu not in self._last.gpus),
            findings=(cause,),
        )

    def drop_session(self) -> None:
        if self.session:
            self.session.close()
            self._closed_session = self.session
        self._reader = self._loaded = self._settled = None
        self.topology, self._answering, self._read_in_session = Topology(), [], {}

    async def close(self, seconds: float = 2) -> bool:
        """Release the driver. Return True if no worker is left."""
        self.drop_session()
        return await self.workers.end_all(seconds)

    def _fresh_evidence(self, root: HostPath | None) -> Evidence:
        evidence = self._evidence
        if evidence and evidence.configured_root == root and not evidence.host.changed():
            return evidence
        return gather(self._host, root)

    async def _with_driver(self, driver: Driver, evidence: Evidence, settings: DriverSettings) -> Snapshot:
        # A trace must not grow once the change detector has it.
        trace = self._host.traced() if self._settled else self._node_trace

        def prepare(gpus: tuple[Gpu, ...]) -> tuple[HostPath, list[Finding]]:
            dev_root = find_dev_root(trace, driver, settings.dev_root)
            arguments = (self._host, evidence.current_kernel(), driver, dev_root, gpus)
            findings = prepare_host(*arguments) if settings.prepare_node else []
            prepare_pod(*arguments)
            return dev_root, findings

        settled, self._settled = self._settled, None
        if settled:
            dev_root, findings = settled.snapshot.dev_root, list[Finding]()
        else:
            dev_root, findings = await off_loop(prepare, self._last.gpus)
        reader = self._reader_for(driver, evidence, settings.timeout)
        session = reader.session
        cgroup = cgroup_of(self._host, "self") if evidence.kernel.accounts_memory else None
        # The facts of the card last, but another driver may have joined another clique, or learned to limit.
        earlier = chain(
            (replace(gpu, clique=None, limits_memory=True) for gpu in self._known or ()),
            self._read_in_session.values(),
        )
        answering, failures = await reader.read(
            cgroup and str(self._host.local(cgroup)), self._answering, earlier
        )
        self._answering = answering
        self._read_in_session |= {gpu.uuid: gpu for gpu in answering}
        # This is the usual case.
        if settled and answering == settled.answering and not (failures or self.topology.doubted):
            self._settled = settled
            return settled.snapshot
        if failures:
            await session.count()  # raises if it is the driver that went, for which no GPU is to blame
        if not (answering or failures or self._last.gpus):
            raise _NoGpuListedError("NVML lists no GPU")
        if driver.version == UNKNOWN_VERSION:
            driver = replace(driver, version=await session.driver_version() or UNKNOWN_VERSION)
        links = await self.topology.links(session, answering)
        present, absent = numbered(answering, self._known or (), evidence.cards or (), session.gpu_count)
        gpus, faults = with_failed([gpu for gpu in self._last.gpus if gpu in absent], present, failures)
        if present and {gpu.uuid for gpu in present}.isdisjoint(gpu.uuid for gpu in self._known or ()):
            self._dra_minors = {}  # they are another machine's
        # Where all GPUs are one device, that has one name, whichever of them answer.
        gpus = with_dra_minors(as_devices(gpus, driver), {} if driver.device_id else self._dra_minors)

        def finish() -> Snapshot:
            sized = (with_unified_memory(gpu, self._host, settings.unified_memory_bytes) for gpu in gpus)
            located = tuple(
                replace(gpu, numa_node=pci.numa_node(self._host, gpu.bus_id or "none")) for gpu in sized
            )
            failed = findings if located == self._last.gpus else prepare(located)[1]
            self._node_trace = self._host.traced()
            nodes = check_nodes(self._node_trace, evidence.current_kernel(), driver, dev_root, located)
            self._node_trace.names(CHAR_LINKS)  # so that a deleted link is made again
            unclaimed = not_taken(evidence.cards or (), located, session.gpu_count) if not failures else ()
            licences = unlicensed(located, self._host, driver.root)
            return Snapshot(
                DriverState.READY,
                driver,
                session.cuda_version,
                cards=evidence.cards or (),
                gpus=located,
                absent=tuple(gpu for gpu in absent if gpu not in gpus),
                links=links,
                dev_root=dev_root,
                nodes=nodes.usable,
                device_paths=nodes.by_device,
                findings=(*faults, *nodes.findings, *failed, *unclaimed, *licences),
            )

        snapshot = await off_loop(finish)
        if not (failures or any(found.code in _TO_RETRY for found in snapshot.findings)):
            self._settled = _Settled(snapshot, settings, answering)
        return snapshot

    def _reader_for(self, driver: Driver, evidence: Evidence, seconds: float) -> GpuReader:
        loaded = (driver.nvml, driver.identity, evidence.kernel.version, evidence.kernel.gpu_minors, seconds)
        if self._reader is None or loaded != self._loaded:
            self.drop_session()
            self._reader = GpuReader(self._host, driver, self.workers, seconds, self._on_unresponsive)
            self._loaded = loaded
            if self._closed_session:
                self._reader.session.succeed(self._closed_session)
        return self._reader


def _root_unused(driver: Driver, evidence: Evidence) -> Iterator[Finding]:
    configured = evidence.configured_root
    is_used = driver.nvml in evidence.in_configured_root or driver.nvml.startswith(f"{configured}/")
    if configured and not is_used:
        message = f"The configured driver root is {configured}, but the driver in use is in {driver.root}."
        yield problems.CONFIGURED_ROOT_UNUSED.found(message)


async def _skipping_hung_paths(search: Callable[[], T]) -> T:
    """Run a search again each time that it hangs on a path, since the next try skips that path."""
    for _ in range(_MAX_HUNG_PATHS):
        with suppress(UnreadableError):
            return await off_loop(search)
    return await off_loop(search)


def _rejection(driver: Driver, error: NvmlError) -> Rejection:
    if isinstance(error, _NoGpuListedError):
        return Rejection(driver.nvml, Flaw.NO_GPUS, "works, but lists no GPU")
    if error.code == NOT_IN_USE:
        return Rejection(driver.nvml, Flaw.NOT_NEEDED, str(error))
    if error.code == DRIVER_NOT_LOADED:
        return Rejection(driver.nvml, Flaw.NOT_LOADED, f"cannot reach the kernel module: {error}")
    if error.code == VERSION_MISMATCH:
        return Rejection(driver.nvml, Flaw.WRONG_VERSION, f"does not match the loaded module: {error}")
    return Rejection(
        driver.cuda if driver.integrated else driver.nvml, Flaw.NVML_FAILED, f"does not work: {error}"
    )
