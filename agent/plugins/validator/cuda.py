"""Runs the test kernel on one idle device after another, and gives way to whoever wants the device."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import inf

import anyio

from agent.cuda.attempt import Attempt, Ending, attempt_kernel
from agent.host.blocking import off_loop
from agent.host.epoch import read_epoch
from agent.host.programs import driver_library_path
from agent.model.backoff import Backoff
from agent.model.devices import Gpu, MigDevice
from agent.model.driver import Driver
from agent.model.findings import Finding, Severity
from agent.model.holders import Holders
from agent.model.mps import MpsState
from agent.model.roles import Roles
from agent.model.validation import Check, Outcome
from agent.nvml.process import NvmlError
from agent.plugin import Context, Snapshot
from agent.plugins.validator.obstacles import computing_devices, lack_of_memory, obstacle, withheld_by_others
from agent.plugins.validator.settings import ValidatorSettings
from agent.plugins.validator.verdicts import Memory, failures, judge, memory_store, recall
from agent.settings.core import Settings
from agent.state.board import Findings
from agent.state.offers import device_name

_CHANGES = (Snapshot, Holders, Roles, MpsState, Findings, Settings)
_AGAIN_SECONDS = 1
_MAX_UNFINISHED = 2


@dataclass(slots=True)
class _Turn:
    due: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(2, 120))
    doubted: bool = False
    """Its last attempt ended in an error, which counts only if it repeats."""


class CudaChecks:
    def __init__(self, context: Context[ValidatorSettings], on_change: Callable[[], None]) -> None:
        self._context = context
        self._on_change = on_change
        self._store = memory_store(context.host, context.state.findings.report)
        self._memory = recall(context.host, self._store)
        self._turns = defaultdict[str, _Turn](_Turn)
        self._cramped = lack_of_memory()
        self._latency = context.metrics.histogram(
            "gpu_agent_validation_duration_seconds", "Time that the CUDA check takes on one device."
        )

    @property
    def findings(self) -> list[Finding]:
        return [] if self._why_not() else failures(self._memory.verdicts)

    def checks(self) -> list[Check]:
        devices = list(computing_devices(self._context.inventory.gpus))
        if why := self._why_not() or (None if devices else "There is no device to run on."):
            return [Check("cuda", Outcome.SKIPPED, why)]
        return [self._check(gpu, device) for gpu, device in devices]

    async def run(self) -> None:
        context = self._context
        with context.bus.subscribe(*_CHANGES) as changes:
            while True:
                wait, now = inf, anyio.current_time()
                if (driver := context.inventory.driver) and context.settings.cuda:
                    self._forget_what_is_outdated(driver)
                if driver and not self._why_not():
                    waiting = [
                        (self._turns[device.uuid].due - now, gpu, device)
                        for gpu, device in computing_devices(context.inventory.gpus)
                        if not self._has_passed(device) and not obstacle(context.state, gpu, device)
                    ]
                    if waiting:
                        wait, gpu, device = min(waiting, key=lambda entry: entry[0])
                        if wait <= 0:
                            await self._take_turn(driver, gpu, device)
                await changes.wait(None if wait == inf else max(0, wait))

    def _why_not(self) -> str | None:
        if not self._context.settings.cuda:
            return "validator.cuda is off."
        if self._memory.unfinished >= _MAX_UNFINISHED:
            return "The agent was killed twice during this check. It waits for a reboot or a driver reload."
        return self._cramped

    def _has_passed(self, device: Gpu | MigDevice) -> bool:
        verdict = self._memory.verdicts.get(device.uuid)
        return verdict is not None and verdict.outcome is Outcome.PASSED

    def _check(self, gpu: Gpu, device: Gpu | MigDevice) -> Check:
        if self._context.inventory.driver and (verdict := self._memory.verdicts.get(device.uuid)):
            return verdict.check(device.uuid)
        if in_the_way := obstacle(self._context.state, gpu, device):
            return Check("cuda", Outcome.SKIPPED, in_the_way.reason, device.uuid)
        return Check("cuda", Outcome.PENDING, device=device.uuid)

    def _forget_what_is_outdated(self, driver: Driver) -> None:
        state, memory = self._context.state, self._memory
        epoch, library = read_epoch(self._context.host), f"{driver.cuda} {driver.identity}"
        if library != memory.library or epoch.reloaded_since(memory.epoch):
            memory = Memory(epoch, library)
            self._turns.clear()
        kept = {}
        for gpu, device in computing_devices(state.inventory.current.gpus):
            verdict = memory.verdicts.get(device.uuid)
            if verdict and verdict.outcome is Outcome.PASSED:  # a device that was ill since must pass again
                reasons = withheld_by_others(state, gpu.uuid, device.uuid)
                outdated = any(finding.severity is Severity.ERROR for finding in reasons)
            else:
                outdated = bool((in_the_way := obstacle(state, gpu, device)) and in_the_way.lasting)
            if verdict and not outdated:
                kept[device.uuid] = verdict
        self._remember(replace(memory, verdicts=kept))

    async def _take_turn(self, driver: Driver, gpu: Gpu, device: Gpu | MigDevice) -> None:
        turn, attempt = self._turns[device.uuid], None
        await self._context.ledger.refresh()
        with self._context.bus.subscribe(*_CHANGES) as changes:

            async def give_way() -> None:
                while self._is_free(driver, gpu, device):
                    await changes.wait()
                tasks.cancel_scope.cancel()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(give_way)
                attempt = await self._attempt(driver, gpu, device)
                tasks.cancel_scope.cancel()
        if attempt and attempt.ending is not Ending.PASSED:  # was it because somebody else came?
            await self._context.ledger.refresh()
        if attempt is None or not self._is_free(driver, gpu, device):
            turn.due, turn.doubted = anyio.current_time() + _AGAIN_SECONDS, False
        else:
            self._conclude(gpu, device, attempt)

    def _is_free(self, driver: Driver, gpu: Gpu, device: Gpu | MigDevice) -> bool:
        snapshot = self._context.inventory
        unchanged = snapshot.driver == driver and gpu in snapshot.gpus and self._context.settings.cuda
        return unchanged and not obstacle(self._context.state, gpu, device)

    async def _attempt(self, driver: Driver, gpu: Gpu, device: Gpu | MigDevice) -> Attempt:
        context = self._context
        try:
            if device is gpu and await context.nvml.ask(gpu, "compute_mode"):
                return Attempt(Ending.NOT_MADE, "its compute mode would let the check lock a pod out")
            libraries = await off_loop(driver_library_path, context.host, driver)
        except (NvmlError, OSError) as error:
            return Attempt(Ending.PREVENTED, str(error))
        self._store.save(replace(self._memory, unfinished=self._memory.unfinished + 1))
        try:
            return await attempt_kernel(
                context.nvml.workers, device.uuid, libraries, context.settings.cuda_timeout, self._latency
            )
        finally:
            self._remember(replace(self._memory, unfinished=0))

    def _conclude(self, gpu: Gpu, device: Gpu | MigDevice, attempt: Attempt) -> None:
        turn, before = self._turns[device.uuid], self._memory.verdicts.get(device.uuid)
        verdict = judge(attempt, before, device_name(gpu, device))
        turn.doubted = attempt.ending is Ending.ERROR and verdict != before and not turn.doubted
        turn.due = anyio.current_time() + (_AGAIN_SECONDS if turn.doubted else turn.backoff.next())
        if turn.doubted:
            return
        if verdict.outcome is Outcome.PASSED:
            del self._turns[device.uuid]
            if before and before.outcome is Outcome.FAILED:  # what ailed this one may have ailed them all
                self._turns.clear()
        if verdict != before and verdict.outcome is not Outcome.FAILED:  # a finding is logged anyway
            self._context.log.info(
                f"CUDA check {verdict.outcome}", device=device.uuid, reason=verdict.reason or None
            )
        self._remember(replace(self._memory, verdicts=self._memory.verdicts | {device.uuid: verdict}))

    def _remember(self, memory: Memory) -> None:
        self._store.save(memory)
        if memory != self._memory:
            self._memory = memory
            self._on_change()
