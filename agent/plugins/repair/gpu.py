"""Takes one GPU through its repair: wait for its holders, take a slot, reset it, check it, offer it."""

from functools import partial
from uuid import uuid4

import anyio

from agent.plugin import ChangeError, Context, reconcile, until
from agent.plugin.gpus import NothingChangedError, Reservation, Reset, ResetError
from agent.plugin.host import read_load_id
from agent.plugin.kube import Evictions
from agent.plugin.model import ActiveResult, problems
from agent.plugins.repair.budget import Budget
from agent.plugins.repair.ladder import Action, Plan, refusals, verdict
from agent.plugins.repair.records import Records, Result, Step
from agent.plugins.repair.reporter import RepairReporter
from agent.plugins.repair.settings import RepairSettings
from agent.plugins.repair.situation import Situation

_RETRY_SECONDS = 1
# What has the GPU open may be a short-lived program, such as somebody's nvidia-smi.
_SECONDS_PER_REFUSAL = 10


class GpuRepair:
    """Follows the plan for one GPU. `turn` keeps the node's resets apart, since each closes NVML."""

    def __init__(
        self,
        context: Context[RepairSettings],
        records: Records,
        budget: Budget,
        situation: Situation,
        turn: anyio.Lock,
    ) -> None:
        self.situation = situation
        self.reporter = RepairReporter(context, records, situation)
        self._context, self._records, self._budget, self._turn = context, records, budget, turn
        self._uuid = situation.uuid
        self._evictions = Evictions(context.api)
        self._resume()

    async def run(self) -> None:
        await reconcile(self._step)

    async def _step(self) -> float | None:
        plan = self.situation.plan()
        if plan.action is Action.CHECK:
            await self._check()
        elif plan.action is Action.RESET and self._is_wanted(plan):
            await self._reset(plan)
            self._budget.give_up("reset", self._uuid)
        else:
            self._settle(plan)
            return None
        return 0

    def end_attempt(self, result: Result, detail: str) -> None:
        """Record and announce how the last reset or reboot went."""
        self._records.end(self._uuid, result, detail)
        self.reporter.announce_result()

    def _resume(self) -> None:
        """Take up what an earlier run left."""
        record, boot_id = self._records.of(self._uuid), read_load_id(self._context.host).boot_id
        if record.step is Step.RESETTING:
            self._records.end(self._uuid, Result.INTERRUPTED, "the agent stopped meanwhile")
        elif record.step is Step.REBOOTING and record.last.boot_id != boot_id:
            self._records.update_gpu(self._uuid, step=Step.CHECKING)

    def _settle(self, plan: Plan) -> None:
        """Follow a plan that leaves nothing to do here. A reboot is made by `reboot.py`."""
        records, uuid = self._records, self._uuid
        if plan.fault and self._context.settings.dry_run:
            self.reporter.say_dry_run(plan)
            return
        if plan.action is Action.STOP:
            self.reporter.say_stopped(plan.reason)
            return
        self.reporter.say_nothing()
        if plan.action is Action.REST:
            records.update_gpu(uuid, step=Step.NONE, slots=frozenset(), stop_because="")
        elif plan.action is Action.REPLACE:
            records.update_gpu(uuid, replace_because=plan.reason)
        elif plan.action is Action.GIVE_UP:
            records.update_gpu(uuid, stop_because=plan.reason)

    async def _reset(self, plan: Plan) -> None:
        if not await self._may_begin(plan):
            return
        cause = f"for {plan.fault.code}" if plan.fault else "on request"
        reason = problems.GPU_RESETTING.found(f"{self.situation.name} is to be reset {cause}.")
        make_way, earlier = partial(self._make_way, plan), self._records.of(self._uuid).last
        try:
            async with (
                self._context.gpus.reserve(
                    [self._uuid], reason, on_wait=make_way, for_reset=True
                ) as reservation,
                self._turn,
            ):
                await self._attempt(plan, reservation, cause)
        except ChangeError as error:
            if self._records.of(self._uuid).step is Step.RESETTING:
                self.end_attempt(_result_of(error), str(error))
            elif self._is_wanted(plan):
                self.reporter.say_waiting("agent", f"It cannot begin: {error}.")
                await until(lambda: not self._is_wanted(plan), _RETRY_SECONDS)
                return
        last = self._records.of(self._uuid).last
        was_made = last.time != earlier.time and not last.result.had_no_effect
        if plan.fault is None and (was_made or self._is_wanted(plan)):
            self._records.update(served=self._records.current.served | {self._uuid})

    async def _attempt(self, plan: Plan, reservation: Reservation, cause: str) -> None:
        records, uuid = self._records, self._uuid
        if (gpu := self.situation.gpu) is None or not self._is_wanted(plan):  # the locks can take long
            raise NothingChangedError("the reset is no longer wanted")
        self.reporter.say_resetting()
        records.begin(uuid, "reset", plan.fault and plan.fault.code, read_load_id(self._context.host).boot_id)
        try:
            await records.require_on_disk()
            await reservation.apply(uuid, Reset.of(gpu))
        except NothingChangedError:  # such as a disk that is full, which says nothing about the GPU
            records.cancel(uuid)
            raise
        except ResetError as error:
            if error.had_no_effect and not self._context.inventory.driver:  # a release came first
                records.cancel(uuid)
            raise
        records.update_gpu(uuid, step=Step.CHECKING)
        self.reporter.announce_reset(cause)

    async def _may_begin(self, plan: Plan) -> bool:
        """Wait for what must come before the GPU is withheld. Return False if the plan changes meanwhile."""
        record = self._records.of(self._uuid)
        if plan.fault and (count := refusals(record)):
            self.reporter.say_waiting("other-client", f"{record.last.detail}. The reset is tried again.")
            await until(lambda: not self._is_wanted(plan), count * _SECONDS_PER_REFUSAL)
        # A degraded GPU still serves, so it stays on offer until there is a slot.
        while plan.fault and plan.fault.only_degrades and self._is_wanted(plan) and await self._lacks_slot():
            await until(lambda: not self._is_wanted(plan), _RETRY_SECONDS)
        return self._is_wanted(plan)

    async def _make_way(self, plan: Plan, reservation: Reservation) -> bool:
        """Report or evict the GPU's holders, and take a slot. Return True while the reset must wait."""
        if not self._is_wanted(plan):
            raise NothingChangedError("the reset is no longer wanted")
        settings, holders = self._context.settings, reservation.holders()
        pods = [allocation.pod for allocation in reservation.allocations()]
        evicts = bool(pods) and settings.evict and not settings.dry_run
        # An eviction needs the slot too, or a fault of the whole fleet would evict everything.
        if plan.fault and (evicts or not holders) and await self._lacks_slot():
            return True
        if holders:
            may_evict = evicts and reservation.scheduler_has_seen() and self._is_wanted(plan)
            eviction = await self._evictions.evict(pods) if may_evict else ""
            self.reporter.say_waiting(
                "eviction" if evicts else "holders", f"{'; '.join(map(str, holders))}. {eviction}"
            )
        return bool(holders)

    async def _lacks_slot(self) -> bool:
        if reason := await self._budget.take("reset", self._uuid):
            self.reporter.say_waiting("slot", reason)
        return reason is not None

    async def _check(self) -> None:
        """Wait for a health reading and the active checks, and end the attempt by what they show."""
        state, situation, token = self._context.state, self.situation, uuid4().hex

        def result() -> ActiveResult | None:
            found = state.check_results.current.get(self._uuid)
            return found if found and found.token == token else None

        def is_over(*, has_asked: bool) -> bool:
            self.reporter.say_checking()
            may_go_on = (
                (result() or not situation.is_on("validator")) if has_asked else situation.is_restored()
            )
            is_decided = situation.is_known() and (may_go_on or situation.health_faults())
            return bool(is_decided) or situation.plan().action is not Action.CHECK

        await until(lambda: is_over(has_asked=False))
        state.check_requests.set({**state.check_requests.current, self._uuid: token})
        try:
            await until(lambda: is_over(has_asked=True))
        finally:
            others = {gpu: each for gpu, each in state.check_requests.current.items() if gpu != self._uuid}
            state.check_requests.set(others)
        if situation.plan().action is Action.CHECK:
            if result() or not situation.health_faults():  # from here on, the validator's findings withhold
                self._records.update_gpu(self._uuid, unchecked=False)
            self.end_attempt(*verdict(situation.faults_left(), result()))

    def _is_wanted(self, plan: Plan) -> bool:
        now = self.situation.plan()
        is_same = now.action is Action.RESET and (now.fault is None) == (plan.fault is None)
        return is_same and not (plan.fault and self._context.settings.dry_run)


def _result_of(error: ChangeError) -> Result:
    if isinstance(error, ResetError) and error.had_no_effect:
        return Result.REFUSED if error.is_in_use else Result.NOT_POSSIBLE
    return Result.FAILED
