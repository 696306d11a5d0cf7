"""In these faults, the driver changes or a GPU breaks."""

import os
import shutil
from pathlib import Path

from tests.chaos import scenario
from tests.chaos.churn import admit
from tests.chaos.faults.common import another, end_nvml_faults, lasting, well_gpu
from tests.chaos.intent import Bar, Tenant
from tests.chaos.observer import CDI
from tests.chaos.scenario import (
    CONFIGS,
    GPUS,
    MODELS,
    RELEASE_LABEL,
    STATE_DIRECTORY,
    VALIDATOR_PAUSE_LABEL,
)
from tests.chaos.world import ViolationError
from tests.e2e.harness.shell import run


def _before_a_new_module(world):
    """Prepare for a new module, which ends every MIG instance and MPS daemon and resets each GPU."""
    world.drain(world.needing_the_module())
    world.repairs.pop("xid", None)
    world.intent.broken &= world.intent.unreadable


def swap_driver(world, random, versions=scenario.DRIVERS):
    """Replace the driver without telling the agent, as when a driver container is replaced."""
    _before_a_new_module(world)
    world.sim.install_driver(another(random, versions, world.machine.driver))


def release_driver(world):
    world.api.label({RELEASE_LABEL: "true"})
    world.until("the release", lambda: world.metadata()["labels"].get("gpu-node-agent/driver") == "released")
    if holders := world.sim.clients():
        raise ViolationError([f"no_leak: the driver is called released, but {holders} hold it"])


def upgrade_driver(world, random):
    _before_a_new_module(world)
    release_driver(world)
    world.sim.unload_module()
    world.sim.install_driver(another(random, scenario.DRIVERS, world.machine.driver))
    world.api.label({RELEASE_LABEL: None})


def harmless_xid(world, random):
    world.sim.xid(well_gpu(world, random), random.choice([13, 31, 43, 94]), count=random.choice([1, 500]))


def fatal_xid(world, random):
    world.repair("xid")
    index, code = well_gpu(world, random), random.choice([48, 62, 95, 119])
    break_until_reset(world, random, index, code, via=random.choice(["both", "log"]))


def break_until_reset(world, random, index, code, **how):
    world.intent.broken.add(index)
    world.sim.xid(index, code, **how)

    def reset():
        world.drain(container.pod for container in world.look().holders(index))
        world.sim.reset_gpu(index, marker=True)
        world.intent.broken.remove(index)

    lasting(world, random, "xid", reset)


def hang_gpu(world, random):
    _stop_answering(world, random, world.sim.hang)


def crash_nvml(world, random):
    _stop_answering(world, random, world.sim.crash)


def _stop_answering(world, random, strike):
    intent, index = world.intent, well_gpu(world, random)
    intent.broken.add(index)
    intent.unreadable.add(index)
    strike(index)
    world.settle()
    end_nvml_faults()
    intent.broken.remove(index)
    intent.unreadable.remove(index)


def lose_gpu(world, random):
    """Make a GPU fall off the bus until the next reboot."""
    index = well_gpu(world, random)
    world.intent.broken.add(index)
    world.intent.unreadable.add(index)
    world.sim.lose_gpu(index)


def hide_gpu(world, random):
    """Hide a GPU from NVML until the next reboot.

    NVML renumbers the others, which the configs name by index.
    """
    intent, index = world.intent, random.choice([0, 1])
    world.repair("xid", "exclusion")
    world.exclude(random.choice(GPUS[index + 1 : -1]), by_index=True)
    world.settle()
    intent.broken.add(index)
    intent.unreadable.add(index)
    world.sim.hide_gpu(index)
    world.settle()
    world.crash_agent()
    world.settle()
    lasting(world, random, "exclusion", world.exclude)


def renumber_gpus(world, random):
    """Boot with two cards in each other's slots, and then with both back. NVML's indices and minors follow.

    The configs and an exclusion name GPUs by index, and each pod must get its own GPU again.
    """
    pair = random.sample([index for index in GPUS if MODELS[index] == "h100"], 2)
    world.repair("state", "exclusion")
    world.exclude(pair[0], by_index=True)
    world.settle()
    for _ in range(2):
        had = _gpus_by_pod(world)
        reboot(world, random, swap=pair)
        world.settle()
        if moved := [pod for pod, gpu in _gpus_by_pod(world).items() if had.get(pod, gpu) != gpu]:
            raise ViolationError([f"names_stay: {moved} have another GPU than before the reboot"])
    world.exclude()


def _gpus_by_pod(world):
    return {container.pod: container.shares[0].gpu for container in world.machine.workloads}


def miscompute(world, random):
    """Boot with a GPU that computes wrongly and a pod that wants it, then boot again with no validator."""
    intent = world.intent
    world.repair("state", "config", "exclusion", "pause")
    world.drain(intent.tenants)
    world.settle()
    # A slice outlasts a reboot, so a claim could be bound to the GPU before any agent runs.
    index = random.choice([each for each in (0, 1, 4) if each not in CONFIGS[intent.config].dra])
    with world.without("kubelet"):
        intent.miscomputing.add(index)
        intent.bars[index] = Bar()
        agent = power_cycle(world)
    world.await_new_agent(agent)
    admit(world, tenant := Tenant(world.new_name("eager"), scenario.resource_of(intent.config, index)))
    world.settle()
    world.api.label({VALIDATOR_PAUSE_LABEL: "false"})
    world.await_logged("validator is paused")
    world.drain([tenant.name])
    world.settle()
    reboot(world, random)
    world.settle()
    end_nvml_faults()
    intent.miscomputing.clear()
    world.api.label({VALIDATOR_PAUSE_LABEL: None})


def reboot(world, random, *, wipe=False, swap=()):
    """End every container and empty /run. The kubelet's and the agent's directories stay."""
    with world.without("kubelet"):
        agent = power_cycle(world, wipe, swap)
    world.await_new_agent(agent)


def power_cycle(world, wipe=False, swap=()):
    """Kill every container and reboot the simulator, and return the agent's container that was killed."""
    agent = world.machine.agent
    # Repeat, in case the runtime was just starting a container.
    while running := [
        *(seen := world.observer.machine()).containers,
        *seen.ours,
        *world.observer.sandboxes(),
    ]:
        for container in running:
            world.kill(container)
    world.sim.reboot()
    # With its files, the agent loses the indices that the configs go by. So the cards go back first.
    if swap := [gpu.index for gpu in world.sim.gpus if gpu.place != gpu.index] if wipe else swap:
        world.sim.swap_gpus(*swap)
    # A reboot would also take the daemons' file systems away.
    for daemon in filter(os.path.ismount, Path("/run/gpu-node-agent/daemons").glob("*/*")):
        run("umount", "--lazy", daemon)
    shutil.rmtree("/run/gpu-node-agent")
    for path in (*CDI.iterdir(), *(Path(STATE_DIRECTORY).rglob("*.json*") if wipe else ())):
        path.unlink()
    if wipe:
        world.intent.newer_files.clear()
    for index in world.intent.miscomputing:
        world.sim.miscompute(index)
    world.repairs.pop("xid", None)
    world.intent.broken.clear()
    world.intent.unreadable.clear()
    return agent
