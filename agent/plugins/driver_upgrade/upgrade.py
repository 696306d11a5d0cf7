"""The steps of an upgrade. Each round starts from the stored step and the pod, so a crash loses nothing."""

from dataclasses import replace
from math import inf
from typing import Any

import anyio

from agent.plugin import Context, Event, RetryLaterError, reconcile, until
from agent.plugin.host import DriverLoadId, read_load_id
from agent.plugin.kube import ApiError, Slot
from agent.plugin.loops import Backoff, Cell, run_while
from agent.plugin.model import DriverState, problems
from agent.plugins.driver_upgrade.drain import Drain
from agent.plugins.driver_upgrade.layouts import answering_gpus, present_layouts, restore_layout
from agent.plugins.driver_upgrade.pods import LEADER_SECONDS, DriverPod, DriverPods
from agent.plugins.driver_upgrade.progress import Awaited, Progress, Stage
from agent.plugins.driver_upgrade.settings import DriverUpgradeSettings
from agent.plugins.driver_upgrade.stored import UPGRADE_FILE, StoredUpgrade
from agent.plugins.driver_upgrade.verdict import objections, present_faults

SKIP_LABEL = "nvidia.com/gpu-driver-upgrade.skip"

_RELEASE_CAUSE = "its pod is being replaced"
_MAX_RESTARTS = 2
# Not every cause of a failed check changes a cell when it ends.
_RECHECK_SECONDS = 2
# The plugins that judge a driver react to one another, so a verdict counts once it has stood this long.
_SETTLE_SECONDS = 0.5


async def lead_upgrades(context: Context[DriverUpgradeSettings]) -> None:
    await Upgrade(context).run()


class Upgrade:
    def __init__(self, context: Context[DriverUpgradeSettings]) -> None:
        settings = context.state.settings.current
        self._context, self._progress = context, Progress(context)
        self._store = context.store(UPGRADE_FILE)
        self._stored = self._store.load() or StoredUpgrade()
        self._slot = Slot(
            context.api,
            settings.namespace,
            settings.node_name or "",
            "node",
            "driver-upgrade",
            settings.slots.names("node"),
        )
        self._has_cluster = bool(context.api.configured and settings.node_name)
        # A GPU that cannot list its processes must not stop the upgrade. Its users show in /proc.
        self._reservation = context.gpus.reservation(for_reset=True)
        self._drain = Drain(context, self._reservation, self._progress)
        self._pods = Cell[DriverPods | None](None)
        self._has_freed = False
        """An earlier Node of this name may have left a slot, of which the file knows nothing."""
        self._may_delete: str | None = None
        self._drain_until = self._install_until = inf
        self._postponed_until = -inf
        self._restored: dict[str, DriverLoadId] = {}
        """By GPU, the load of the driver under which it has got its layout back."""

    async def run(self) -> None:
        context = self._context
        # Nothing has been awaited yet, so this comes before any offer.
        if self._stored.step == "drain" or self._stored.is_replacing:
            self._reservation.withhold_node(problems.DRIVER_UPGRADING.found())
        if self._stored.is_replacing:
            self._reservation.release_driver(_RELEASE_CAUSE)
        try:
            with context.metrics.collecting(self._progress.families):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(run_while, self._selection, self._follow_pods)
                    await reconcile(self._step, retry=Backoff(1, 60))
        finally:
            if self._stored.is_replacing:  # this outlasts a crash of the plugin
                context.report([problems.DRIVER_UPGRADING.found()])
            self._reservation.release()

    def _selection(self) -> tuple[str, str] | None:
        """Return the namespace and the selector, unless there is nothing to lead. Most nodes have no GPU."""
        settings = self._context.settings
        if not (self._has_cluster and settings.namespace and settings.selector):
            return None
        has_no_gpu = self._context.inventory.state in (DriverState.NO_GPU, DriverState.NOT_NEEDED)
        return (
            None if has_no_gpu and not self._stored.is_replacing else (settings.namespace, settings.selector)
        )

    async def _follow_pods(self) -> None:
        await until(lambda: self._context.inventory.state is not DriverState.STARTING)
        try:
            while selection := self._selection():
                self._pods.set(pods := DriverPods(self._context, *selection))
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(pods.run)
                    await until(lambda selection=selection: self._selection() != selection)  # type: ignore[misc]
                    tasks.cancel_scope.cancel()
        finally:
            self._pods.set(None)

    async def _step(self) -> float | None:
        try:
            seconds = await self._advance()
        except ApiError as error:
            self._context.report([error.finding()], topic="api")
            if not self._stored.is_replacing:
                self._stop_draining()
            if self._progress.stage not in (Stage.OFF, Stage.DONE):
                self._await_api_server()
            raise RetryLaterError(after=error.retry_after) from None
        error_of_watch = self._pods.current and self._pods.current.error.current
        self._context.report([error_of_watch.finding()] if error_of_watch else [], topic="api")
        return seconds

    async def _advance(self) -> float | None:
        if not self._selection():
            await self._rest(Stage.OFF)
            return None
        pods = self._pods.current
        if pods is None or pods.current is None or self._context.state.node.current is None:
            if pods and pods.error.current and not self._stored.is_replacing:
                self._stop_draining()
            if self._stored.is_replacing:
                self._await_api_server()
            return None

        pod = next(iter(pods.current), None)
        leader = await pods.other_leader(pod) if pod else None
        if pod and self._is_due(pods, pod) and not leader:
            return await self._replace(pods, pod)
        # With every GPU given to virtual machines, no driver could pass its checks.
        is_moot = self._context.inventory.state is DriverState.NOT_NEEDED
        is_given_up = is_moot or (self._stored.step == "failed" and self._is_skipped())
        if self._stored.is_replacing and not is_given_up:
            return await self._check(pod)
        return await self._stay(pod, leader, is_outdated=pod is not None and pods.is_outdated(pod))

    async def _stay(self, pod: DriverPod | None, leader: str | None, *, is_outdated: bool) -> float | None:
        """Leave the pod as it is, and say why."""
        if leader:
            await self._rest(Stage.OFF, "", leader, problem=problems.DRIVER_UPGRADE_NOT_LED)
            return LEADER_SECONDS if is_outdated else None
        if not is_outdated:
            self._postponed_until = -inf
            await self._rest(Stage.DONE if pod and pod.is_ready else Stage.OFF)
        elif hold := self._held_back_by():
            await self._rest(Stage.REQUIRED, "label", f"The driver upgrade is held back by {hold}.")
        elif pod and pod.is_leaving:
            await self._rest(Stage.REQUIRED, "driver-pod", "Somebody else has deleted the driver's pod.")
        else:
            message = f"The driver upgrade is postponed. {self._drain.holders}"
            await self._rest(Stage.REQUIRED, "retry", message, problem=problems.DRIVER_UPGRADE_POSTPONED)
            return max(0, self._postponed_until - anyio.current_time())
        return None

    def _is_due(self, pods: DriverPods, pod: DriverPod) -> bool:
        """Say whether this pod is to be replaced now."""
        staying = [each.uid for each in pods.current or () if not each.is_leaving]
        is_outdated = pods is self._pods.current and staying == [pod.uid] and pods.is_outdated(pod)
        return is_outdated and not self._held_back_by() and anyio.current_time() >= self._postponed_until

    def _is_skipped(self) -> bool:
        node = self._context.state.node.current
        return node is not None and node.labels.get(SKIP_LABEL) == "true"

    def _held_back_by(self) -> str | None:
        release = self._context.state.controls.current.release
        if self._is_skipped():
            return f"{SKIP_LABEL}=true"
        return self._context.paused("driver") or (release if release != _RELEASE_CAUSE else None)

    async def _replace(self, pods: DriverPods, pod: DriverPod) -> float:
        """Take a slot, clear the node, and delete the pod. Return early if that is no longer due."""
        context = self._context
        if self._progress.stage in (Stage.OFF, Stage.DONE):
            self._progress.show(Stage.REQUIRED)
        if self._may_delete != pod.uid:  # no work is disturbed for a deletion that would be refused
            await pods.delete(pod, dry_run=True)
            self._may_delete = pod.uid
        await self._hold_slot()
        if not self._stored.is_replacing:
            await self._remember(step="drain")
        self._reservation.withhold_node(problems.DRIVER_UPGRADING.found())
        self._drain_until = min(self._drain_until, anyio.current_time() + context.settings.drain_timeout)

        def is_wanted() -> bool:
            # Once the old driver is gone, there is nothing to go back to.
            has_time = self._stored.is_replacing or anyio.current_time() < self._drain_until
            return has_time and self._is_due(pods, pod)

        if not self._has_module() or await self._drain.wait_for_gpus(is_wanted):
            if not context.state.driver_release.current and not self._stored.is_replacing:
                await self._remember(layouts=present_layouts(context), faults=present_faults(context))
            self._reservation.release_driver(_RELEASE_CAUSE)
            await self._drain.wait_for_driver(is_wanted, f"{pods.namespace}/{pod.name}", pod.uid)
        if not is_wanted():
            if self._is_due(pods, pod):
                self._postponed_until = anyio.current_time() + context.settings.retry_after
                self._progress.count("postponed")
            return 0

        # The wait may have taken hours, so all that allows the deletion is read again.
        await self._hold_slot()
        await pods.read_again()
        if not await pods.other_leader(pod) and self._is_due(pods, pod):
            await self._remember(step="replace")
            await pods.delete(pod)
            context.log.info("Deleted the outdated driver pod", pod=pod.name)
            self._install_until, self._drain_until, self._restored = inf, inf, {}
        return 0

    def _has_module(self) -> bool:
        return bool(self._context.inventory.driver or read_load_id(self._context.host).module)

    async def _hold_slot(self) -> None:
        """Raise RetryLaterError unless the node has a slot, or serves nobody and so needs none."""
        if not self._has_module():
            return
        if self._stored.step == "none":
            await self._remember(step="slot")
        if refusal := await self._slot.take():
            if not self._stored.is_replacing:
                self._stop_draining()
            self._progress.show(Stage.REQUIRED, "slot", "The driver upgrade waits for a slot.", [refusal])
            raise RetryLaterError

    async def _check(self, pod: DriverPod | None) -> float | None:
        """Wait for the new pod, bring the layouts back, and end the upgrade once the driver passes."""
        context, faults = self._context, self._stored.faults
        self._install_until = min(
            self._install_until, anyio.current_time() + context.settings.install_timeout
        )
        if pod is None or pod.is_leaving or not pod.is_ready:
            # The old module may still be loaded, and the new pod must be able to unload it.
            self._reservation.release_driver(_RELEASE_CAUSE)
            return self._await_pod(pod)

        self._reservation.release_driver(None)
        for uuid in self._without_layout():
            load = read_load_id(context.host)
            if await restore_layout(context, self._reservation, uuid, self._stored.layouts[uuid]):
                self._restored[uuid] = load
            else:
                self._await_driver(Stage.VALIDATING, "checks", "A GPU does not have its MIG layout back.")
                raise RetryLaterError
        if context.inventory.driver and context.state.holders.current.unreadable:
            await context.ledger.refresh()
        if reason := next(objections(context, faults), None):
            return self._await_driver(Stage.VALIDATING, "checks", reason)
        if await until(lambda: any(objections(context, faults)) or self._without_layout(), _SETTLE_SECONDS):
            return 0

        driver = context.inventory.driver
        for uuid in sorted(self._stored.layouts.keys() - self._restored.keys()):
            profiles = ", ".join(profile for _, profile, _ in self._stored.layouts[uuid]) or "no instances"
            message = f"{uuid} does not answer, and so has not got its MIG layout back: {profiles}."
            context.log.warning(message, device=uuid)
            context.announce(Event("MigLayoutLost", message, warning=True))
        self._note(StoredUpgrade("slot"))
        context.announce(Event("DriverUpgraded", f"The node now has driver {driver and driver.version}."))
        self._progress.count("done")
        return 0

    def _without_layout(self) -> list[str]:
        """Return the GPUs that have yet to get their layout. One may answer only after the others."""
        load, listed = read_load_id(self._context.host), (gpu.uuid for gpu in answering_gpus(self._context))
        return [uuid for uuid in listed if uuid in self._stored.layouts and self._restored.get(uuid) != load]

    def _await_pod(self, pod: DriverPod | None) -> float | None:
        if pod is None:
            return self._await_driver(Stage.RESTARTING, "driver-pod", "The node has no driver pod.")
        if pod.is_leaving:
            return self._await_driver(Stage.RESTARTING, "driver-pod", f"The pod {pod.name} is ending.")
        if pod.restarts >= _MAX_RESTARTS and pod.trouble:
            self._install_until = -inf
        reason, evidence = f"The pod {pod.name} is not ready.", (pod.trouble, *pod.last_words)
        return self._await_driver(Stage.RESTARTING, "driver-pod", reason, *filter(None, evidence))

    def _await_driver(self, stage: Stage, awaited: Awaited, reason: str, *evidence: str) -> float | None:
        """Say what is awaited, as a failure once the time is up. A driver that comes late still counts."""
        left = self._install_until - anyio.current_time()
        if left <= 0 and self._stored.step != "failed":
            self._note(replace(self._stored, step="failed"))
            self._progress.count("failed")
        if self._stored.step == "failed":
            self._progress.show(Stage.FAILED, awaited, f"The driver upgrade has failed. {reason}", evidence)
        else:
            self._progress.show(stage, awaited, f"The upgrade waits for the new driver. {reason}", evidence)
        return _RECHECK_SECONDS if awaited == "checks" else left if left > 0 else None

    def _await_api_server(self) -> None:
        stages = {"failed": Stage.FAILED, "replace": Stage.RESTARTING}
        message = "The driver upgrade waits for the API server."
        self._progress.show(stages.get(self._stored.step, Stage.REQUIRED), "api-server", message)

    def _stop_draining(self) -> None:
        self._reservation.release()
        self._drain_until = self._install_until = inf

    async def _rest(self, stage: Stage, awaited: Awaited = "", message: str = "", **how: Any) -> None:
        """Offer the GPUs, and free any slot."""
        if self._stored.step not in ("none", "slot"):
            self._note(StoredUpgrade("slot"))
        self._stop_draining()
        self._progress.show(stage, awaited, message, **how)
        is_on = self._has_cluster and self._context.settings.selector
        if self._stored.step != "none" or (is_on and not self._has_freed):
            try:
                await self._slot.free()
            except ApiError as error:
                if is_on or error.status != 403:  # the chart takes the slots away with the selector
                    raise
            self._has_freed = True
            self._note(StoredUpgrade())

    def _note(self, stored: StoredUpgrade) -> None:
        """Store a step that is safe to forget. A full disk must not keep the GPUs withheld."""
        if stored != self._stored:
            self._stored = stored
            self._store.save(stored)

    async def _remember(self, **changes: Any) -> None:
        """Store a step before it is taken. Raises RetryLaterError if it is not on disk."""
        stored = replace(self._stored, **changes)
        if not await self._store.commit(stored):
            if not self._stored.is_replacing:
                self._stop_draining()
            message = f"The driver upgrade waits until {self._store.path} can be written."
            self._progress.show(self._progress.stage, "disk", message)
            raise RetryLaterError
        self._stored = stored
