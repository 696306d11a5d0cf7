"""The faults. Each gets the world and its own random numbers, and returns once the harm is done.

Some harm lasts for a few more faults, so that they overlap. A fault removes only the pods that it cannot
leave in peace, as an operator would: all the others are bystanders.
"""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from agent.sim.store import Store
from tests.chaos import scenario
from tests.chaos.churn import admit
from tests.chaos.clients import KUBELET, NODE, PODS, allocatable_ids
from tests.chaos.intent import Tenant
from tests.chaos.invariants import in_the_way, is_half_made, layout_of, socket_of, to_change
from tests.chaos.scenario import CONFIGS, GPU, LAYOUTS, MIG, MIG_CALLS, PARTITION, STATE_DIRECTORY
from tests.chaos.sight import CDI
from tests.chaos.world import ViolationError
from tests.e2e.harness.release import NAMESPACE
from tests.e2e.harness.shell import run

GPUS = range(len(scenario.MODELS))
_MIG_PLUGIN = "nvidia.com/gpu.deploy.mig-manager"


def _lasting(world, random, what, repair):
    world.repairs[what] = (random.randint(1, 4), repair)


def _another(random, choices, current):
    return random.choice([each for each in choices if each != current])


def _well_gpu(world, random):
    return random.choice([index for index in GPUS if index not in world.intent.broken])


# Processes


def kill_agent(world, random):
    world.crash_agent()


def replace_agent(world, random):
    """As a rollout does. The MPS daemons end with the pod."""
    world.drain(world.mps_clients())
    agent = world.machine.agent
    world.intent.killed |= {container.pid for container in world.machine.ours}
    world.api.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}/pods/{agent.pod}")
    world.await_new_agent(agent)


def kill_worker(world, random):
    def workers():
        return set(world.sim.clients()) - world.machine.mps_daemons.keys()

    world.until("a worker", workers)
    for pid in (old := workers()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    world.until("a new worker", lambda: workers() - old)


def restart_kubelet(world, random):
    # A new kubelet can take a container's ended attempt for the running one. It then admits the pod anew, and
    # ends it unless the plugin has registered by then.
    world.drain(pod["metadata"]["name"] for pod in world.api.items(PODS) if _has_restarted(pod))
    with world.without("kubelet"):
        pass


def _has_restarted(pod):
    statuses = [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
    return any(status["restartCount"] for status in statuses)


def restart_apiserver(world, random):
    """With an Xid during the outage, which the Node must show afterwards."""
    world.mend("xid")
    with world.without("apiserver"):
        fatal_xid(world, random)


def delete_sockets(world, random):
    world.mend("pause")

    def all_there():
        paths = [KUBELET / "device-plugins" / socket_of(resource) for resource in allocatable_ids()]
        return paths and all(path.exists() for path in paths)

    world.until("the sockets", all_there)
    for path in KUBELET.glob("device-plugins/gpu-node-agent-*.sock"):
        path.unlink(missing_ok=True)
    world.until("new sockets", all_there)


def kill_sandbox(world, random):
    """Of a pod that a handover is waiting for. For a moment nothing of it runs, but it keeps its GPU."""
    intent = world.intent
    world.mend("pause", "exclusion", "config", "xid")
    world.choose_config(scenario.FIRST_CONFIG)
    world.drain([*world.asking_for(GPU), *(each.pod for each in world.machine.holders(0))])
    world.settle()
    admit(world, tenant := Tenant(f"pod-{len(intent.tenants)}-init", GPU, "init"))
    world.until("the pod", lambda: world.containers_of(tenant.name))
    [container] = world.containers_of(tenant.name)
    others = [name for name in CONFIGS if scenario.resource_of(name, container.shares[0].gpu) != GPU]
    world.choose_config(random.choice(others or list(CONFIGS)))
    world.settle()
    intent.killed.add(container.pid)
    world.kill(next(each for each in world.eyes.sandboxes() if each.pod == tenant.name))
    world.until("the pod's next start", lambda: world.containers_of(tenant.name) not in ([], [container]))


# The driver and the GPUs


def _before_a_new_module(world):
    """It ends every MIG instance and MPS daemon, and does for each GPU what a reset does."""
    world.drain([*world.asking_for(MIG, PARTITION), *world.mps_clients()])
    world.repairs.pop("xid", None)
    world.intent.broken &= world.intent.unreadable


def swap_driver(world, random):
    """Under the agent's feet, as when a driver container is replaced."""
    _before_a_new_module(world)
    world.sim.install_driver(_another(random, scenario.DRIVERS, world.machine.driver))


def upgrade_driver(world, random):
    _before_a_new_module(world)
    world.api.label({"gpu-node-agent/release-driver": "true"})
    world.until("the release", lambda: _labels(world).get("gpu-node-agent/driver") == "released")
    if holders := world.sim.clients():
        raise ViolationError([f"no_leak: the driver is called released, but {holders} hold it"])
    world.sim.unload_module()
    world.sim.install_driver(_another(random, scenario.DRIVERS, world.machine.driver))
    world.api.label({"gpu-node-agent/release-driver": None})


def harmless_xid(world, random):
    world.sim.xid(_well_gpu(world, random), random.choice([13, 31, 43, 94]), count=random.choice([1, 500]))


def fatal_xid(world, random):
    world.mend("xid")
    index, code, via = (
        _well_gpu(world, random),
        random.choice([48, 62, 95, 119]),
        random.choice(["both", "log"]),
    )
    world.intent.broken.add(index)
    world.sim.xid(index, code, via=via)

    def reset():
        # With no hold, the GPU can be well again a moment before its instances are seen to be gone.
        split = bool(world.look().gpus[index].mig)
        waiting = [name for name in world.asking_for(MIG) if split and not world.containers_of(name)]
        world.drain([*waiting, *(container.pod for container in world.machine.holders(index))])
        world.sim.reset_gpu(index)
        world.intent.broken.remove(index)
        if split:
            world.settle()

    _lasting(world, random, "xid", reset)


def hang_gpu(world, random):
    _stop_answering(world, random, world.sim.hang)


def crash_nvml(world, random):
    _stop_answering(world, random, world.sim.crash)


def _stop_answering(world, random, strike):
    intent, index = world.intent, _well_gpu(world, random)
    intent.broken.add(index)
    intent.unreadable.add(index)
    intent.layout_may_fail = True
    strike(index)
    world.settle()
    _end_nvml_faults()
    intent.broken.remove(index)
    intent.unreadable.remove(index)


def lose_gpu(world, random):
    """Until the next reboot."""
    index = _well_gpu(world, random)
    world.intent.broken.add(index)
    world.intent.unreadable.add(index)
    world.intent.layout_may_fail = True
    world.sim.lose_gpu(index)


def reboot(world, random, *, wipe=False):
    """Every container ends, and /run is emptied. The kubelet's and the agent's directories stay."""
    agent = world.machine.agent
    with world.without("kubelet"):
        # Once more, for a container that the runtime was just starting.
        while running := [*(seen := world.eyes.machine()).workloads, *seen.ours, *world.eyes.sandboxes()]:
            for container in running:
                world.kill(container)
        world.sim.reboot()
        shutil.rmtree("/run/gpu-node-agent")
        for path in (*CDI.iterdir(), *(Path(STATE_DIRECTORY).rglob("*.json") if wipe else ())):
            path.unlink()
        world.repairs.pop("xid", None)
        world.intent.broken.clear()
        world.intent.unreadable.clear()
    world.await_new_agent(agent)


def _end_nvml_faults():
    """Unlike `clear_faults`, this heals no GPU."""
    with Store(Path("/")).edit() as state:
        state.faults.clear()
        state.mig_faults.clear()


# Configs


def change_config(world, random):
    """Half the time the holders stay, and the handover goes on through later faults."""
    world.choose_config(config := _another(random, CONFIGS, before := world.intent.config))
    if random.random() < 0.5:
        world.dismiss(
            container.pod
            for container in world.machine.workloads
            if scenario.resource_of(config, index := container.shares[0].gpu)
            != scenario.resource_of(before, index)
        )


def bad_config(world, random):
    world.api.label({scenario.CONFIG_LABEL: random.choice([scenario.BAD_CONFIG, "no-such-config"])})
    world.until("the refusal", lambda: "gpu-node-agent/config-refused" in _metadata(world)["annotations"])
    _lasting(world, random, "config", lambda: world.choose_config(world.intent.config))


def exclude_gpu(world, random):
    def exclude(*indices):
        world.intent.excluded = set(indices)
        uuids = ",".join(world.machine.gpus[index].uuid for index in indices)
        world.api.annotate({"gpu-node-agent/exclude": uuids or None})

    exclude(random.choice(GPUS))
    _lasting(world, random, "exclusion", exclude)


def pause_plugin(world, random):
    def pause(paused=False):
        world.intent.paused = paused
        world.api.label({"nvidia.com/gpu.deploy.device-plugin": "false" if paused else None})

    pause(True)
    _lasting(world, random, "pause", pause)


# MIG


def change_layout(world, random):
    world.choose_layout(layout := _another(random, LAYOUTS, world.intent.layout))
    if random.random() < 0.6:
        world.dismiss(in_the_way(world.machine, layout))


def _prepare_change(world, random):
    """A layout that the GPUs lack, with nothing but pods in its way."""
    world.mend("state", "config")
    if 2 in CONFIGS[world.intent.config].mps:
        world.choose_config(scenario.FIRST_CONFIG)
    if world.intent.layout_may_fail:
        world.choose_layout(_another(random, LAYOUTS, world.intent.layout))
    _push_through(world, "the present layout", lambda: _has_layout(world))
    world.settle()  # or a claim's instance would meet the failure that is meant for the change
    return _another(random, LAYOUTS, world.intent.layout)


def _push_through(world, what, is_so):
    def pushed():
        reason = _metadata(world)["annotations"].get("gpu-node-agent/mig-reason", "")
        world.dismiss(name for name in world.intent.tenants if name in reason)
        world.dismiss(each.pod for each in world.machine.holders(2) if "MPS" in reason)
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
    world.intent.layout_may_fail = True
    if (after := [layout_of(world.look().gpus[index]) for index in LAYOUTS[layout]]) != before:
        raise ViolationError([f"no_leak: the rollback left {after}, not {before}"])


def kill_in_mig_change(world, random):
    """Half the time the MIG plugin is paused when the agent comes back."""
    layout = _prepare_change(world, random)
    changing, paused = _staying(world, layout), random.random() < 0.5
    world.sim.hang_mig_call(random.randint(1, MIG_CALLS), after=random.random() < 0.5)
    world.choose_layout(layout)
    _push_through(world, "the step that hangs", world.sim.mig_call_hung)
    world.kill(agent := world.machine.agent)
    if paused:
        world.api.label({_MIG_PLUGIN: "false"})
    world.await_new_agent(agent)
    if paused:
        world.intent.half_made = changing
        world.settle()
        world.intent.half_made = {}
        world.api.label({_MIG_PLUGIN: None})
    _end_nvml_faults()


def stick_rollback(world, random):
    """Every step fails from some point on. Then the driver recovers, and another layout takes over."""
    layout = _prepare_change(world, random)
    world.intent.half_made = _staying(world, layout)
    world.sim.fail_mig_call(random.randint(2, MIG_CALLS), onwards=True)
    world.choose_layout(layout)
    _push_through(world, "the rollback to fail", lambda: _says(world, "failed", "The rollback failed too"))
    world.settle()
    world.choose_layout(_another(random, LAYOUTS, layout))
    _end_nvml_faults()
    # That layout decides the stuck GPUs now, so they stay half made for as long as it waits for a pod.
    _push_through(world, "no GPU to be half made", lambda: not any(map(is_half_made, world.machine.gpus)))
    world.intent.half_made = {}
    world.intent.layout_may_fail = True  # if it began before the driver recovered


# The state directory


def fill_state_directory(world, random):
    world.mend("state")
    filler = Path(STATE_DIRECTORY, "filler")
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(65536))
    _unwritable(world, random, filler.unlink)


def freeze_state_directory(world, random):
    def remount(mode):
        with suppress(AssertionError):  # a file is open for writing
            return run("mount", "-o", f"remount,{mode}", STATE_DIRECTORY) == ""

    world.mend("state")
    world.until("a read-only directory", lambda: remount("ro"))
    # As after a disk error, it is the file system and not the mount. A new container would keep that flag.
    remount("bind,rw")
    _unwritable(world, random, lambda: remount("rw"))


def _unwritable(world, random, undo):
    def repair():
        undo()
        world.intent.unwritable = False

    world.intent.unwritable = world.intent.layout_may_fail = True
    _lasting(world, random, "state", repair)


DAMAGE = (
    lambda content: content[: len(content) // 2],
    lambda content: bytes(len(content)),
    lambda content: b"",
    lambda content: b'{"version": 1, "data": 7}',
    lambda content: content.replace(b'"version": 1', b'"version": 99', 1),
)


def damage_state_files(world, random):
    """They are read at a start, so the agent is killed too."""
    world.mend("state", "config")
    world.kill(agent := world.machine.agent)
    world.until("the agent to end", lambda: not agent.runs)
    for old in Path(STATE_DIRECTORY).rglob("*.damaged-*"):
        old.unlink()
    files = sorted(Path(STATE_DIRECTORY).rglob("*.json"))
    for path in random.sample(files, random.choice([1, 2, len(files)])):
        path.write_bytes(random.choice(DAMAGE)(path.read_bytes()))
    world.await_new_agent(agent)


def _metadata(world):
    return world.api.call("GET", NODE)["metadata"]


def _labels(world):
    return _metadata(world)["labels"]


def _says(world, state, words):
    metadata = _metadata(world)
    reason = metadata["annotations"].get("gpu-node-agent/mig-reason", "")
    return metadata["labels"].get(f"{scenario.LAYOUT_LABEL}.state") == state and words in reason
