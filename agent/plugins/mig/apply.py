"""Applies a MIG config: plan, reserve, record, change, and roll back on failure. All GPUs change, or none."""

from dataclasses import replace
from functools import partial
from time import time
from typing import Any

from agent.plugin import ChangeError, Context, Gpu, off_loop
from agent.plugin.gpus import JournalEntry, NeedsRebootError
from agent.plugin.host import systemctl
from agent.plugin.model import BOOT_ID, counted, problems
from agent.plugin.settings import UsageError
from agent.plugins.mig.plan import (
    GpuPlan,
    NodeLayout,
    left_alone,
    left_to_claims,
    named_by,
    plan_node,
    read_node,
    reads_more_than,
)
from agent.plugins.mig.progress import MigProgress, MigResult, Stage
from agent.plugins.mig.settings import MigSettings
from agent.plugins.mig.stored import (
    MIG_FILE,
    LayoutChange,
    MigRequest,
    NodeChange,
    StoredLayout,
    StoredMig,
    Unplanned,
)
from agent.plugins.mig.systemd import active_clients, switch_units

Entries = list[JournalEntry[LayoutChange]]


class _BlockedError(Exception):
    """A change cannot begin, for a reason that may soon pass."""


class MigApplier:
    """Makes one MIG change at a time, for the plugin or for the `mig` command."""

    def __init__(self, context: Context[MigSettings]) -> None:
        self._context = context
        self._journal = context.gpus.journal
        self._store = context.store(MIG_FILE)
        self._gpus_after: tuple[Gpu, ...] = ()
        self._empties_node = False
        """The change has turned out to need a reboot while pods had GPUs."""
        self.reservation = context.gpus.reservation()
        self.stored = self._store.load() or StoredMig()

    @property
    def boot_id(self) -> str:
        return self._context.host.text(BOOT_ID)

    @property
    def unfinished(self) -> NodeChange | None:
        """Return the change that is under way, or else the latest one whose rollback has failed."""
        entries = self._journal.entries(LayoutChange)
        if self.stored.change or not entries:
            return self.stored.change
        return NodeChange(entries[-1].change.config, entries[-1].change.began)

    def rollback_reason(self, change: NodeChange) -> str | None:
        return next((entry.undoing for entry in self._entries_of(change) if entry.undoing), None)

    async def remember(self, **changes: Any) -> bool:
        """Change `stored`, and return whether it is on disk. A node that never uses MIG gets no file."""
        self.stored = replace(self.stored, **changes)
        is_unused = self.stored == StoredMig() and not self._store.has_content
        return is_unused or await self._store.commit(self.stored)

    async def apply_config(self, request: MigRequest, progress: MigProgress) -> MigResult | None:
        """Return None if the request was withdrawn, or the driver went, before anything was touched.

        Its devices then stay withheld, since the next request may well change them too.
        """
        self._empties_node = False
        result = await self._apply(request, progress)
        if result and result.undone and self._empties_node:
            return await self._apply(request, progress)
        return result

    def withhold_for_reboot(self, name: str) -> bool:
        """Withhold every GPU, but for an idle one that is too faulty to ever show that it is free."""
        holders = self._context.state.holders.current
        gpus = self._context.inventory.all_gpus
        faulty = holders.failing_gpus - {gpu.uuid for gpu in gpus if self._has_pods(gpu)}
        reason = problems.MIG_CHANGING.found(f"The MIG config {name} needs a reboot.")
        return self.reservation.withhold({gpu.uuid: None for gpu in gpus if gpu.uuid not in faulty}, reason)

    def _has_pods(self, gpu: Gpu) -> bool:
        devices = {gpu.uuid, *(device.uuid for device in gpu.mig_devices)}
        return bool(self._context.state.holders.current.allocations_on(devices))

    async def _apply(self, request: MigRequest, progress: MigProgress) -> MigResult | None:
        context, began = self._context, time()
        try:
            planned = await self._plan_and_wait(request, progress)
            if planned is None:
                return None
            plan, node = planned
            decided = named_by(request, node.states) - left_alone(context)
            units = await off_loop(active_clients, context.host, context.settings) if plan else ()
        except UsageError as error:
            self.reservation.release()
            progress.approve(context.inventory.gpus)
            return MigResult(Stage.FAILED, f"{error} Nothing was changed.")
        except _BlockedError as error:
            self.reservation.release()
            progress.approve(context.inventory.gpus)
            return MigResult(Stage.FAILED, str(error), may_pass=True, is_blocked=True)
        except OSError as error:
            self.reservation.release()
            return MigResult(Stage.FAILED, f"The host's services cannot be listed: {error}.", may_pass=True)

        # The request settles what a failed rollback has left on the GPUs that it names.
        superseded = [entry for entry in self._journal.entries(LayoutChange) if entry.gpu in decided]
        if plan:
            later = tuple(uuid for uuid, each in plan.items() if each.is_partial)
            by_hand, unplanned = None if self.stored.label else request, Unplanned(later, request)
            change = NodeChange(request.name, began, units, None, by_hand, unplanned if later else None)
            result = await self._begin(change, plan, superseded, progress)
        else:
            self._journal.update(drop=superseded)
            await self._journal.is_on_disk()
            await self._close()
            result = MigResult(Stage.SUCCESS, f"The GPUs have {request.name}.")

        if result is None or result.stage is not Stage.SUCCESS:
            return result
        if node.unreadable:
            reason = f"{' '.join(node.unreadable)} Any other GPU has {request.name}."
            return MigResult(Stage.FAILED, reason, result.seconds, may_pass=True, is_blocked=True)
        await self.remember(rebooted_for=None)
        if spared := len(left_to_claims(context)):
            reason = f"{result.reason} That leaves out {counted(spared, 'GPU')} with MIG on demand."
            return result._replace(reason=reason)
        return result

    async def finish(self, change: NodeChange, progress: MigProgress) -> MigResult | None:
        """Carry a recorded change to its end, forwards or else backwards. None if nothing was left to do."""
        reservation, host, entries = self.reservation, self._context.host, self._entries_of(change)
        result = None
        if entries:
            async with (
                reservation.locked([entry.gpu for entry in entries], progress=progress.step),
                reservation.inventory_frozen(),
            ):
                trouble = await off_loop(switch_units, host, "stop", change.stopped_units)
                why: MigResult | str | None = self.rollback_reason(change) or trouble
                why = why or await self._forwards(change, entries, progress)
                result = await self._backwards(change, why, progress) if isinstance(why, str) else why
        self._gpus_after = self._context.inventory.gpus
        if result and result.stage is Stage.REBOOTING:
            return result

        reservation.release()
        await off_loop(switch_units, host, "start", change.stopped_units[::-1])
        if result and result.stage is Stage.SUCCESS:
            if change.by_hand and not self.stored.label:
                await self.remember(by_hand=change.by_hand)
            # Until now a crash could still have undone the new devices, so they were withheld.
            await reservation.commit(entries)
        await self._close()
        return result

    async def _plan_and_wait(
        self, request: MigRequest, progress: MigProgress
    ) -> tuple[dict[str, GpuPlan], NodeLayout] | None:
        """Plan, and wait until nobody is in the way. Replan when the node changes. Raises UsageError."""
        context, holders_are_fresh, recoveries = self._context, False, 0

        def premises() -> object:
            holders = context.state.holders.current
            faulty = self._empties_node and holders.unreadable
            return context.inventory.gpus, holders.devices, faulty, left_alone(context), recoveries

        def is_wanted(planned_on: object) -> bool:
            return progress.is_wanted() and bool(context.inventory.driver) and planned_on == premises()

        async def make_way(node: NodeLayout, scheduler_has_seen: bool) -> object:
            nonlocal recoveries
            if await reads_more_than(context, node):  # the inventory does not always show that
                recoveries += 1
                return True
            return await self._make_way(progress, scheduler_has_seen)

        while is_wanted(planned_on := premises()):
            node = await read_node(context)
            plan = self._plan(request, node)
            if plan and not holders_are_fresh:  # they decide which instances stay
                await self._require_writable()
                await context.ledger.refresh()
                holders_are_fresh = True
            if not is_wanted(planned_on):
                continue
            if plan:
                self._withhold(request.name, plan, progress)
            progress.approve(context.inventory.gpus)
            still_wanted = partial(is_wanted, planned_on)
            if not plan or await self.reservation.wait(still_wanted, partial(make_way, node)):
                return plan, node
        return None

    def _plan(self, request: MigRequest, node: NodeLayout) -> dict[str, GpuPlan]:
        try:
            return plan_node(request, node.states, left_alone(self._context)) if node.states else {}
        except UsageError as error:
            if node.unreadable:  # the request may be meant for just those GPUs
                raise _BlockedError(f"{' '.join(node.unreadable)} {error} Nothing was changed.") from None
            raise

    async def _require_writable(self) -> None:
        """Raise before a device is withheld, or a pod evicted, for a change that could not begin."""
        try:
            await self._store.probe()
        except OSError as error:
            reason = f"Nothing was changed, because the journal cannot be written: {error.strerror}."
            raise _BlockedError(reason) from None

    def _withhold(self, name: str, plan: dict[str, GpuPlan], progress: MigProgress) -> None:
        scope: dict[str, frozenset[str] | None] = dict.fromkeys(plan)
        for gpu in self._context.inventory.gpus:
            if gpu.uuid in plan and plan[gpu.uuid].untouched:
                devices = frozenset(device.uuid for device in gpu.mig_devices)
                scope[gpu.uuid] = devices.difference(plan[gpu.uuid].untouched)
        reason = problems.MIG_CHANGING.found(f"The MIG config {name} changes this device.")
        if self.withhold_for_reboot(name) if self._empties_node else self.reservation.withhold(scope, reason):
            progress.tell(Stage.PENDING, f"Withholding the devices that {name} changes.")

    async def _make_way(self, progress: MigProgress, scheduler_has_seen: bool) -> str | None:
        """Evict pods or pause clients, as far as allowed. Return and report what the change waits for."""
        holders = [*map(str, self.reservation.holders())]
        more = f", and {len(holders) - 5} more" if len(holders) > 5 else ""
        obstacle = f"Waiting: {', '.join(holders[:5])}{more}." if holders else None
        if scheduler_has_seen and (pods := self.reservation.allocations()):
            obstacle = f"{obstacle} {await progress.make_way(pods)}".strip()
        elif scheduler_has_seen:
            # A process may be one of those clients', so they are paused without waiting for it.
            clients = await progress.clients_in_the_way()
            obstacle = obstacle or clients
        if obstacle:
            progress.tell(Stage.PENDING, obstacle)
        return obstacle

    async def _begin(
        self, change: NodeChange, plan: dict[str, GpuPlan], superseded: Entries, progress: MigProgress
    ) -> MigResult | None:
        # What a failed rollback has left is nothing to come back to.
        before = {uuid: StoredLayout.of(each.before) for uuid, each in plan.items()}
        before |= {entry.gpu: entry.change.before for entry in superseded}
        changes = {
            uuid: LayoutChange(
                change.name, change.began, before[uuid], StoredLayout.of(each.after), each.untouched
            )
            for uuid, each in plan.items()
        }
        try:
            if not await self.remember(change=change):
                raise ChangeError("the journal cannot be written")
            await self.reservation.record(changes, replacing=superseded)
        except ChangeError as error:
            await self._close()
            return MigResult(Stage.FAILED, f"Nothing was changed, because {error}.", may_pass=True)
        progress.tell(Stage.PENDING, f"Applying {change.name}.")
        result = await self.finish(change, progress)
        progress.approve(self._gpus_after)
        return result

    async def _forwards(self, change: NodeChange, entries: Entries, progress: MigProgress) -> MigResult | str:
        """Make the change. Return its result, or the reason why it has to be undone."""
        needs_reboot = None
        for entry in entries:
            try:
                await self.reservation.make(entry)
            except NeedsRebootError as error:  # one reboot serves all the GPUs that need it
                needs_reboot = needs_reboot or str(error)
            except ChangeError as error:
                return str(error)
        if needs_reboot:
            return await self._reboot(change, needs_reboot, progress)
        try:
            if change.unplanned:
                await self._make_the_rest(change.unplanned, entries)
        except (UsageError, ChangeError) as error:
            return str(error).removesuffix(".")
        return MigResult(Stage.SUCCESS, f"The GPUs have {change.name}.", max(0, time() - change.began))

    async def _make_the_rest(self, unplanned: Unplanned, entries: Entries) -> None:
        """Plan and make the instances, now that MIG is on. The GPUs' entries undo this too."""
        states = (await read_node(self._context)).states
        if unread := set(unplanned.gpus) - {state.uuid for state in states}:
            raise ChangeError(f"{min(unread)} cannot be read with MIG on")
        others = {state.uuid for state in states}.difference(unplanned.gpus)
        plan, named = plan_node(unplanned.request, states, others), named_by(unplanned.request, states)
        for entry in entries:
            if entry.gpu in plan:
                after = StoredLayout.of(plan[entry.gpu].after)
            elif entry.gpu in unplanned.gpus and entry.gpu not in named:  # only another model has the profile
                after = entry.change.before
            else:
                continue
            await self.reservation.make(replace(entry, change=replace(entry.change, after=after)))

    async def _backwards(self, change: NodeChange, why: str, progress: MigProgress) -> MigResult:
        self._context.log.warning("Rolling a MIG change back", config=change.name, reason=why)
        progress.step(f"Rolling back, because {why}")
        await self.remember(change=replace(change, rebooting_from=None))
        if failures := await self.reservation.undo(self._entries_of(change), why):
            reason = f"{why}. The rollback failed too, and is tried again: {failures[-1][1]}."
            return MigResult(Stage.FAILED, reason, may_pass=True)
        reason, seconds = f"{why}. The former layout is back.", max(0, time() - change.began)
        return MigResult(Stage.FAILED, reason, seconds, may_pass=True, undone=True)

    async def _reboot(self, change: NodeChange, why: str, progress: MigProgress) -> MigResult | str:
        """Reboot the node, or return the reason why it stays up."""
        if not self._context.settings.with_reboot:
            return f"{why}. Stop what holds that GPU, or allow a reboot with mig.withReboot"
        if self.stored.rebooted_for == change.name:
            return f"{why}, though the node has been rebooted for it once"
        self.withhold_for_reboot(change.name)
        await self._context.ledger.refresh(processes=False)
        if any(map(self._has_pods, self._context.inventory.all_gpus)):
            self._empties_node = True
            return f"{why}, and a reboot would fail the pods that have GPUs"
        rebooting = replace(change, rebooting_from=self.boot_id)
        if not await self.remember(change=rebooting, rebooted_for=change.name):
            return f"{why}, and a reboot cannot be recorded"
        result = MigResult(Stage.REBOOTING, f"Rebooting the node, because {why}.")
        progress.tell(result.stage, result.reason)
        await progress.before_reboot()
        try:
            await off_loop(systemctl, self._context.host, "reboot")
        except OSError as error:
            return f"{why}, and the reboot failed: {error}"
        return result

    async def _close(self) -> None:
        """Stop withholding, and forget the stored change unless a GPU is still left in it."""
        self.reservation.release()
        if self.stored.change and not self._entries_of(self.stored.change):
            await self.remember(change=None)

    def _entries_of(self, change: NodeChange) -> Entries:
        return [entry for entry in self._journal.entries(LayoutChange) if entry.change.began == change.began]
