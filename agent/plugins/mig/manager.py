"""Decides what to pursue: an unfinished change, an order from the terminal, or the label."""

from collections import deque
from math import inf
from time import monotonic

from agent.errors import UsageError
from agent.model.backoff import Backoff
from agent.model.node import NodeView
from agent.plugin import Context, Snapshot
from agent.plugins.mig.cluster import Cluster
from agent.services.mig.control import Caller, listen
from agent.services.mig.journal import Order
from agent.services.mig.procedure import Outcome, Procedure, Stage
from agent.settings.core import Settings
from agent.settings.document import ConfigText
from agent.settings.mig import MigSettings
from agent.state.bus import Subscription

CONFIG_LABEL = "nvidia.com/mig.config"
_POLL_SECONDS = 0.5
# A node that is still up by then is not going down.
_REBOOT_SECONDS = 600


async def manage_mig(context: Context[MigSettings]) -> None:
    await _Manager(context).run()


class _Manager:
    def __init__(self, context: Context[MigSettings]) -> None:
        self._context = context
        self._procedure = Procedure(context.state, context.host, context.driver, context.ledger)
        self._cluster = Cluster(context)
        self._callers: deque[Caller] = deque()
        self._changes = Subscription()
        # What the last outcome was reached for. It stands until that changes, or a retry is due.
        self._settled: object = None
        self._retry, self._retry_at = Backoff(60, 3600), inf
        self._undo_retry = Backoff(1, 60)
        self._started = monotonic()

    async def run(self) -> None:
        context = self._context
        with (
            context.bus.subscribe(Snapshot, NodeView, Settings) as self._changes,
            context.metrics.collecting(self._cluster.families),
        ):
            try:
                async with listen(context.host, self._on_call):
                    while True:
                        journal = self._procedure.journal
                        await self._changes.wait(_POLL_SECONDS if journal.label or journal.change else None)
                        await self._turn()
            finally:
                for caller in self._callers:
                    caller.answer(Outcome(Stage.FAILED, "The agent's MIG plugin has stopped."))

    def _on_call(self, caller: Caller) -> None:
        if label := self._label():
            reason = f"The Node's label {CONFIG_LABEL}={label} decides the layout. Change that, or remove it."
            caller.answer(Outcome(Stage.FAILED, reason))
        elif self._context.inventory.driver is None:
            caller.answer(Outcome(Stage.FAILED, "The agent has no driver. `gpu-agent status` says why."))
        else:
            self._callers.append(caller)
            self._changes.wake()

    async def _turn(self) -> None:
        context, procedure = self._context, self._procedure
        label = self._cluster.config = self._label()
        procedure.remember(label=label, by_hand=None if label else procedure.journal.by_hand)
        if context.inventory.driver is None:
            # A driver that loads has no instances, and its GPUs must not be offered whole in between.
            context.vetted(())
            self._settled = None
            return
        if procedure.journal.change:
            await self._finish()
        elif self._callers:
            await self._serve(self._callers.popleft())
            self._changes.wake()
        elif label:
            await self._follow_label(label)
        elif (order := procedure.journal.by_hand) and procedure.journal.by_hand_boot != procedure.boot_id:
            await self._apply_by_hand(order)
        elif self._settled != "idle" and context.state.node.current:
            self._settled = "idle"
            self._cluster.conclude(None)
        context.vetted(gpu.uuid for gpu in context.inventory.gpus if context.inventory.driver)

    async def _finish(self) -> None:
        procedure, change = self._procedure, self._procedure.journal.change
        assert change is not None
        procedure.withhold_unfinished()
        if change.rebooting_from == procedure.boot_id and monotonic() - self._started < _REBOOT_SECONDS:
            self._cluster.tell(Stage.REBOOTING, f"The node is rebooting for {change.name}.")
        elif self._settled != "undoing" or monotonic() > self._retry_at:
            if self._settled != "undoing":
                self._cluster.tell(Stage.PENDING, f"Finishing the interrupted change to {change.name}.")
            outcome = await procedure.finish(self._context.settings, self._cluster)
            label = self._label()
            self._settle(self._key(self._order(label)) if label == change.name else None, outcome)

    async def _serve(self, caller: Caller) -> None:
        self._cluster.echo, self._cluster.wants = caller.say, lambda: caller.is_waiting and not self._label()
        outcome = None
        try:
            outcome = await self._apply_by_hand(caller.order)
        finally:
            caller.answer(outcome or Outcome(Stage.FAILED, "The change was given up before it was complete."))
            self._cluster.echo, self._cluster.wants = lambda _: None, lambda: not self._label()

    async def _apply_by_hand(self, order: Order) -> Outcome | None:
        procedure = self._procedure
        outcome = await procedure.pursue(order, self._context.settings, self._cluster)
        if outcome:
            kept = order if outcome.stage is not Stage.FAILED else procedure.journal.by_hand
            procedure.remember(by_hand=kept, by_hand_boot=procedure.boot_id)
        self._settle("idle", outcome)
        return outcome

    async def _follow_label(self, label: str) -> None:
        order = self._order(label)
        if self._key(order) == self._settled and monotonic() < self._retry_at:
            return
        if isinstance(order, str):
            outcome: Outcome | None = Outcome(Stage.FAILED, f"{order} Nothing was changed.")
        else:
            self._cluster.wants = lambda: self._label() == label and self._order(label) == order
            outcome = await self._procedure.pursue(order, self._context.settings, self._cluster)
            self._cluster.wants = lambda: not self._label()
        self._settle(self._key(order), outcome)

    def _settle(self, key: object, outcome: Outcome | None) -> None:
        self._settled, self._retry_at = key if outcome else None, inf
        change = self._procedure.journal.change
        if change and change.undoing:
            self._settled, self._retry_at = "undoing", monotonic() + self._undo_retry.next()
        elif outcome and outcome.may_pass:
            self._retry_at = monotonic() + self._retry.next()
        else:
            self._retry.reset()
            self._undo_retry.reset()
        if outcome and outcome.stage is Stage.REBOOTING:
            self._started = monotonic()
        if outcome:
            self._cluster.conclude(outcome)
        self._changes.wake()

    def _key(self, order: Order | str) -> object:
        snapshot = self._context.inventory
        layouts = [(gpu.uuid, gpu.mig_enabled, gpu.mig_devices) for gpu in snapshot.gpus]
        return order, self._context.settings, layouts, {finding.device for finding in snapshot.findings}

    def _order(self, label: str) -> Order | str:
        """Or why there is none."""
        path = self._context.settings.config_file
        try:
            return Order(label, ConfigText.read(path) if path else None)
        except UsageError as error:
            return str(error)

    def _label(self) -> str | None:
        node = self._context.state.node.current
        return (node.labels.get(CONFIG_LABEL) or None) if node else self._procedure.journal.label
