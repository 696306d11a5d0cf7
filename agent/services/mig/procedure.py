"""A whole change: plan, hand over, journal, apply, and roll back on failure. All GPUs change, or none."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from time import monotonic, time
from typing import Any, NamedTuple

from agent.errors import UsageError
from agent.host.blocking import off_loop
from agent.host.store import Store
from agent.host.tree import Host
from agent.log import Log
from agent.model import problems
from agent.model.devices import Gpu
from agent.model.holders import Hold, Holders
from agent.model.inventory import Snapshot
from agent.model.node import NodeView
from agent.services.driver.watcher import DriverWatcher
from agent.services.ledger.handover import is_shown
from agent.services.ledger.ledger import Ledger
from agent.services.mig.executor import Executor, NeedsRebootError, StepError
from agent.services.mig.journal import Change, GpuChange, Journal, Order
from agent.services.mig.plan import plan_node, read_node
from agent.services.mig.systemd import active_clients, systemctl
from agent.settings.mig import MigSettings
from agent.state.shared import State

_SOON_SECONDS, _RECHECK_SECONDS = 0.1, 2

log = Log("mig")


class Stage(StrEnum):
    """The values of `nvidia.com/mig.config.state`."""

    PENDING = "pending"
    REBOOTING = "rebooting"
    SUCCESS = "success"
    FAILED = "failed"


class Outcome(NamedTuple):
    stage: Stage
    reason: str
    seconds: float | None = None
    """From the plan to the end, if anything was changed."""
    may_pass: bool = False
    """The same order could succeed later."""


class Audience:
    """Who a change is done for. This one listens to nothing, and has no other clients to pause."""

    def still_wants(self) -> bool:
        return True

    def tell(self, stage: Stage, reason: str) -> None:
        """Called once what is about to change has been withheld."""

    def progress(self, step: str) -> None: ...

    async def make_way(self, holds: list[Hold]) -> str:
        """A remark on these pods, which hold the change up."""
        return ""

    async def clients_in_the_way(self) -> str | None:
        """Asked when no pod is in the way any more."""
        return None

    async def before_reboot(self) -> None: ...


class Procedure:
    def __init__(self, state: State, host: Host, driver: DriverWatcher, ledger: Ledger) -> None:
        self._state = state
        self._host = host
        self._driver = driver
        self._ledger = ledger
        self._store = Store(host, "mig.json", Journal, state.findings.report)
        self.journal = self._store.load() or Journal()

    @property
    def boot_id(self) -> str:
        return self._host.text("/proc/sys/kernel/random/boot_id")

    def remember(self, **changes: Any) -> bool:
        """True if it is on disk. A node that never uses MIG gets no file."""
        self.journal = replace(self.journal, **changes)
        unused = self.journal == Journal() and not self._host.resolve(self._store.path)
        return unused or self._store.save(self.journal)

    async def pursue(self, order: Order, settings: MigSettings, audience: Audience) -> Outcome | None:
        """None if the order was withdrawn, or the driver went, before anything was touched."""
        began, withheld, since = time(), set[str](), monotonic()
        try:
            with self._state.bus.subscribe(Snapshot, Holders, NodeView) as changes:
                while audience.still_wants() and self._state.inventory.current.driver:
                    gpus = self._state.inventory.current.gpus
                    reading = await read_node(self._driver.nvml, gpus, self._state.holders.current)
                    plan = plan_node(order, reading.states) if reading.states else {}
                    if not plan:
                        self.remember(rebooted_for=None)
                        return _reached(order.name, reading.unreadable, None)
                    if (now_withheld := self.withhold(order.name, plan)) - withheld:
                        since = monotonic()
                        audience.tell(Stage.PENDING, f"Withholding the devices that {order.name} changes.")
                    withheld = now_withheld
                    if (obstacle := await self._obstacle(plan, monotonic() - since, audience)) is None:
                        units = await off_loop(active_clients, self._host, settings)
                        change = Change(order.name, began, plan, units)
                        return await self._begin(change, settings, audience, reading.unreadable)
                    if obstacle:
                        audience.tell(Stage.PENDING, obstacle)
                    await changes.wait(_SOON_SECONDS if monotonic() - since < 1 else _RECHECK_SECONDS)
        except UsageError as error:
            return Outcome(Stage.FAILED, f"{error} Nothing was changed.")
        except OSError as error:
            return Outcome(Stage.FAILED, f"The host's services cannot be listed: {error}.", may_pass=True)
        finally:
            self.withhold_unfinished()
        return None

    def withhold(self, name: str, plan: Mapping[str, GpuChange]) -> set[str]:
        devices = {
            uuid for gpu, touched in self._touched(plan) for uuid in self._to_withhold(gpu, plan, touched)
        }
        message = f"The MIG config {name} changes this device."
        self._state.findings.report(
            "mig/withheld", [problems.MIG_CHANGING.found(message, device=d) for d in sorted(devices)]
        )
        return devices

    def withhold_unfinished(self) -> None:
        change = self.journal.change
        self.withhold(change.name if change else "", change.gpus if change else {})

    async def finish(self, settings: MigSettings, audience: Audience) -> Outcome:
        """Carry the journal's change to its end, forwards or else backwards."""
        change = self.journal.change
        assert change is not None
        try:
            async with self._driver.exclusive() as driver:
                executor = Executor(self._host, self._driver.nvml, driver, audience.progress)
                outcome = (
                    None if change.undoing else await self._forwards(change, executor, settings, audience)
                )
                outcome = outcome or await self._backwards(executor, audience)
            if outcome.stage is not Stage.REBOOTING and self.journal.change:
                await self._switch_units("start", change.stopped_units[::-1])
                if not self.journal.change.undoing or outcome.seconds is not None:
                    self.remember(change=None)
            return outcome
        finally:
            self.withhold_unfinished()

    async def _begin(
        self, change: Change, settings: MigSettings, audience: Audience, unreadable: list[str]
    ) -> Outcome:
        if not self.remember(change=change):
            self.remember(change=None)
            return Outcome(
                Stage.FAILED, "The journal cannot be written, so nothing was changed.", may_pass=True
            )
        audience.tell(Stage.PENDING, f"Applying {change.name}.")
        outcome = await self.finish(settings, audience)
        return (
            _reached(change.name, unreadable, outcome.seconds) if outcome.stage is Stage.SUCCESS else outcome
        )

    async def _forwards(
        self, change: Change, executor: Executor, settings: MigSettings, audience: Audience
    ) -> Outcome | None:
        try:
            if failure := await self._switch_units("stop", change.stopped_units):
                raise StepError(failure)
            await executor.reach({uuid: gpu.after for uuid, gpu in change.gpus.items()})
        except NeedsRebootError as error:
            reason = await self._reboot(change, settings, audience, str(error))
            if reason is None:
                return Outcome(Stage.REBOOTING, f"Rebooting the node, because {error}.")
        except StepError as error:
            reason = str(error)
        else:
            self.remember(rebooted_for=None)
            return _reached(change.name, [], time() - change.began)
        log.warning("Rolling a MIG change back", config=change.name, reason=reason)
        self.remember(change=replace(change, undoing=reason, rebooting_from=None))
        return None

    async def _backwards(self, executor: Executor, audience: Audience) -> Outcome:
        change = self.journal.change
        assert change is not None
        audience.progress(f"Rolling back, because {change.undoing}")
        try:
            await executor.reach({uuid: gpu.before for uuid, gpu in change.gpus.items()}, persist=True)
        except StepError as error:
            reason = f"{change.undoing}. The rollback failed too, and is tried again: {error}."
            return Outcome(Stage.FAILED, reason, may_pass=True)
        return Outcome(
            Stage.FAILED, f"{change.undoing}. The former layout is back.", time() - change.began, True
        )

    async def _reboot(
        self, change: Change, settings: MigSettings, audience: Audience, why: str
    ) -> str | None:
        """None if the node is going down; else why not."""
        if not settings.with_reboot:
            return f"{why}. Stop what holds that GPU, or allow a reboot with WITH_REBOOT=true"
        if self.journal.rebooted_for == change.name:
            return f"{why}, though the node has been rebooted for it once"
        if not self.remember(change=replace(change, rebooting_from=self.boot_id), rebooted_for=change.name):
            return f"{why}, and a reboot cannot be recorded"
        audience.tell(Stage.REBOOTING, f"Rebooting the node, because {why}.")
        await audience.before_reboot()
        try:
            await off_loop(systemctl, self._host, "reboot")
        except OSError as error:
            return f"{why}, and the reboot failed: {error}"
        return None

    async def _switch_units(self, verb: str, units: tuple[str, ...]) -> str | None:
        failure = None
        for unit in units:
            try:
                await off_loop(systemctl, self._host, verb, unit)
            except OSError as error:
                log.warning("A host service did not obey", verb=verb, unit=unit, reason=error)
                failure = failure or f"`systemctl {verb} {unit}` failed: {error}"
        return failure

    async def _obstacle(self, plan: Mapping[str, GpuChange], waited: float, audience: Audience) -> str | None:
        """The common handover. Empty for one that is not worth a word."""
        touched = list(self._touched(plan))
        uuids = {uuid for _, devices in touched for uuid in devices}
        offers = self._state.offers.current.resources
        resources = [name for name, listed in offers.items() if any(offer.uuid in uuids for offer in listed)]
        shown = all(is_shown(self._state, name, waited) for name in resources)
        holders = await self._ledger.refresh()
        holding = [
            f"GPU {gpu.index} is held by {who}"
            for gpu, devices in touched
            for who in holders.of(gpu.uuid, devices)
        ]
        shared = self._state.mps.current.involved
        holding += [f"GPU {gpu.index} is held by MPS" for gpu, _ in touched if gpu.uuid in shared]
        holds = [hold for hold in holders.holds if hold.devices & uuids]
        clients = await audience.clients_in_the_way() if shown and not holds else None
        if holding:
            more = f", and {len(holding) - 5} more" if len(holding) > 5 else ""
            remark = await audience.make_way(holds) if shown else ""
            return f"Waiting: {', '.join(holding[:5])}{more}. {remark}".strip()
        return clients if shown else ""

    def _touched(self, plan: Mapping[str, GpuChange]) -> Iterator[tuple[Gpu, set[str]]]:
        """Whoever holds a GPU whole is in the way of any change to it."""
        for gpu in self._state.inventory.current.gpus:
            if gpu.uuid in plan:
                yield (
                    gpu,
                    {gpu.uuid, *(device.uuid for device in gpu.mig_devices)} - set(plan[gpu.uuid].untouched),
                )

    def _to_withhold(self, gpu: Gpu, plan: Mapping[str, GpuChange], touched: set[str]) -> set[str]:
        # Withholding a GPU withholds all of its MIG devices, the untouched ones too.
        whole = not plan[gpu.uuid].untouched or self._state.settings.current.mig_strategy == "none"
        return {gpu.uuid} if whole else touched - {gpu.uuid}


def _reached(name: str, unreadable: list[str], seconds: float | None) -> Outcome:
    if unreadable:
        return Outcome(
            Stage.FAILED, f"{' '.join(unreadable)} Any other GPU has {name}.", seconds, may_pass=True
        )
    return Outcome(Stage.SUCCESS, f"The GPUs have {name}.", seconds)
