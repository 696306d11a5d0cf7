"""Keeps one setting of one GPU at the value of its rule, and restores it when the rule goes."""

from dataclasses import dataclass, replace

import anyio

from agent.plugin import ChangeError, Context, Event, Finding, Gpu, NvmlError, Problem
from agent.plugin.gpus import GpuUnresponsiveError, JournalEntry, Reservation, StartError, blames_no_gpu
from agent.plugin.model import RESET_REQUEST, problems
from agent.plugin.tuning import UNSUPPORTED, Setting, Tune, TuneEcc, UnsupportedError, Value, value_in_words
from agent.plugins.tuning.settings import TuningSettings
from agent.plugins.tuning.targets import OutOfRangeError, Range, resolve

# The driver rounds a lock to the next step of the clock.
_CLOCK_STEP_MHZ = 30
_MOST_CORRECTIONS, _CONTEST_SECONDS = 3, 600


@dataclass(frozen=True, slots=True)
class Reading:
    """A setting as NVML tells it. A clock lock cannot be read, so its value is the present clock."""

    value: bool | int
    worker: int
    is_pending: bool = False
    energy: int | None = None
    resets: int = 0

    def shows(self, value: Value) -> bool:
        # Heat, power and idleness all take a clock below its lock, but nothing takes it above.
        return self.value <= value[1] + _CLOCK_STEP_MHZ if isinstance(value, tuple) else self.value == value

    def may_have_restarted_since(self, before: "Reading") -> bool:
        """Say whether the GPU may have been reset, or been without a client."""
        has_less_energy = self.energy is not None and self.energy < (before.energy or 0)
        return (self.worker, self.resets) != (before.worker, before.resets) or has_less_energy


class Keeper:
    """`in_force` and `findings` are the result of the last call of `keep`."""

    def __init__(self, context: Context[TuningSettings], gpu: Gpu, setting: Setting) -> None:
        self.in_force: Value | None = None
        self.findings: list[Finding] = []
        self._context, self._gpu, self._setting = context, gpu, setting
        self._range: Range | None = None
        self._last: Reading | None = None
        self._reached: Value | None = None
        """The value that the GPU has had since it last started."""
        self._is_unsupported = False
        self._corrected_at: list[float] = []

    async def keep(self, gpu: Gpu, given: bool | str | None) -> None:
        """Converge on a rule's value, or on none. Raises StartError while NVML is closed."""
        self._gpu, findings = gpu, list[Finding]()
        subject, setting = f"GPU {gpu.index} ({gpu.name})", self._setting.in_words
        try:
            if given is None:
                await self._restore()
            else:
                reading = await self._read()
                target: Value | None
                try:
                    target = await self._target(given)
                except OutOfRangeError as error:
                    refusal = f"{subject} cannot have a {setting} of {error}."
                    findings.append(self._found(problems.TUNING_OUT_OF_RANGE, refusal))
                    # A typo must not lift the limit that is in force.
                    target = entries[-1].change.value if (entries := self._entries()) else None
                self.in_force = None
                if target is not None:
                    findings += await self._converge(target, reading)
        except GpuUnresponsiveError:  # it has a finding of its own
            self.in_force = None
        except (NvmlError, ChangeError) as error:
            if blames_no_gpu(error):
                raise StartError(str(error)) from None
            self.in_force = None
            if isinstance(error, UnsupportedError) or getattr(error, "code", None) in UNSUPPORTED:
                message = f"{subject} does not support a change of its {setting}."
                findings.append(self._found(problems.TUNING_UNSUPPORTED, message))
            else:
                message = f"The {setting} of {subject} cannot be {'restored' if given is None else 'set'}"
                findings.append(self._found(problems.TUNING_FAILED, f"{message}: {str(error).rstrip('.')}."))
        self.findings = findings

    async def _target(self, given: bool | str) -> Value:
        if isinstance(given, bool):
            return given
        if self._range is None:
            self._range = Range(**await self._context.nvml.ask(self._gpu, "tuning_range", self._setting))
        return resolve(self._setting, given, self._range)

    async def _read(self) -> Reading:
        resets = self._context.state.resets.current[self._gpu.uuid]
        reading = Reading(**await self._context.nvml.ask(self._gpu, "tuning", self._setting), resets=resets)
        if self._last and reading.may_have_restarted_since(self._last):
            self._reached, self._range, self._is_unsupported = None, None, False
        self._last = reading
        return reading

    async def _converge(self, target: Value, reading: Reading) -> list[Finding]:
        if self._is_unsupported:
            raise UnsupportedError
        now = anyio.current_time()
        recent = [at for at in self._corrected_at if now - at < _CONTEST_SECONDS and target == self._reached]
        self._corrected_at = recent
        if not self._holds(target, reading):
            if len(recent) >= _MOST_CORRECTIONS:
                # The value is no longer ours to undo. A lock cannot be read, and so may still be ours.
                if not isinstance(target, tuple):
                    self._context.gpus.journal.update(drop=self._entries())
                return [self._contested(target)]
            async with self._context.gpus.reserve([self._gpu.uuid], None) as reservation:
                # A reset that had the GPU meanwhile has put persistence mode back by now.
                if not self._holds(target, reading := await self._read()):
                    await self._set(reservation, target, reading)
                    self._reached = target
                    reading = await self._read()
        # A clock takes a moment to follow its lock.
        if not (self._reached == target if isinstance(target, tuple) else reading.shows(target)):
            return []
        self._reached = target
        # These are left from a value that has been replaced, or that the GPU has lost.
        self._context.gpus.journal.update(drop=[e for e in self._entries() if e.change.value != target])
        if reading.is_pending:
            return [self._pending(target)]
        self.in_force = target
        return []

    def _holds(self, target: Value, reading: Reading) -> bool:
        if isinstance(target, tuple) and not (self._reached == target and self._entries()):
            return False  # an idle GPU looks the same with no lock
        return reading.shows(target)

    async def _set(self, reservation: Reservation, target: Value, reading: Reading) -> None:
        # The earlier entries stay until this change is made, so that either value can be undone.
        earlier = self._entries()
        ours = (entry.change.before for entry in reversed(earlier) if entry.change.value == reading.value)
        before = None if isinstance(target, tuple) else next(ours, reading.value)
        change = (TuneEcc if self._setting is Setting.ECC else Tune)(self._setting, target, before)
        try:
            await reservation.apply(self._gpu.uuid, change, owner=self._context.name)
        except UnsupportedError:
            self._is_unsupported = True
            raise
        self._context.gpus.journal.update(drop=[entry for entry in earlier if entry.change != change])
        if self._reached == target:
            self._corrected_at.append(anyio.current_time())
            found = "lifted" if isinstance(target, tuple) else f"set to {value_in_words(reading.value)}"
            words = f"was {found} from outside the agent, and is {value_in_words(target)} again"
            self._announce("GPUTuningCorrected", words, warning=True)
        else:
            self._announce("GPUTuned", f"is set to {value_in_words(target)}")

    async def _restore(self) -> None:
        self.in_force, self._reached, self._is_unsupported = None, None, False
        if not self._entries():
            return
        async with self._context.gpus.reserve([self._gpu.uuid], None) as reservation:
            for _, error in await reservation.undo(self._entries()):
                raise error
        reading = await self._read()
        is_lock = self._setting in (Setting.CORE_CLOCK, Setting.MEMORY_CLOCK)
        words = f"has no rule any more, and is {'lifted' if is_lock else value_in_words(reading.value)}"
        if reading.is_pending:
            words += f" from the next reset. {self._how_to_reset()}".removesuffix(".")
        self._announce("GPUTuningRestored", words, warning=reading.is_pending)

    def _entries(self) -> list[JournalEntry[Tune]]:
        entries = self._context.gpus.journal.entries(Tune)
        return [e for e in entries if (e.gpu, e.change.setting) == (self._gpu.uuid, self._setting)]

    def _announce(self, reason: str, words: str, *, warning: bool = False) -> None:
        message = f"The {self._setting.in_words} of GPU {self._gpu.index} {words}."
        self._context.log.info(message, device=self._gpu.uuid)
        self._context.announce(Event(reason, message, warning))
        self._context.metrics.counter("gpu_agent_tuning_changes_total", "Changes that tuning has made.").add(
            UUID=self._gpu.uuid, setting=self._setting, reason=reason
        )

    def _contested(self, target: Value) -> Finding:
        message = (
            f"The {self._setting.in_words} of GPU {self._gpu.index} keeps being changed from "
            f"{value_in_words(target)}. The agent sets it again at most {_MOST_CORRECTIONS} times in "
            f"{_CONTEST_SECONDS // 60} minutes."
        )
        return self._found(problems.TUNING_CONTESTED, message)

    def _pending(self, target: Value) -> Finding:
        message = f"ECC of GPU {self._gpu.index} goes {value_in_words(target)} at its next reset or reboot."
        return replace(self._found(problems.ECC_MODE_PENDING, message), fix=self._how_to_reset())

    def _how_to_reset(self) -> str:
        node = self._context.state.settings.current.node_name or "NODE"
        command = f"kubectl annotate node {node} {RESET_REQUEST}={self._gpu.uuid}"
        return f"Run `{command}`. The GPU is reset once it is free."

    def _found(self, problem: Problem, message: str) -> Finding:
        return problem.found(message, device=self._gpu.uuid)
