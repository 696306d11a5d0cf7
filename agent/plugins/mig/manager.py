"""Decides what to apply next: an unfinished change, a request from the terminal, or the Node's label."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

import anyio

from agent.plugin import Context, Gpu, reconcile
from agent.plugin.loops import Backoff, Trigger
from agent.plugin.model import DriverState
from agent.plugin.settings import ConfigText, UsageError
from agent.plugins.mig.apply import MigApplier
from agent.plugins.mig.control import MAX_CALLERS, Caller, listen
from agent.plugins.mig.layout_check import LayoutCheck
from agent.plugins.mig.plan import left_alone
from agent.plugins.mig.progress import MigResult, Stage
from agent.plugins.mig.reporter import MigReporter
from agent.plugins.mig.settings import MigSettings
from agent.plugins.mig.stored import MigRequest, NodeChange

CONFIG_LABEL = "nvidia.com/mig.config"
# No event tells of an edit to the config file.
_POLL_SECONDS = 0.5
# A node that is still up by then is not going down.
_REBOOT_SECONDS = 600
# Each of these withholds devices, may evict pods, and makes instances anew.
_MOST_ROLLBACKS = 4


class Attempts:
    """The attempts at one request. `gpus` is whatever about them could change the result."""

    def __init__(self, request: object = None) -> None:
        self.request = request
        self.last: MigResult | None = None
        self._gpus: object = None
        self._backoff = Backoff(60, 3600)
        self._blocked_backoff = Backoff(1, 15)
        self._rollbacks = 0
        self._due_at = -inf

    def is_due(self, gpus: object) -> bool:
        # A failed change can itself unsettle the GPUs, and must not set off the next.
        return monotonic() > self._due_at or (gpus != self._gpus and not self._rollbacks)

    def interrupt(self) -> None:
        """Make the next attempt due at once, unless it is backing off after a rollback."""
        if not self._rollbacks:
            self._due_at = -inf

    def note(self, result: MigResult, gpus: object) -> MigResult:
        """Count an attempt, and return its result with what happens next."""
        self._gpus, self._due_at = gpus, inf
        self._rollbacks = self._rollbacks + 1 if result.undone else 0
        if self._rollbacks >= _MOST_ROLLBACKS:
            advice = f"After {self._rollbacks} tries the agent gives up. Set the label anew for another."
            result = result._replace(reason=f"{result.reason} {advice}")
        elif result.is_blocked:
            self._due_at = monotonic() + self._blocked_backoff.next()
        elif result.may_pass:
            self._due_at = monotonic() + self._backoff.next()
        else:
            self._backoff.reset()
            self._blocked_backoff.reset()
        self.last = result
        return result


async def manage_mig(context: Context[MigSettings]) -> None:
    await _Manager(context).run()


class _Manager:
    def __init__(self, context: Context[MigSettings]) -> None:
        self._context = context
        self._applier = applier = MigApplier(context)
        self._check = LayoutCheck(
            context, lambda: bool(self._label() or applier.unfinished or self._lapsed())
        )
        self._reporter = MigReporter(context, self._check.approve)
        self._callers: deque[Caller] = deque()
        self._has_work = Trigger()
        self._attempts = Attempts()
        self._undo_backoff = Backoff(1, 600)
        change = applier.unfinished
        is_going_down = change is not None and change.rebooting_from == applier.boot_id
        self._finish_at = monotonic() + (_REBOOT_SECONDS if is_going_down else 0)
        self._reporter.clients.pause(change is not None)

    async def run(self) -> None:
        try:
            with self._context.metrics.collecting(self._reporter.families):
                async with anyio.create_task_group() as tasks, listen(self._context.host, self._on_call):
                    tasks.start_soon(self._check.run)
                    await reconcile(self._step, wake_on=[self._has_work])
        finally:
            self._applier.reservation.release()
            self._reporter.stand_down()
            for caller in self._callers:
                caller.answer(MigResult(Stage.FAILED, "The agent's MIG plugin has stopped."))

    def _on_call(self, caller: Caller) -> None:
        if label := self._label():
            refusal = (
                f"The Node's label {CONFIG_LABEL}={label} decides the layout. Change that, or remove it."
            )
        elif self._context.inventory.driver is None:
            refusal = "The agent has no driver. `gpu-agent status` says why."
        elif len(self._callers) >= MAX_CALLERS:
            refusal = f"{MAX_CALLERS} other changes are waiting. Try again later."
        else:
            self._callers.append(caller)
            self._has_work.fire()
            return
        caller.answer(MigResult(Stage.FAILED, refusal))

    async def _step(self) -> float | None:
        context, applier = self._context, self._applier
        label, earlier = self._label(), applier.stored.label
        await applier.remember(label=label, by_hand=None if label else applier.stored.by_hand)
        self._reporter.follow(label)
        if label != earlier:
            self._attempts = Attempts()
        change = applier.unfinished
        if context.inventory.driver is None:
            if label and context.inventory.state not in (DriverState.STARTING, DriverState.NOT_NEEDED):
                self._attempts.interrupt()
                self._reporter.conclude(MigResult(Stage.PENDING, f"{label} is waiting for the driver."))
        elif change and monotonic() >= self._finish_at:
            await self._finish(change)
        elif change and not applier.rollback_reason(change):
            applier.withhold_for_reboot(change.name)
            self._check.approve(context.inventory.gpus)
            self._reporter.tell(Stage.REBOOTING, f"The node is rebooting for {change.name}.")
        elif self._callers:
            await self._serve(self._callers.popleft())
        elif label and not (change and change.name == label):  # another config overtakes a stuck rollback
            await self._follow_label(label)
        elif not change and (request := self._lapsed()):
            await self._apply_by_hand(request, lambda: True)
        else:
            self._rest()
        return _POLL_SECONDS if applier.stored.label or applier.unfinished else None

    def _rest(self) -> None:
        """Offer every device but those of an unfinished change."""
        self._applier.reservation.release()
        self._check.approve(self._context.inventory.gpus)

    async def _finish(self, change: NodeChange) -> None:
        self._applier.reservation.release()
        if not self._applier.rollback_reason(change):
            self._reporter.tell(Stage.PENDING, f"Finishing the interrupted change to {change.name}.")
        result, label = await self._applier.finish(change, self._reporter), self._label()
        if result is None or (label and result.stage is Stage.SUCCESS):
            if result:
                self._reporter.count(result)
            # The other GPUs may have lost their instances meanwhile, and the file may have changed.
            self._attempts = Attempts()
            result = MigResult(Stage.PENDING, f"Finished the change to {change.name}.") if label else None
        elif label == change.name:
            self._rest()
            self._attempts_at(self._request(label))
            result = self._count_attempt(result)
        elif label and self._attempts.last:  # an overtaken rollback says nothing about the label
            result = self._attempts.last._replace(seconds=None)
        self._conclude(result)

    async def _serve(self, caller: Caller) -> None:
        self._reporter.echo, result = caller.say, None
        try:
            result = await self._apply_by_hand(caller.request, lambda: caller.is_waiting)
        finally:
            given_up = MigResult(Stage.FAILED, "The change was given up before it was complete.")
            caller.answer(result or given_up)
            self._reporter.echo = lambda _: None

    async def _apply_by_hand(self, request: MigRequest, is_wanted: Callable[[], bool]) -> MigResult | None:
        applier = self._applier
        self._reporter.is_wanted = lambda: is_wanted() and not self._label()
        result = await applier.apply_config(request, self._reporter)
        if result:
            kept = request if result.stage is Stage.SUCCESS else applier.stored.by_hand
            await applier.remember(by_hand=kept, by_hand_boot=applier.boot_id)
        self._conclude(result)
        return result

    async def _follow_label(self, label: str) -> None:
        request, settings = self._request(label), self._context.settings
        if not self._attempts_at(request).is_due(self._layouts(self._context.inventory.gpus)):
            self._rest()
            if last := self._attempts.last:  # the Node may have been told of something else since
                self._reporter.tell(last.stage, last.reason)
            return
        spared = left_alone(self._context)
        if isinstance(request, str):
            self._rest()
            result: MigResult | None = MigResult(Stage.FAILED, f"{request} Nothing was changed.")
        else:
            self._reporter.is_wanted = lambda: (
                self._label() == label
                and self._request(label) == request
                and self._context.settings == settings
            )
            if file := request.text:
                with suppress(UsageError):  # the attempt reports that
                    for warning in file.repeats(file.parse()):
                        self._context.log.warning("A key is given twice", detail=warning)
            result = await self._applier.apply_config(request, self._reporter)
        if result:
            self._conclude(self._count_attempt(result))
            if spared - left_alone(self._context):  # the plan has left out a GPU that is no longer spared
                self._attempts.interrupt()
        else:  # the next request takes over what this one has withheld and paused
            self._attempts.interrupt()
            self._has_work.fire()

    def _attempts_at(self, request: MigRequest | str) -> Attempts:
        """Return the attempts at this request. Other settings or another driver start the count anew."""
        driver = self._context.inventory.driver
        key = (request, self._context.settings, driver and driver.version)
        if self._attempts.request != key:
            self._attempts = Attempts(key)
        return self._attempts

    def _count_attempt(self, result: MigResult) -> MigResult:
        change = self._applier.unfinished
        if change and change.name == self._applier.stored.label:  # it counts once it is over
            return result
        return self._attempts.note(result, self._layouts(self._check.approved))

    def _conclude(self, result: MigResult | None) -> None:
        change = self._applier.unfinished
        if change is None:
            self._undo_backoff.reset()
        elif self._applier.rollback_reason(change):
            self._finish_at = monotonic() + self._undo_backoff.next()
        else:
            self._finish_at = monotonic() + _REBOOT_SECONDS
        self._reporter.conclude(result)
        self._has_work.fire()

    def _layouts(self, gpus: tuple[Gpu, ...]) -> object:
        """Return whatever about the GPUs could change the result of another attempt."""
        spared = left_alone(self._context)
        layouts = [(gpu.uuid, gpu.mig_enabled, gpu.mig_devices) for gpu in gpus if gpu.uuid not in spared]
        return layouts, {finding.device for finding in self._context.inventory.findings}

    def _lapsed(self) -> MigRequest | None:
        """Return the last request from the terminal, if the node has been rebooted since."""
        stored = self._applier.stored
        return stored.by_hand if stored.by_hand and stored.by_hand_boot != self._applier.boot_id else None

    def _request(self, label: str) -> MigRequest | str:
        """Return the requested config, or a message if its file cannot be read."""
        path = self._context.settings.config_file
        try:
            return MigRequest.of(label, ConfigText.read(path) if path else None)
        except UsageError as error:
            return str(error)

    def _label(self) -> str | None:
        if node := self._context.state.node.current:
            return node.labels.get(CONFIG_LABEL) or None
        return self._applier.stored.label if self._context.api.configured else None
