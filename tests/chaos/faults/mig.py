"""These faults change the MIG layout, and make such changes fail."""

from tests.chaos import scenario
from tests.chaos.churn import admit
from tests.chaos.faults.common import another, end_nvml_faults
from tests.chaos.intent import Tenant
from tests.chaos.invariants.layouts import in_the_way, is_half_made, layout_of, to_change
from tests.chaos.scenario import CONFIGS, GPU, LAYOUTS, MIG_CALLS, MIG_PAUSE_LABEL
from tests.chaos.world import ViolationError


def change_layout(world, random):
    world.choose_layout(layout := another(random, LAYOUTS, world.intent.layout))
    if random.random() < 0.6:
        world.delete_pods(in_the_way(world.machine, layout))


def unset_mig_strategy(world, random):
    """Unset the MIG strategy while MIG is on, and add a pod that would take that GPU whole."""
    world.repair("config")
    world.choose_config("no-strategy")
    if world.intent.layout == "whole":
        world.choose_layout(another(random, LAYOUTS, "whole"))
        world.delete_pods(in_the_way(world.machine, world.intent.layout))
    admit(world, Tenant(world.new_name("whole"), GPU))


def _prepare_change(world, random):
    """Return a layout that the GPUs do not have, after making sure that only pods can block it."""
    world.repair("state", "config")
    _push_through(world, "the present layout", lambda: _has_layout(world))
    world.settle()  # Otherwise a claim's instance could hit the failure that is meant for the change.
    return another(random, LAYOUTS, world.intent.layout)


def _push_through(world, what, is_so):
    """Wait for a condition, and meanwhile delete the pods that the MIG change says it waits for."""

    def pushed():
        reason = world.metadata()["annotations"].get("gpu-node-agent/mig-reason", "")
        world.delete_pods(name for name in world.intent.tenants if name in reason)
        return is_so()

    world.until(what, pushed)


def _staying(world, layout):
    return {
        index: {each.uuid for each in world.machine.gpus[index].mig or () if each.profile in (wanted or ())}
        for index, wanted in LAYOUTS[layout].items()
        if index in to_change(world.machine, layout)
    }


def _has_layout(world):
    return _says(world, "success", world.intent.layout) and not to_change(world.machine, world.intent.layout)


def _is_rolled_back(world):
    return _says(world, "failed", "The former layout is back")


def fail_mig_step(world, random):
    layout = _prepare_change(world, random)
    former = world.intent.layout
    before = [layout_of(world.machine.gpus[index]) for index in LAYOUTS[layout]]
    earlier, nth = len(world.sim.mig_calls()), random.randint(1, MIG_CALLS)
    world.sim.fail_mig_call(nth)
    world.choose_layout(layout)
    _push_through(world, "the rollback", lambda: _is_rolled_back(world) or _has_layout(world))
    if not _is_rolled_back(world):
        calls = world.sim.mig_calls()[earlier:]
        if len(calls) < nth or calls[nth - 1].gpu not in CONFIGS[world.intent.config].dra:
            raise ViolationError(
                [f"agreement: the change succeeded, though call {nth} of {calls} was to fail"]
            )
        world.tally["MIG failures that met a claim"] += 1
        return
    if (after := [layout_of(world.look().gpus[index]) for index in LAYOUTS[layout]]) != before:
        raise ViolationError([f"no_leak: the rollback left {after}, not {before}"])
    world.choose_layout(former)  # The agent's next try would be up to a minute away.


def kill_in_mig_change(world, random):
    """Kill the agent during a MIG change. Half the time the MIG plugin is paused when the agent returns."""
    layout = _prepare_change(world, random)
    changing, paused = _staying(world, layout), random.random() < 0.5
    world.sim.hang_mig_call(random.randint(1, MIG_CALLS), after=random.random() < 0.5)
    world.choose_layout(layout)
    _push_through(world, "the step that hangs", world.sim.mig_call_hung)
    world.kill(agent := world.machine.agent)
    if paused:
        world.api.label({MIG_PAUSE_LABEL: "false"})
    world.await_new_agent(agent)
    if paused:
        world.intent.half_made = changing
        world.settle()
        world.intent.half_made = {}
        world.api.label({MIG_PAUSE_LABEL: None})
    end_nvml_faults()


def stick_rollback(world, random):
    """Make every step fail from some point on. Then let the driver recover, and choose another layout."""
    # One that is scheduled late would need a new instance, which the driver is about to refuse.
    world.drain([pod for pod in world.asking_for(scenario.PARTITION) if not world.containers_of(pod)])
    layout = _prepare_change(world, random)
    world.intent.half_made = _staying(world, layout)
    world.sim.fail_mig_call(random.randint(2, MIG_CALLS), onwards=True)
    world.choose_layout(layout)
    _push_through(world, "the rollback to fail", lambda: _says(world, "failed", "The rollback failed too"))
    world.settle()
    world.choose_layout(another(random, LAYOUTS, layout))
    end_nvml_faults()
    # That layout decides the stuck GPUs now, so they stay half made for as long as it waits for a pod.
    _push_through(world, "no GPU to be half made", lambda: not any(map(is_half_made, world.machine.gpus)))
    world.intent.half_made = {}
    if _says(world, "failed", ""):  # It has begun before the driver recovered.
        world.choose_layout(layout)


def _says(world, state, words):
    metadata = world.metadata()
    reason = metadata["annotations"].get("gpu-node-agent/mig-reason", "")
    return metadata["labels"].get(f"{scenario.LAYOUT_LABEL}.state") == state and words in reason
