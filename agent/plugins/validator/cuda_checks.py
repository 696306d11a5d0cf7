"""Decides when each device gets a CUDA check, runs several side by side, and records their results."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from agent.plugin import Context, Finding, Gpu, MigDevice, Severity, reconcile
from agent.plugin.gpus import Attempt, Ending, read_selector, selected
from agent.plugin.host import read_load_id
from agent.plugin.loops import Backoff, Cell
from agent.plugin.model import CLEAR_FAULTS, Check, Outcome
from agent.plugins.validator.children import Children
from agent.plugins.validator.first_offer import REPEAT_SECONDS, FirstOffers
from agent.plugins.validator.layouts import computing_devices, failures, in_layout
from agent.plugins.validator.obstacles import Obstacles, withheld_by_others
from agent.plugins.validator.results import CudaResult, ResultStore, judge
from agent.plugins.validator.settings import ValidatorSettings

_MAX_INTERRUPTIONS = 2


@dataclass(slots=True)
class _Retry:
    """When a device that has not passed is checked again."""

    due: float = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(2, 120))
    unconfirmed: bool = False
    """The last attempt ended in an error, which counts only if it repeats."""
    interruptions: int = 0
    """The number of attempts in a row that something prevented, such as a MIG change on another GPU."""


class CudaChecks:
    """Checks every idle device until it passes."""

    def __init__(
        self,
        context: Context[ValidatorSettings],
        results: ResultStore,
        obstacles: Obstacles,
        children: Children,
    ) -> None:
        self._context, self._results, self._obstacles, self._children = context, results, obstacles, children
        self._first_offers = FirstOffers(context, self._results, self._obstacles)
        self._retries = defaultdict[str, _Retry](_Retry)
        # A restart of the plugin must not take back what is already on offer.
        listed = [offer for offers in context.offers.resources.values() for offer in offers]
        offered = {offer.gpu_uuid for offer in listed if not offer.withheld}
        admitted = results.current.admitted | offered
        # A first check that could not be made may have been about to be repeated when the last agent ended.
        by_uuid = {
            uuid: result
            for uuid, result in results.current.by_uuid.items()
            if result.outcome is not Outcome.SKIPPED or result.gpu in admitted
        }
        results.set(replace(results.current, admitted=admitted, by_uuid=by_uuid))
        self.vetted = Cell({offer.gpu_uuid for offer in listed})
        """The GPUs for which `findings` and `unchecked` are up to date."""

    def findings(self) -> list[Finding]:
        gpus = self._context.inventory.gpus if self._context.settings.cuda else ()
        return [
            result.finding(device.uuid, self._obstacles.for_node() or self._obstacles.for_device(gpu, device))
            for gpu, device, result in failures(self._results.current.by_uuid, gpus)
        ]

    def unchecked(self) -> frozenset[str]:
        """Return the GPUs that are withheld until their first check is over."""
        if self._obstacles.for_node() or not self._context.settings.withhold:
            return frozenset()
        return frozenset(gpu.uuid for gpu in self._context.inventory.gpus) - self._results.current.admitted

    def checks(self) -> list[Check]:
        devices = computing_devices(*self._context.inventory.gpus)
        obstacle = self._obstacles.for_node()
        if obstacle or not devices:
            return [Check("cuda", Outcome.SKIPPED, obstacle or "There is no device to run on.")]
        results = in_layout(self._results.current.by_uuid, self._context.inventory.gpus)
        return [self._describe(gpu, device, results.get(device.uuid)) for gpu, device in devices]

    async def run(self, on_clear: Callable[[set[str]], None]) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reconcile, partial(self._clear_on_request, on_clear))
            await reconcile(partial(self._schedule, tasks))

    def consumed(self) -> dict[str, str]:
        """Return the clear-faults annotation once it is done with, if the health plugin is off."""
        value, context = self._results.current.cleared_by, self._context
        if value is None or not context.state.plugins.current.is_off("health"):
            return {}
        _, mistakes = read_selector({CLEAR_FAULTS: value}, CLEAR_FAULTS, context.inventory.all_gpus)
        return {} if mistakes else {CLEAR_FAULTS: value}

    def _clear_on_request(self, on_clear: Callable[[set[str]], None]) -> None:
        """Forget the failures that the clear-faults annotation names, once for each value.

        The health plugin reports mistakes in the annotation, and removes it.
        """
        node, gpus = self._context.state.node.current, self._context.inventory.gpus
        results = self._results.current
        if node is None or not gpus or (value := node.annotations.get(CLEAR_FAULTS)) == results.cleared_by:
            return
        terms, _ = read_selector(node.annotations, CLEAR_FAULTS, gpus)
        chosen = {device.uuid for _, device in selected(terms, gpus)} | set(terms)
        by_uuid, admitted = in_layout(results.by_uuid, gpus), set(results.admitted)
        for uuid, result in list(by_uuid.items()):
            if result.outcome is Outcome.FAILED and not chosen.isdisjoint({uuid, result.gpu, "all"}):
                self._context.log.info("An operator cleared a failed CUDA check", device=uuid)
                del by_uuid[uuid]
                self._retries.pop(uuid, None)
                admitted -= {result.gpu}  # so that a check comes before its next offer, if one can run
        self._results.save(replace(results, by_uuid=by_uuid, admitted=frozenset(admitted), cleared_by=value))
        if self._context.state.plugins.current.is_off("health"):
            for gpu, _ in selected(terms, gpus):
                self._context.state.answers.give(CLEAR_FAULTS, gpu.uuid, "cleared")
        on_clear(
            {one.uuid for gpu, one in computing_devices(*gpus) if not chosen.isdisjoint({gpu.uuid, one.uuid})}
        )

    def _describe(self, gpu: Gpu, device: Gpu | MigDevice, result: CudaResult | None) -> Check:
        if result and self._context.inventory.driver:
            return result.check(device.uuid)
        obstacle = self._obstacles.for_device(gpu, device)
        return Check("cuda", Outcome.SKIPPED if obstacle else Outcome.PENDING, obstacle or "", device.uuid)

    async def _schedule(self, tasks: TaskGroup) -> float | None:
        """Start the checks that are due, and return the seconds until the next deadline."""
        context, delays = self._context, []
        uuids = {gpu.uuid for gpu in context.inventory.gpus}
        is_open = context.inventory.driver and not context.nvml.is_closed.current
        is_outdated = is_open and context.state.holders.current.lacks_nvml
        has_new = uuids - self.vetted.current - self._results.current.admitted
        if (has_new or is_outdated) and not self._obstacles.for_node():
            await context.ledger.refresh()  # a GPU that is in use must not be shown as withheld
        if (driver := context.inventory.driver) and context.settings.cuda:
            self._drop_outdated_results(f"{driver.cuda} {driver.identity}")
            delays = self._first_offers.update(self._children.running.current, self._is_repeating)
        else:
            self._first_offers.restart_waits()
        self.vetted.set(uuids)

        devices = [] if self._obstacles.for_node() else computing_devices(*context.inventory.gpus)
        candidates = [(gpu, device) for gpu, device in devices if self._can_start(gpu, device)]
        for gpu, device in sorted(candidates, key=lambda pair: self._retries[pair[1].uuid].due):
            if (delay := self._retries[device.uuid].due - anyio.current_time()) > 0:
                delays.append(delay)
            elif self._children.claim(device.uuid):
                tasks.start_soon(self._check, gpu, device)
        return min(delays, default=None)

    def _can_start(self, gpu: Gpu, device: Gpu | MigDevice) -> bool:
        result = self._results.current.by_uuid.get(device.uuid)
        if result and (result.outcome is Outcome.PASSED or result.owed_checks):
            return False
        state = self._context.state
        token, answer = state.check_requests.current.get(gpu.uuid), state.check_results.current.get(gpu.uuid)
        if token is not None and (answer is None or answer.token != token):
            return False  # the active checks begin with this one
        return not self._obstacles.for_device(gpu, device)

    def _is_repeating(self, device: str) -> bool:
        """Say whether a device's result is not final: its check was prevented, or an error may repeat."""
        retry = self._retries.get(device) if device in self._results.current.by_uuid else None
        return retry is not None and (retry.unconfirmed or 0 < retry.interruptions <= _MAX_INTERRUPTIONS)

    def _drop_outdated_results(self, library: str) -> None:
        results, load_id = self._results.current, read_load_id(self._context.host)
        if library != results.library or load_id.reloaded_since(results.load_id):
            self._results.start_over(load_id, library)
            self._retries.clear()
        elif (known := results.load_id.or_module_of(load_id)) != results.load_id:
            self._results.save(replace(results, load_id=known))
        results, gpus = self._results.current, self._context.inventory.gpus
        by_uuid = in_layout(results.by_uuid, gpus)
        for gpu, device in computing_devices(*gpus):
            findings = withheld_by_others(self._context, gpu.uuid, device.uuid)
            is_faulty = any(finding.severity is Severity.ERROR for finding in findings)
            if is_faulty and (result := by_uuid.get(device.uuid)) and result.outcome is Outcome.PASSED:
                del by_uuid[device.uuid]  # it must pass again
        self._results.set(replace(results, by_uuid=by_uuid))

    async def _check(self, gpu: Gpu, device: Gpu | MigDevice) -> None:
        latency = self._context.metrics.histogram(
            "gpu_agent_validation_duration_seconds", "Time that the CUDA check takes on one device."
        )
        attempt = await self._children.compute_mode_forbids(gpu) if device is gpu else None
        if attempt is None:
            attempt = await self._children.run(
                [(gpu, device)], lambda child: child.attempt("kernel"), latency
            )
        else:
            await self._context.ledger.refresh()  # a holder is the better reason, if there is one
            attempt = None if self._obstacles.for_device(gpu, device) else attempt
        retry = self._retries[device.uuid]
        if attempt:
            self._record(attempt, retry, gpu, device)
        else:
            retry.due, retry.unconfirmed = anyio.current_time() + REPEAT_SECONDS, False
        self._children.release(device.uuid)

    def _record(self, attempt: Attempt, retry: _Retry, gpu: Gpu, device: Gpu | MigDevice) -> None:
        results, uuid = self._results.current, device.uuid
        before = results.by_uuid.get(uuid)
        result = replace(judge(attempt, before, gpu.name_of(device)), gpu=gpu.uuid)
        retry.interruptions = retry.interruptions + 1 if attempt.ending is Ending.PREVENTED else 0
        retry.unconfirmed = attempt.ending is Ending.ERROR and result != before and not retry.unconfirmed
        retry.due = anyio.current_time() + (REPEAT_SECONDS if retry.unconfirmed else retry.backoff.next())
        if retry.unconfirmed:
            return
        if result.outcome is Outcome.PASSED:
            del self._retries[uuid]
            if uuid in results.failed:  # the other devices may have failed for the same cause
                self._retries.clear()
        if result != before and result.outcome is not Outcome.FAILED:  # a failure is logged as a finding
            self._context.log.info(f"CUDA check {result.outcome}", device=uuid, reason=result.reason or None)
        self._results.save(replace(results, by_uuid=results.by_uuid | {uuid: result}))
