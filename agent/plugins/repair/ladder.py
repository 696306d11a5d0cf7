"""Decides what comes next for a faulty GPU: a reset, then a reboot, then its replacement. There is no I/O."""

from collections.abc import Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from agent.plugin.model import ActiveResult, Outcome, counted, problems
from agent.plugins.repair.records import Attempt, GpuRecord, Result, Step
from agent.plugins.repair.settings import RepairSettings

FAILED_CHECKS = (problems.CUDA_FAILED.code, problems.CUDA_WRONG_RESULT.code)
_DAY = 86_400
_MAX_REFUSALS = 3
_REFUSED_REBOOT = (Result.NOT_POSSIBLE, Result.FAILED)
_ATTEMPTS_SHOWN = 10


class Fault(NamedTuple):
    """What is wrong with a GPU, as far as its repair goes."""

    code: str
    remedy: str
    only_degrades: bool = False
    of_node: bool = False
    """Every GPU has it, so no one card is to blame."""


class Action(Enum):
    WAIT = auto()
    """Nothing can be done yet, and nothing is given up."""
    REST = auto()
    """Nothing is to be done, so the repair is over."""
    RESET = auto()
    CHECK = auto()
    REBOOT = auto()
    REPLACE = auto()
    GIVE_UP = auto()
    """The ladder has ended with no card to blame. The repair then stays stopped."""
    STOP = auto()
    """Only a person can go on."""


class Plan(NamedTuple):
    action: Action
    fault: Fault | None = None
    """None for a reset that an operator has asked for."""
    reason: str = ""


def next_step(fault: Fault, record: GpuRecord, settings: RepairSettings, now: float) -> Plan:
    """Return the lowest rung of the ladder that may still help."""
    if fault.only_degrades:
        return Plan(Action.RESET, fault) if _is_worth_a_reset(fault, record, now) else Plan(Action.REST)

    resets, reboots = _count(record, "reset", now - _DAY), _count(record, "reboot", now - 3 * _DAY)
    may_reboot = reboots < settings.reboots_in_three_days
    last = record.last
    is_reboot_refused = (
        record.step is Step.FAILED and last.action == "reboot" and last.result in _REFUSED_REBOOT
    )
    if record.replace_because:
        # In a cloud, only the provider can replace a card.
        is_for_cloud = settings.handover in ("eks", "gke") and may_reboot and not is_reboot_refused
        return Plan(Action.REBOOT if is_for_cloud else Action.WAIT, fault, "it must be replaced")
    if record.stop_because:
        return Plan(Action.STOP, fault, record.stop_because)
    if fault.remedy == "replace":
        return Plan(Action.REPLACE, fault, f"it has {fault.code}, which nothing else mends")
    if is_reboot_refused:
        return Plan(Action.STOP, fault, f"the reboot failed: {last.detail}")

    if record.step is Step.FAILED and last.result is Result.NOT_CHECKED and fault.code in FAILED_CHECKS:
        return Plan(Action.STOP, fault, f"{last.detail}. `gpu-agent check` tries again")
    failure = _failed_reset(record)
    if fault.remedy == "reset" and not failure:
        if resets < settings.resets_per_day:
            return Plan(Action.RESET, fault)
        return _give_up(fault, f"it has {fault.code} after {counted(resets, 'reset')} within a day")
    if not may_reboot:
        return _give_up(fault, f"it has {fault.code} after {counted(reboots, 'reboot')} within three days")
    reason = failure or f"{fault.code} needs a reboot"
    if settings.reboot_means is None:
        return Plan(Action.STOP, fault, f"{reason}, and repair.reboot is off")
    return Plan(Action.REBOOT, fault, reason)


def verdict(faults: Sequence[str], checks: ActiveResult | None) -> tuple[Result, str]:
    """Return how an attempt went, by the faults that are left and by the checks, if any ran."""
    if checks and checks.outcome is Outcome.FAILED:
        return Result.NOT_HEALED, checks.reason.rstrip(".")
    if faults and set(faults) <= set(FAILED_CHECKS):
        return Result.NOT_CHECKED, f"its checks could not run. {checks.reason if checks else ''}".rstrip(". ")
    if faults:
        return Result.NOT_HEALED, f"it has {faults[0]}"
    if checks and checks.outcome is Outcome.PASSED:
        return Result.REPAIRED, "It has passed its checks."
    return Result.REPAIRED, f"No check ran. {checks.reason if checks else 'The validator is off.'}"


def refusals(record: GpuRecord) -> int:
    """Return how many resets in a row the driver has refused in this repair."""
    return _refused_in_a_row(record.attempts) if record.step is Step.FAILED else 0


def history(attempts: Sequence[Attempt]) -> list[str]:
    """Describe the latest attempts, for a ticket with the vendor."""
    return [
        f"{datetime.fromtimestamp(each.time, UTC):%Y-%m-%d %H:%M} UTC: {each.action} "
        f"{f'for {each.fault}' if each.fault else 'on request'}, {each.result}"
        for each in attempts[-_ATTEMPTS_SHOWN:]
    ]


def _is_worth_a_reset(fault: Fault, record: GpuRecord, now: float) -> bool:
    """Judge a GPU that still works. It gets one reset, and another only if that has helped for a day."""
    tries = [attempt for attempt in record.attempts if attempt.fault == fault.code]
    is_new = not tries or (tries[-1].result is Result.REPAIRED and now - tries[-1].time > _DAY)
    return fault.remedy == "reset" and (is_new or 0 < _refused_in_a_row(tries) < _MAX_REFUSALS)


def _refused_in_a_row(attempts: Sequence[Attempt]) -> int:
    return len(list(takewhile(lambda attempt: attempt.result is Result.REFUSED, reversed(attempts))))


def _failed_reset(record: GpuRecord) -> str | None:
    """Return why another reset is of no use, if the last one has shown that."""
    if record.step is Step.REBOOTING:  # the reason for the reboot stands while that is under way
        record = record.before_reboot()
    last = record.last
    if (
        record.step is not Step.FAILED
        or last.action != "reset"
        or last.result in (Result.INTERRUPTED, Result.NOT_CHECKED, Result.REPAIRED)
    ):
        return None
    if 0 < refusals(record) < _MAX_REFUSALS:
        return None
    return f"a reset did not help ({last.detail})"


def _give_up(fault: Fault, reason: str) -> Plan:
    if fault.of_node:
        return Plan(Action.GIVE_UP, fault, f"{reason}, as every GPU of the node has")
    return Plan(Action.REPLACE, fault, reason)


def _count(record: GpuRecord, action: str, since: float) -> int:
    """Count the agent's own attempts that may have reached the GPU."""
    return sum(
        attempt.action == action and attempt.time > since
        for attempt in record.attempts
        if attempt.fault and attempt.result is not Result.UNDER_WAY and not attempt.result.had_no_effect
    )
