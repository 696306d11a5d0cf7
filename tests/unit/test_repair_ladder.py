"""However the attempts go, the ladder ends, and within its limits."""

import random
from dataclasses import replace

import pytest

from agent.plugins.repair.ladder import Action, Fault, next_step
from agent.plugins.repair.records import Attempt, GpuRecord, Result, Step
from agent.plugins.repair.settings import RepairSettings

DAY = 86_400
RESET, PENDING = Fault("xid-48", "reset"), Fault("remap-pending", "reset", only_degrades=True)


def after(*results, action="reset", time=0, fault="xid-48"):
    attempts = tuple(Attempt(time, action, fault, result=result) for result in results)
    return GpuRecord(step=Step.NONE if results[-1] is Result.REPAIRED else Step.FAILED, attempts=attempts)


@pytest.mark.parametrize("seed", range(50))
def test_a_fault_that_nothing_mends_ends_with_a_person(seed):
    dice, record, settings = random.Random(seed), GpuRecord(), RepairSettings(reboot=True)
    results = {
        Action.RESET: set(Result) - {Result.UNDER_WAY},
        Action.REBOOT: {Result.REPAIRED, Result.NOT_HEALED, Result.NOT_POSSIBLE},
    }
    for now in range(25):
        plan = next_step(Fault("xid", dice.choice(["reset", "reset", "reboot"])), record, settings, now)
        if plan.action not in results:
            break
        attempt = Attempt(
            now, plan.action.name.lower(), "xid", result=dice.choice(sorted(results[plan.action]))
        )
        if plan.action is Action.REBOOT:  # Beginning it must not call it off.
            begun = (*record.attempts, replace(attempt, result=Result.UNDER_WAY))
            rebooting = replace(record, step=Step.REBOOTING, attempts=begun)
            assert next_step(plan.fault, rebooting, settings, now) == plan
        step = Step.NONE if attempt.result is Result.REPAIRED else Step.FAILED
        record = replace(record, step=step, attempts=(*record.attempts, attempt))
    assert plan.action in (Action.REPLACE, Action.STOP)
    made = [each.action for each in record.attempts if not each.result.had_no_effect]
    assert made.count("reset") <= 3
    assert made.count("reboot") <= 2


@pytest.mark.parametrize(
    ("fault", "record", "action"),
    [
        (RESET, after(*[Result.REPAIRED] * 3), Action.REPLACE),
        (RESET, after(*[Result.REPAIRED] * 3, time=-DAY), Action.RESET),
        (RESET, after(*[Result.REPAIRED] * 3, fault=None), Action.RESET),
        (RESET, after(Result.INTERRUPTED), Action.RESET),
        (RESET, after(*[Result.REFUSED] * 2), Action.RESET),
        (RESET, after(*[Result.REFUSED] * 3), Action.REBOOT),
        (RESET, after(Result.NOT_HEALED), Action.REBOOT),
        (RESET, after(Result.NOT_POSSIBLE, action="reboot"), Action.STOP),
        (PENDING, after(Result.REFUSED, fault=PENDING.code), Action.RESET),
        (PENDING, after(*[Result.REFUSED] * 3, fault=PENDING.code), Action.REST),
        (PENDING, after(Result.REPAIRED, fault=PENDING.code, time=-DAY), Action.RESET),
        (PENDING, after(Result.NOT_HEALED, fault=PENDING.code, time=-DAY), Action.REST),
        (Fault("cuda-wrong-result", "reset"), after(Result.NOT_CHECKED), Action.STOP),
        (RESET, GpuRecord(stop_because="it was given up"), Action.STOP),
        (Fault("remap-failure", "replace"), GpuRecord(), Action.REPLACE),
        (
            Fault("needs-reboot", "reboot", of_node=True),
            after(*[Result.REPAIRED] * 2, action="reboot"),
            Action.GIVE_UP,
        ),
        (
            Fault("nvlink-down", "reset", only_degrades=True),
            after(Result.REPAIRED, fault="nvlink-down"),
            Action.REST,
        ),
    ],
)
def test_the_next_rung(fault, record, action):
    assert next_step(fault, record, RepairSettings(reboot=True), 1).action is action


@pytest.mark.parametrize(("refused", "action"), [(1, Action.RESET), (2, Action.RESET), (3, Action.REST)])
def test_a_degraded_gpu_that_has_had_a_pod_since_a_refusal_still_gets_its_reset(refused, action):
    record = replace(after(*[Result.REFUSED] * refused, fault=PENDING.code), step=Step.NONE)
    assert next_step(PENDING, record, RepairSettings(), 1).action is action


def test_a_cloud_that_has_failed_to_replace_a_card_is_not_asked_again():
    record = replace(after(Result.FAILED, action="reboot"), replace_because="it keeps failing")
    assert next_step(RESET, record, RepairSettings(handover="gke"), 1).action is Action.WAIT
