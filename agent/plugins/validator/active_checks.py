"""Runs the active checks on one device after another, records their results, and reports on them."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace

import anyio

from agent.plugin import Context, Event, Finding, Gpu, MigDevice, Severity, until
from agent.plugin.gpus import Ending
from agent.plugin.loops import Cell, Family, labels
from agent.plugin.model import Check, Outcome, problems
from agent.plugins.validator.active_run import ActiveRunner, Run, allows_start
from agent.plugins.validator.children import Children
from agent.plugins.validator.first_offer import REPEAT_SECONDS
from agent.plugins.validator.history import HISTORY_FILE, CheckRecord, History, Records, describe
from agent.plugins.validator.layouts import computing_devices, in_layout
from agent.plugins.validator.obstacles import Obstacles, withheld_by_others
from agent.plugins.validator.results import NOT_READY, CudaResult, ResultStore, is_fault, judge, judge_run
from agent.plugins.validator.settings import COMPONENT, ValidatorSettings

_MAX_INTERRUPTIONS = 3
_PARTS = {"bandwidth": "memory", "pcie": "PCIe link", "nvlink": "NVLink"}


@dataclass(frozen=True, slots=True)
class Verdict:
    """The outcome of the active checks on one device. Slowness is judged apart, as figures come in."""

    device: str
    name: str
    outcome: Outcome
    reason: str = ""
    records: Records = field(default_factory=dict)

    def checks(self, history: History) -> list[Check]:
        return [as_check(history, self.device, *item) for item in self.records.items()]

    def judged(self, history: History) -> Outcome:
        """Return the outcome, with slowness judged by these figures."""
        is_slow = any(check.outcome is Outcome.SLOW for check in self.checks(history))
        return Outcome.SLOW if is_slow and self.outcome is Outcome.PASSED else self.outcome


def overall(verdicts: list[Verdict]) -> Verdict:
    """Return the verdict that speaks for all the devices of a GPU."""
    return min(
        verdicts, key=lambda each: (Outcome.FAILED, Outcome.SKIPPED, Outcome.PASSED).index(each.outcome)
    )


class ActiveChecks:
    def __init__(
        self,
        context: Context[ValidatorSettings],
        results: ResultStore,
        obstacles: Obstacles,
        children: Children,
    ) -> None:
        self._context, self._results, self._obstacles = context, results, obstacles
        self._children = children
        self._store = context.store(HISTORY_FILE)
        self.history = Cell(self._store.load() or History())
        # Two runs at once would share PCIe switches and NVLink peers, and both would look slow.
        self._turn = anyio.Lock()
        self._pending = Cell[dict[object, Check]]({})

    def save(self, history: History) -> None:
        if history != self.history.current:
            self.history.set(history)
            self._store.save(history)

    def forget(self, devices: Container[str]) -> None:
        history = self.history.current
        self.save(history.only(uuid for uuid in history.devices if uuid not in devices))

    def present_history(self) -> History:
        """Return the history of the devices that the node has now."""
        return self.history.current.only(
            one.uuid for _, one in computing_devices(*self._context.inventory.gpus)
        )

    def pending(self) -> list[Check]:
        return list({check.device: check for check in reversed(self._pending.current.values())}.values())

    def checks(self) -> list[Check]:
        history = self.present_history()
        return [
            as_check(history, uuid, name, record)
            for name in ("memory", "arithmetic", *_PARTS)
            for uuid, records in history.devices.items()
            if (record := records.get(name))
        ]

    def findings(self) -> Iterator[Finding]:
        history = self.present_history()
        for gpu, device in computing_devices(*self._context.inventory.gpus):
            if slow := {
                part: why for name, part in _PARTS.items() if (why := history.slowness(device.uuid, name))
            }:
                message = f"{gpu.name_of(device)} is slow in its {' and its '.join(slow)}."
                evidence = [f"Its {part}: {why}" for part, why in slow.items()]
                yield problems.GPU_SLOW.found(message, device=device.uuid, evidence=evidence)

    def rates(self) -> Family:
        samples = [
            (labels(check=name, device=uuid), record.rate)
            for uuid, records in self.present_history().devices.items()
            for name, record in records.items()
            if record.rate
        ]
        text = "The rate that an active check last measured."
        return Family("gpu_agent_check_bytes_per_second", "gauge", text, samples)

    async def check_gpu(
        self,
        gpu: Gpu,
        cause: str,
        *,
        only: Container[str] | None = None,
        waits: bool = False,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> list[Verdict]:
        """Check the GPU's devices, or only some. Unless it `waits`, a device that is not free is skipped."""
        context = self._context
        runner = ActiveRunner(context, self._children, self._obstacles, is_wanted)
        await context.ledger.refresh()
        devices = [one for _, one in computing_devices(gpu) if only is None or one.uuid in only]
        verdicts = [await self._check_device(runner, one.uuid, gpu.name_of(one), waits) for one in devices]
        empty = Verdict(gpu.uuid, gpu.name_of(gpu), Outcome.SKIPPED, "It has MIG on, and no instances.")
        worst = overall(verdicts := verdicts or [empty])
        name = gpu.name_of(gpu) if worst.outcome is Outcome.PASSED and only is None else worst.name
        message = f"The active checks of {name}, {cause}: {worst.outcome}. {worst.reason}".strip()
        context.log.info(
            f"Active checks {worst.outcome}", device=gpu.uuid, cause=cause, reason=worst.reason or None
        )
        context.announce(
            Event(f"ActiveChecks{worst.outcome.title()}", message, worst.outcome is Outcome.FAILED)
        )
        context.metrics.counter(
            "gpu_agent_checks_total", "Requests for a GPU's active checks, by outcome."
        ).add(outcome=worst.outcome)
        return verdicts

    async def _check_device(self, runner: ActiveRunner, uuid: str, name: str, waits: bool) -> Verdict:
        context, key, interruptions, first_error = self._context, object(), 0, None

        def show(reason: str) -> None:
            self._pending.set(self._pending.current | {key: Check("active", Outcome.PENDING, reason, uuid)})

        try:
            while runner.is_wanted():
                obstacle, is_lasting = self._obstacle(uuid)
                if obstacle and (is_lasting or not waits):
                    return Verdict(uuid, name, Outcome.SKIPPED, obstacle)
                if obstacle:
                    show(f"It waits. {obstacle}")
                    if not await until(
                        lambda: not (runner.is_wanted() and self._obstacle(uuid)[0]), REPEAT_SECONDS
                    ):
                        await context.ledger.refresh()  # nothing else tells that a process has ended
                    continue
                show("It waits for its turn.")
                async with self._turn:
                    show("It is running.")
                    found = self._find(uuid)
                    run = found and await runner.run(*found, self._results.current, self.present_history())
                if not found or not run:
                    continue
                if run.is_interrupted and context.state.locked.current:
                    show("It waits for a change to another GPU.")
                    await until(lambda: not context.state.locked.current)
                    continue
                if run.is_interrupted and (interruptions := interruptions + 1) < _MAX_INTERRUPTIONS:
                    continue
                if (kernel := run.attempts["kernel"]).ending is Ending.ERROR:
                    # An error counts only if it repeats. After a reset, the fabric may take a while.
                    first_error = first_error or anyio.current_time()
                    patience = context.settings.cuda_timeout if waits and kernel.code == NOT_READY else 0
                    if anyio.current_time() - first_error < max(patience, REPEAT_SECONDS):
                        show(f"It waits, since {kernel.detail}.")
                        await anyio.sleep(REPEAT_SECONDS)
                        continue
                return self._record(run, *found)
            return Verdict(uuid, name, Outcome.SKIPPED, "The request was withdrawn.")
        finally:
            self._pending.set(
                {other: check for other, check in self._pending.current.items() if other is not key}
            )

    def _find(self, uuid: str) -> tuple[Gpu, Gpu | MigDevice] | None:
        return next(
            (pair for pair in computing_devices(*self._context.inventory.gpus) if pair[1].uuid == uuid), None
        )

    def _obstacle(self, uuid: str) -> tuple[str | None, bool]:
        """Return what keeps the checks from the device, if anything, and whether it is no use to wait."""
        context = self._context
        if obstacle := self._obstacles.for_node():
            return obstacle, not (context.settings.cuda and context.paused(COMPONENT))
        if (found := self._find(uuid)) is None:
            return "The device is gone.", True
        codes = {finding.code for finding in withheld_by_others(context, found[0].uuid, uuid)}
        is_lasting = problems.EXCLUDED.code in codes or found[0].uuid in context.state.mps.current.involved
        return self._obstacles.for_device(*found, allows_start), is_lasting

    def _record(self, run: Run, gpu: Gpu, device: Gpu | MigDevice) -> Verdict:
        context, name, records = self._context, gpu.name_of(device), run.records()
        by_uuid = in_layout(self._results.current.by_uuid, context.inventory.gpus)
        result = replace(judge_run(run.attempts, by_uuid.get(device.uuid), name), gpu=gpu.uuid)
        for peer, attempts in run.of_peers.items():
            blamed = judge_run(attempts, by_uuid.get(peer.uuid), peer.name_of(peer))
            by_uuid[peer.uuid] = replace(blamed, gpu=peer.uuid)
        self._results.save(replace(self._results.current, by_uuid=by_uuid | {device.uuid: result}))

        if run.has_results:
            history = self.history.current.with_run(device.uuid, records)
            # A MIG device never returns once it is gone, but a GPU may.
            history = history.only(
                uuid for uuid in history.devices if uuid.startswith("GPU-") or self._find(uuid)
            )
            self.save(replace(history, checked=history.checked | {gpu.uuid}))

        findings = withheld_by_others(context, gpu.uuid, device.uuid)
        faults = [finding for finding in findings if finding.severity is Severity.ERROR]
        return Verdict(device.uuid, name, *_outcome(run, result, faults), records)


def _outcome(run: Run, result: CudaResult, faults: list[Finding]) -> tuple[Outcome, str]:
    """Return a run's outcome and its reason, given the device's result and its other faults after it."""
    attempts = list(run.attempts.values())
    if any(map(is_fault, attempts)) or judge(attempts[0], None, "").outcome is Outcome.FAILED:
        return Outcome.FAILED, f"{result.message} {result.hindrance}".strip()
    if faults:
        return Outcome.FAILED, f"It became faulty during the checks: {faults[0].message}"
    if run.is_interrupted or not run.has_results:
        return Outcome.SKIPPED, f"It cannot be tried: {attempts[-1].detail}."
    if result.outcome is Outcome.FAILED:
        return Outcome.SKIPPED, f"An earlier failure stands. {result.hindrance}".strip()
    return Outcome.PASSED, ""


def as_check(history: History, device: str, name: str, record: CheckRecord) -> Check:
    if record.rate and (slowness := history.slowness(device, name)):
        return Check(name, Outcome.SLOW, slowness, device)
    return Check(name, Outcome(record.outcome), describe(record), device)
