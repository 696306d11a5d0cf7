"""Starts the active checks after a repair, at the Node's annotation, and on a GPU that is new."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from agent.plugin import Context, Finding, Gpu, reconcile, until
from agent.plugin.gpus import read_selector, selected
from agent.plugin.loops import Cell, run_while
from agent.plugin.model import ALL, CHECK, EXIT_CODES, ActiveResult, DriverState, Outcome
from agent.plugins.validator.active_checks import ActiveChecks, Verdict, overall
from agent.plugins.validator.layouts import computing_devices
from agent.plugins.validator.obstacles import Obstacles
from agent.plugins.validator.results import ResultStore
from agent.plugins.validator.settings import ValidatorSettings


async def check_selected(
    context: Context[ValidatorSettings],
    active: ActiveChecks,
    terms: Iterable[str],
    progress: Callable[[str], None] = lambda _: None,
    is_wanted: Callable[[], bool] = lambda: True,
) -> list[Verdict]:
    """Check the devices that a person has asked for. Those that are not idle are skipped."""
    verdicts = []
    for gpu in context.inventory.gpus:
        if (chosen := {device.uuid for _, device in selected(terms, [gpu])}) and is_wanted():
            progress(f"Checking {gpu.name_of(gpu)}.")
            only = None if gpu.uuid in chosen else chosen
            verdicts += await active.check_gpu(gpu, "on request", only=only, is_wanted=is_wanted)
    return verdicts


class RepairRequests:
    """Answers `state.check_requests`. The reporter passes each answer on once its findings are out."""

    def __init__(self, context: Context[ValidatorSettings], active: ActiveChecks) -> None:
        self._context, self._active = context, active
        self.answers = Cell[Mapping[str, ActiveResult]](context.state.check_results.current)
        self._started = {(uuid, answer.token) for uuid, answer in self.answers.current.items()}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            await reconcile(partial(self._follow, tasks))

    def _follow(self, tasks: TaskGroup) -> None:
        requests = set(self._context.state.check_requests.current.items())
        for request in requests - self._started:
            tasks.start_soon(self._answer, *request)
        self._started = requests

    async def _answer(self, uuid: str, token: str) -> None:
        context = self._context

        def is_wanted() -> bool:
            return context.state.check_requests.current.get(uuid) == token

        await until(lambda: context.inventory.state is not DriverState.STARTING)
        answer = ActiveResult(token, Outcome.SKIPPED, "The node has no such GPU.")
        checked: Gpu | None = None
        while gpu := next((gpu for gpu in context.inventory.gpus if gpu.uuid == uuid), None):
            # A new MIG layout takes away the devices that were to be checked.
            is_same = checked and gpu.overlapping(gpu) == checked.overlapping(checked)
            if is_same or answer.outcome is Outcome.FAILED or not is_wanted():
                break
            verdicts = await self._active.check_gpu(gpu, "after a repair", waits=True, is_wanted=is_wanted)
            answer, checked = ActiveResult(token, overall(verdicts).outcome, overall(verdicts).reason), gpu
        if is_wanted():
            self.answers.set({**self.answers.current, uuid: answer})


class CheckAnnotation:
    """Checks the devices that the annotation names. It is removed only then, so it outlasts a restart."""

    def __init__(self, context: Context[ValidatorSettings], active: ActiveChecks) -> None:
        self._context, self._active = context, active
        self._done = Cell[str | None](None)

    def mistakes(self) -> list[Finding]:
        return self._read()[1]

    def consumed(self) -> dict[str, str]:
        done = self._done.current
        return {} if done is None or self.mistakes() else {CHECK: done}

    async def run(self) -> None:
        await reconcile(self._step)

    async def _step(self) -> None:
        context, value = self._context, self._value()
        if value == self._done.current:
            return
        self._done.set(None)
        if value is not None and context.inventory.driver and not context.state.unvetted():
            terms, mistakes = self._read()
            terms = terms if terms or mistakes else [ALL]
            self._answer(await check_selected(context, self._active, terms))
            for gpu, _ in selected(terms, context.inventory.detached):
                context.state.answers.give(CHECK, gpu.uuid, Outcome.SKIPPED, "It is for virtual machines.")
            self._done.set(value)

    def _answer(self, verdicts: list[Verdict]) -> None:
        """Tell the worst outcome among each GPU's devices, and why."""
        history = self._active.present_history()
        for gpu in self._context.inventory.gpus:
            if own := [each for each in verdicts if each.device in gpu.overlapping(gpu)]:
                worst = min(own, key=lambda each: list(EXIT_CODES).index(each.judged(history)))
                checks = worst.checks(history)
                slow = [f"{check.name}: {check.reason}" for check in checks if check.outcome is Outcome.SLOW]
                listing = ", ".join(f"{check.name} {check.outcome}" for check in checks)
                detail = worst.reason or " ".join(slow) or listing
                self._context.state.answers.give(CHECK, gpu.uuid, worst.judged(history), detail)

    def _value(self) -> str | None:
        node = self._context.state.node.current
        return node.annotations.get(CHECK) if node else None

    def _read(self) -> tuple[list[str], list[Finding]]:
        return read_selector({CHECK: self._value() or ""}, CHECK, self._context.inventory.all_gpus)


class NewGpus:
    """With `checkNewGpus`, withholds each GPU that has never had the active checks until it has had them."""

    def __init__(
        self,
        context: Context[ValidatorSettings],
        active: ActiveChecks,
        results: ResultStore,
        obstacles: Obstacles,
    ) -> None:
        self._context, self._active, self._results, self._obstacles = context, active, results, obstacles
        self._batch = Cell(frozenset[str]())

    def unchecked(self) -> frozenset[str]:
        """Return the GPUs to withhold. Those that have passed wait for the rest, as their idle peers."""
        if not self._is_on() or not self._context.settings.withhold:
            return frozenset()
        new = self._active.history.current.new
        return self._batch.current | {
            gpu.uuid for gpu, _ in computing_devices(*self._gpus()) if gpu.uuid in new
        }

    def is_busy(self) -> bool:
        return self._is_on() and bool(self._batch.current or self._next())

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(reconcile, self._note_new)
            await run_while(self._is_on, self._check_each)

    def _is_on(self) -> bool:
        return self._context.settings.check_new_gpus and not self._obstacles.for_node()

    def _gpus(self) -> tuple[Gpu, ...]:
        return self._context.inventory.gpus

    def _note_new(self) -> None:
        """Keep the list of new GPUs. One that has been on offer is never taken back for this."""
        history, admitted = self._active.history.current, self._results.current.admitted
        new = history.new | {gpu.uuid for gpu in self._gpus() if gpu.uuid not in admitted}
        new -= {gpu.uuid for gpu in self._gpus() if gpu.uuid in admitted and self._cannot_be_checked(gpu)}
        self._active.save(replace(history, new=new - history.checked if self._is_on() else frozenset()))

    def _cannot_be_checked(self, gpu: Gpu) -> bool:
        state = self._context.state
        is_held = state.holders.current.of(gpu.uuid, gpu.overlapping(gpu))
        return (
            bool(is_held) or gpu.uuid in state.mps.current.involved or Outcome.SKIPPED in self._outcomes(gpu)
        )

    def _outcomes(self, gpu: Gpu) -> set[Outcome | None]:
        results = (self._results.current.by_uuid.get(device.uuid) for _, device in computing_devices(gpu))
        return {result.outcome if result else None for result in results}

    def _is_ready(self, gpu: Gpu) -> bool:
        is_free = not any(self._obstacles.for_device(*pair) for pair in computing_devices(gpu))
        return (
            is_free and gpu.uuid in self._results.current.admitted and self._outcomes(gpu) == {Outcome.PASSED}
        )

    def _next(self) -> Gpu | None:
        new = self._active.history.current.new
        return next((gpu for gpu in self._gpus() if gpu.uuid in new and self._is_ready(gpu)), None)

    async def _check_each(self) -> None:
        while await until(self._next):
            try:
                while gpu := self._next():
                    self._batch.set(self._batch.current | {gpu.uuid})
                    await self._active.check_gpu(gpu, "as it is new")
                    if gpu in self._gpus() and self._is_ready(gpu):  # or else something came in between
                        history = self._active.history.current
                        self._active.save(replace(history, new=history.new - {gpu.uuid}))
            finally:
                self._batch.set(frozenset())
