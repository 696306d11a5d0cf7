"""The rules by which faults end."""

import random
from dataclasses import replace

import pytest

from agent.host.boot import DriverLoadId
from agent.plugins.health.counters import Counters
from agent.plugins.health.faults import FLAP_SECONDS, FaultTracker
from agent.plugins.health.reading import Reading
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.stored import StoredFaults
from agent.plugins.health.table import signals_of

GPU, HOLD = "GPU-a", 5
START, RELOADED, REBOOTED = (
    DriverLoadId("boot", "550/1"),
    DriverLoadId("boot", "550/2"),
    DriverLoadId("next", "550/1"),
)
HEALTHY = Reading(recovery_action=0, remap_failure=0)


def tracker_with(*signals, **settings):
    tracker = FaultTracker(StoredFaults(), HealthSettings(**settings).policy)
    tracker.set_load_id(START)
    for signal in signals:
        tracker.add(GPU, GPU, signal, "", 0)
    return tracker


def read(tracker, now, reading=HEALTHY, hold=HOLD):
    signals = signals_of(reading) if reading else {"gpu-hung": ""}
    tracker.observe(GPU, signals, reading, now, hold, first=False)
    tracker.drop_obsolete({GPU}, {GPU}, now)
    return {signal for _, signal in tracker.faults}


@pytest.mark.parametrize(
    ("evidence", "left"),
    [
        (lambda tracker: tracker.record_reset("GPU-b"), {"xid-48", "xid-79", "remap-failure"}),
        (lambda tracker: tracker.set_load_id(DriverLoadId()), {"xid-48", "xid-79", "remap-failure"}),
        (lambda tracker: tracker.record_reset(GPU), {"xid-79", "remap-failure"}),
        (lambda tracker: tracker.record_recovery_action(GPU, 1), {"xid-79", "remap-failure"}),
        (lambda tracker: tracker.set_load_id(RELOADED), {"xid-79", "remap-failure"}),
        (lambda tracker: tracker.set_load_id(REBOOTED), {"remap-failure"}),
    ],
    ids=["other-gpu", "unknown", "marker", "no-longer-asked", "reload", "reboot"],
)
def test_each_fault_ends_only_after_its_remedy_and_the_hold(evidence, left):
    tracker = tracker_with("xid-48", "xid-79", "remap-failure")
    evidence(tracker)
    assert len(read(tracker, 100)) == len(read(tracker, 104)) == 3
    assert read(tracker, 105) == left


@pytest.mark.parametrize("seed", range(20))
def test_time_and_restarts_alone_heal_nothing(seed):
    dice, tracker, now = random.Random(seed), tracker_with("xid-48", "xid-79"), 0
    for _ in range(40):
        now += dice.choice([0, 1, HOLD, 10**6])
        readings = [HEALTHY, Reading(), None, Reading(recovery_action=3), Reading(fabric_state=2)]
        assert read(tracker, now, dice.choice(readings), dice.choice([0, HOLD])) >= {"xid-48", "xid-79"}
        if dice.random() < 0.2:
            tracker = FaultTracker(tracker.to_stored(), HealthSettings().policy)
            tracker.set_load_id(START)


@pytest.mark.parametrize("upset", [None, Reading(fabric_state=2)], ids=["no-answer", "other-fault"])
def test_the_hold_starts_again_when_the_gpu_does_not_look_well(upset):
    tracker = tracker_with("xid-48")
    tracker.set_load_id(RELOADED)
    read(tracker, 0)
    read(tracker, 4, upset)
    assert "xid-48" in read(tracker, 5) & read(tracker, 9)
    assert "xid-48" not in read(tracker, 10)


@pytest.mark.parametrize(
    "evidence",
    [lambda tracker: tracker.record_reset(GPU), lambda tracker: tracker.record_recovery_action(GPU, 1)],
    ids=["reset", "reset-requested"],
)
def test_a_fault_that_comes_again_needs_new_evidence(evidence):
    tracker = tracker_with("xid-48")
    evidence(tracker)
    read(tracker, 1)
    tracker.add(GPU, GPU, "xid-48", "", 2)
    assert read(tracker, 3) == read(tracker, 1000) == {"xid-48"}


def test_a_reading_from_just_before_the_fault_is_no_evidence():
    tracker = tracker_with("xid-48")
    tracker.record_recovery_action(GPU, 1)
    assert read(tracker, 0, hold=0) == {"xid-48"}


def test_a_state_outlasts_a_failed_query_but_not_a_driver_that_lacks_it():
    tracker = tracker_with("needs-reset")
    assert read(tracker, 0, Reading()) == read(tracker, 100, Reading()) == {"needs-reset"}
    tracker.set_load_id(RELOADED)
    read(tracker, 101, Reading())
    assert read(tracker, 106, Reading()) == set()


def test_a_fault_of_an_unknown_module_outlasts_the_first_that_is_seen_but_not_the_next():
    tracker = FaultTracker(StoredFaults(START.boot_id), HealthSettings().policy)
    tracker.add(GPU, GPU, "needs-reset", "", 0)
    for load_id, left in ((START, {"needs-reset"}), (RELOADED, set())):
        tracker.set_load_id(load_id)
        read(tracker, 0, Reading(), hold=0)
        assert read(tracker, 1, Reading(), hold=0) == left


def test_flapping_doubles_the_hold_up_to_an_hour_and_a_quiet_hour_forgives():
    tracker, now = tracker_with(), 0

    def flap(hold):
        nonlocal now
        read(tracker, now, Reading(recovery_action=1), hold)
        read(tracker, now, HEALTHY, hold)
        began, [now] = now, tracker.hold_deadlines(hold)
        assert not read(tracker, now, HEALTHY, hold)
        return now - began

    assert [flap(HOLD) for _ in range(4)] == [5, 10, 20, 40]
    assert flap(1000) == FLAP_SECONDS
    now += FLAP_SECONDS
    assert flap(HOLD) == HOLD


def test_a_device_that_is_gone_is_forgotten_only_once_that_is_certain():
    tracker = tracker_with("xid-79")
    tracker.add("MIG-1", "GPU-b", "xid-95", "", 0)
    tracker.drop_obsolete(set(), set(), 1)
    assert tracker.withdrawn() == {GPU, "MIG-1"}
    tracker.drop_obsolete({"GPU-b"}, {"GPU-b"}, 1)
    assert tracker.withdrawn() == {GPU, "GPU-b"}
    tracker.add("GPU-c", "GPU-c", "remap-failure", "", 0)
    tracker.set_load_id(REBOOTED)
    tracker.drop_obsolete(set(), set(), 1, absent={GPU, "GPU-c"})
    assert tracker.withdrawn() == {"GPU-c"}
    tracker.drop_obsolete(set(), set(), 1)
    assert not tracker.faults


def poll(tracker, idle=(), **by_gpu):
    tracker.begin_poll()
    return tracker.end_poll({f"GPU-{name}": counters for name, counters in by_gpu.items()}, idle)


OLD = Counters("one", energy=10**9, ecc_uncorrected=2)
RESTARTED, KEPT = (
    Counters("two", energy=50, ecc_uncorrected=0),
    Counters("two", energy=10**9 + 5, ecc_uncorrected=0),
)


@pytest.mark.parametrize(
    ("before", "after", "peer", "idle", "is_reset"),
    [
        (OLD, KEPT, KEPT, True, False),
        (OLD, RESTARTED, KEPT, True, True),
        (OLD, RESTARTED, KEPT, False, False),
        (OLD, RESTARTED, RESTARTED, True, False),
        (replace(OLD, persistent=True), replace(RESTARTED, persistent=True), RESTARTED, True, True),
        (replace(OLD, persistent=True), RESTARTED, RESTARTED, True, False),
        (replace(OLD, remap_pending=1), replace(RESTARTED, remap_pending=0), RESTARTED, True, True),
        (OLD, replace(KEPT, client="one"), KEPT, True, False),
        (
            replace(OLD, energy=None, persistent=True),
            replace(KEPT, energy=None, persistent=True),
            KEPT,
            True,
            True,
        ),
    ],
    ids=[
        "released",
        "idle-peer-counts-on",
        "busy-peer",
        "last-client-restarts-all",
        "persistent",
        "daemon-stopped",
        "remapped",
        "counts-cleared",
        "no-energy",
    ],
)
def test_counters_that_fall_show_a_reset_only_if_nothing_else_explains_it(
    before, after, peer, idle, is_reset
):
    tracker = tracker_with("xid-48")
    poll(tracker, a=before, b=OLD)
    tracker = FaultTracker(tracker.to_stored(), HealthSettings().policy)
    assert poll(tracker, {"GPU-b"} if idle else (), a=after, b=peer) == is_reset
    read(tracker, 0)
    assert read(tracker, HOLD) == (set() if is_reset else {"xid-48"})


def test_a_reset_from_before_the_fault_is_no_evidence():
    tracker = tracker_with()
    tracker.begin_poll()
    tracker.add(GPU, GPU, "xid-48", "", 0)
    tracker.end_poll({GPU: OLD}, ())
    assert not poll(tracker, a=replace(RESTARTED, client="one"))


def test_a_fault_that_the_settings_now_excuse_is_dropped():
    assert read(tracker_with("xid-48", "xid-79", "xid-95", ignore="48", warn="79"), 0) == {"xid-95"}
