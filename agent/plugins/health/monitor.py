"""The plugin's tasks: follow NVML's events, the kernel log and resets, poll the GPUs, and report."""

from dataclasses import replace
from time import monotonic

import anyio

from agent.plugin import Context, Finding, Snapshot, reconcile, until
from agent.plugin.gpus import read_selector, selected
from agent.plugin.host import KernelLog, read_load_id, since_boot
from agent.plugin.loops import Trigger, next_round, untracked
from agent.plugin.model import CLEAR_FAULTS, DriverState, problems
from agent.plugins.health.events import EventHandler
from agent.plugins.health.faults import FaultTracker
from agent.plugins.health.missing import unnamed_cards
from agent.plugins.health.poller import Poller
from agent.plugins.health.reporter import FaultReporter
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.stored import FAULTS_FILE, StoredFaults

# This pause follows each report, so that the kubelet hears first and a storm is handled in batches.
_BATCH_SECONDS = 0.02
# A MIG device's error may be logged without its instance. The event names it, and so should come first.
_EVENT_HEAD_START_SECONDS = 0.1
_BETWEEN_POLLS_SECONDS = 0.1
_RETRY_SECONDS = 1
_SAVE_POSITION_SECONDS = 30


class HealthMonitor:
    """Feeds the fault tracker from its three sources, and reports and stores what the tracker holds."""

    def __init__(self, context: Context[HealthSettings]) -> None:
        self._context = context
        self._store = context.store(FAULTS_FILE)
        self._saved, self._saved_at = self._store.load() or StoredFaults(), monotonic()
        stored = self._saved.on_current_clock(read_load_id(context.host))
        self._tracker = FaultTracker(stored, lambda signal: context.settings.policy(signal))
        self._reporter = FaultReporter(context, self._tracker)
        self._handler = EventHandler(context, self._tracker, self._reporter)
        self._kernel_log = KernelLog(context.host)
        self._faults_changed = Trigger()
        self._first_poll_done = anyio.Event()
        self._poller = Poller(context, self._tracker, self._reporter, stored)
        self._resets_recorded = self._resets_read = context.state.resets.current
        self._cleared_by, self._dismissed = stored.cleared_by, stored.dismissed
        self._node_name = stored.node_name

    async def run(self) -> None:
        jobs = self._follow_events, self._follow_kernel_log, self._keep_polling
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(reconcile, self._record_resets)
                for job in jobs:
                    tasks.start_soon(job)
                await reconcile(self._report_and_save, wake_on=[self._faults_changed])
        except Exception:
            # A plugin that has failed vets nothing, but its findings stay.
            self._reporter.publish(self._dismissed, {}, [])
            raise
        finally:
            self._kernel_log.close()
            self._store.save(self._to_stored())

    def _record_resets(self) -> None:
        """Record the resets that the agent itself makes, for whichever reason."""
        if (resets := self._context.state.resets.current) != self._resets_recorded:
            for gpu in resets - self._resets_recorded:
                self._tracker.record_reset(gpu)
                self._handler.counter.end_pairs(gpu)
            self._resets_recorded = resets
            self._handler.poll_needed.fire()

    async def _follow_events(self) -> None:
        while True:
            self._handler.handle_events(await self._context.nvml.events())
            self._faults_changed.fire()

    async def _follow_kernel_log(self) -> None:
        await self._first_poll_done.wait()
        while True:
            await self._kernel_log.wait()
            while (records := self._kernel_log.read()) is not None:
                has_mig = any(gpu.mig_devices for gpu in self._context.inventory.gpus)
                await anyio.sleep(_EVENT_HEAD_START_SECONDS if has_mig else 0)
                if self._handler.handle_records(records, past=False):
                    self._faults_changed.fire()

    async def _keep_polling(self) -> None:
        # Log lines name a GPU by its PCI address, so they too must wait for the inventory.
        await until(lambda: self._context.inventory.driver)
        while (records := self._kernel_log.read()) is not None:
            self._handler.handle_records(records, past=True)
            await anyio.lowlevel.checkpoint()
        await reconcile(self._poll, wake_on=[self._handler.poll_needed])

    async def _poll(self) -> float:
        """Read every GPU, report the result, and return the seconds until the next poll."""
        context = self._context
        # A new worker asks for this poll while NVML is still closed, and hears no events until it has had it.
        await until(lambda: not context.nvml.is_closed.current)
        self._handler.handle_early_xids()
        resets = self._resets_recorded
        with context.state.watchdog.step("reading the GPUs' health"):
            is_due = await self._poller.read_all(self._faults_changed.fire)
        if self._poller.is_complete:
            self._resets_read = resets
        self._first_poll_done.set()
        with untracked():  # a change to the Node or its pods is no reason to poll
            self._report()
        context.vetted(self._poller.vetted)
        self._faults_changed.fire()

        await anyio.sleep(_BETWEEN_POLLS_SECONDS)
        delays = [0 if is_due else next_round(context.settings.interval)]
        if context.inventory.driver:
            delays += [due - since_boot() for due in self._tracker.hold_deadlines(context.settings.hold)]
            delays += [
                _RETRY_SECONDS for gpu in context.inventory.gpus if gpu.uuid not in self._poller.vetted
            ]
            delays += [0] if self._resets_read != self._resets_recorded else []
        return max(0, min(delays))

    async def _report_and_save(self) -> None:
        # Until the first poll, the tracker may hold faults that were repaired while the agent was down.
        will_poll_soon = self._context.inventory.state in (DriverState.STARTING, DriverState.READY)
        if self._first_poll_done.is_set() or not will_poll_soon:
            self._report()
        await anyio.sleep(_BATCH_SECONDS)
        # A storm changes only what the log can tell again, and a poll only the counters. Those can wait.
        stored, saved = self._to_stored(), self._saved
        has_changed = saved != replace(
            stored, log_position=saved.log_position, early_xids=saved.early_xids, counters=saved.counters
        )
        if has_changed or monotonic() - self._saved_at > _SAVE_POSITION_SECONDS:
            self._saved, self._saved_at = stored, monotonic()
            self._store.save(stored)

    def _to_stored(self) -> StoredFaults:
        links = self._poller.links
        return replace(
            self._tracker.to_stored(),
            nvlinks=dict(links.nvlinks),
            pcie_widths=dict(links.pcie_widths),
            on_nvswitch=frozenset(links.on_nvswitch),
            accepted_links=frozenset(links.accepted),
            cleared_by=self._cleared_by,
            dismissed=self._dismissed,
            node_name=self._node_name,
        )

    def _report(self) -> None:
        if detached := {gpu.uuid for gpu in self._context.inventory.detached}:
            self._tracker.set_load_id(read_load_id(self._context.host))
            self._tracker.stop_reading(detached)
        self._update_dismissed()
        consumed, findings = self._clear_on_request()
        if error := self._kernel_log.error:
            findings.append(problems.KERNEL_LOG_UNREADABLE.found(f"Cannot read /dev/kmsg: {error}."))
        self._reporter.publish(self._dismissed, consumed, findings)
        self._context.state.errors.set(self._handler.counter.counts(self._tracker.faults.values()))
        self._context.state.resets_seen.set(self._resets_read)

    def _update_dismissed(self) -> None:
        """Stop missing another node's GPUs, and start again to miss a GPU that has come back."""
        snapshot, name = self._context.inventory, self._context.state.settings.current.node_name
        if snapshot.has_counted and (snapshot.gpus or snapshot.absent):
            known = StoredFaults(dismissed=self._dismissed, node_name=self._node_name)
            dismissed = known.dismissed_on(name, snapshot)
            if dismissed - self._dismissed:
                self._context.log.info("Another node has left its record of GPUs", node=self._node_name)
            self._dismissed, self._node_name = dismissed & _missable(snapshot), name

    def _clear_on_request(self) -> tuple[dict[str, str], list[Finding]]:
        """Clear the faults that the clear-faults annotation names, once for each value.

        Return the annotation to remove, so that it cannot hide a later fault, and the findings about it.
        An annotation with a mistake stays on the Node.
        """
        node, snapshot = self._context.state.node.current, self._context.inventory
        gpus = (*snapshot.gpus, *snapshot.absent)
        if node is None or not gpus:
            return {}, []
        value = node.annotations.get(CLEAR_FAULTS)
        terms, _ = read_selector(node.annotations, CLEAR_FAULTS, ())
        # A card that NVML has never named is no GPU of the inventory, and has only its address.
        unnamed = set(unnamed_cards(snapshot))
        others = ",".join(word for word in (value or "").split(",") if word.strip() not in unnamed)
        _, mistakes = read_selector({CLEAR_FAULTS: others}, CLEAR_FAULTS, gpus)
        if value != self._cleared_by:
            self._cleared_by = value
            # The terms themselves can also choose a GPU that is no longer known.
            chosen = {device.uuid for _, device in selected(terms, gpus)} | set(terms)
            cleared = self._tracker.clear(
                lambda fault: not chosen.isdisjoint({fault.device, fault.gpu, "all"})
            )
            self._reporter.announce_recovery(cleared, "an operator cleared its faults")
            self._dismissed |= _missable(snapshot) & (chosen | unnamed if "all" in chosen else chosen)
            for gpu in chosen & {gpu.uuid for gpu in gpus}:
                self._poller.forget(gpu)
                self._handler.poll_needed.fire()
            for gpu in {gpu.uuid for gpu, _ in selected(terms, gpus)}:
                self._context.state.answers.give(CLEAR_FAULTS, gpu, "cleared")
        return ({} if value is None or mistakes else {CLEAR_FAULTS: value}), mistakes


def _missable(snapshot: Snapshot) -> set[str]:
    return {*(gpu.uuid for gpu in snapshot.absent), *unnamed_cards(snapshot)}
