"""This module runs the campaign, inside the namespaces of a lab node that `node_setup` has prepared."""

import json
import os
import sys
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from math import inf
from pathlib import Path
from random import Random

from tests.chaos import evidence, scenario, self_check
from tests.chaos.churn import await_admissions, churn, create_templates, run_pod
from tests.chaos.clients import LEASES, NAME, UnreachableError
from tests.chaos.faults.driver import reboot
from tests.chaos.faults.upgrade import install_today, upgrade_from_release
from tests.chaos.fleet import Fleet
from tests.chaos.schedule import fault_order
from tests.chaos.world import ViolationError, World

_REWATCH_SECONDS = 150  # The kubelet pauses once before it reconnects, and once before it lists.


def run_campaign(seed, count, only, keep, shared, node=1, nodes=1):
    """Run `count` faults on the node with this number, and return how many failed.

    Their evidence goes into the directory `keep`, and the result into `shared`, which all nodes see.
    """
    world, seconds, failed = World(Fleet(shared, node, nodes)), defaultdict(list), []
    label, cpu, interrupted = f"{NAME:11}" * (nodes > 1), 0, False
    options = f"--seed {seed} --nodes {nodes} --board {scenario.BOARD}" + "".join(
        f" --only {it}" for it in only
    )
    try:
        _begin(world)
        cpu = _cpu_seconds()
        for step, fault in enumerate(islice(fault_order(seed, only, node), count), 1):
            name, began = fault.__name__.replace("_", "-"), time.monotonic()
            violations = _run_step(world, step, fault, seed if node == 1 else f"{seed}/{node}")
            seconds[name].append(time.monotonic() - began)
            print(f"{label}{step:5} {name:28} {seconds[name][-1]:5.1f} s  {'FAILED' if violations else 'ok'}")
            if violations:
                failed.append(f"{name} at step {step} of {NAME}")
                directory = Path(keep, f"seed-{seed}-step-{step}-{NAME}")
                print(evidence.report(world, violations, f"{options} --faults {step}", directory))
                _start_afresh(world, after_upgrade=fault is upgrade_from_release)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        world.fleet.begin(inf)
        faults = sum(map(len, seconds.values()))
        result = {"faults": faults, "failed": failed, "cpu": _cpu_seconds() - cpu, "interrupted": interrupted}
        Path(shared, f"result-{node}").write_text(json.dumps(result))
        _summarise(seconds, failed, world.tally)
    return len(failed)


def _begin(world):
    if world.fleet.is_first:
        create_templates(world)
    world.choose_config(scenario.FIRST_CONFIG)
    world.choose_layout(scenario.FIRST_LAYOUT)
    world.measure_agent()
    if world.fleet.is_first:
        self_check.prove_the_checks(world)
    else:
        # containerd watches the CDI directory from the first GPU container on. That must be the real
        # directory, and not the mount of `fail-cdi-io`, whose end would take the watch away for good.
        world.drain([run_pod(world, scenario.GPU).pod])
    world.meet()


def _run_step(world, step, fault, seed):
    """Return the violations that the step has led to."""
    world.fleet.begin(step)
    try:
        _repair_what_is_due(world)
        churn(world, step, Random(f"{seed}/churn/{step}"))
        fault(world, Random(f"{seed}/fault/{step}"))
        if world.kubelet_backs_off:
            world.kubelet_backs_off = False
            await_admissions(world, _REWATCH_SECONDS)
        world.settle()
    except ViolationError as error:
        return error.sentences
    except Exception:  # A step that cannot be done has failed too, but the others can still run.
        return [f"campaign: {traceback.format_exc()}"]
    return []


def _cpu_seconds():
    """Return the CPU time of all processes that the node has had."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            ticks += sum(map(int, path.read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def _repair_what_is_due(world):
    world.repairs = {what: (left - 1, repair) for what, (left, repair) in world.repairs.items()}
    if due := [what for what, (left, _) in world.repairs.items() if left < 0]:
        world.repair(*due)


def _start_afresh(world, after_upgrade):
    """Repair and reboot the node, so that one failure does not cause the next.

    Raise ViolationError if the node does not settle even then.
    """
    intent = world.intent
    intent.all_withheld = intent.flooded = intent.path_hangs = False
    intent.bars, intent.newer_files, intent.miscomputing, intent.offered_before = {}, {}, set(), None
    intent.repair, intent.passed_through = None, set()
    world.names.clear()
    world.fleet.give_up_step()
    for index in scenario.GPUS:
        world.sim.hang_unbind(index, hangs=False)
    if after_upgrade:
        install_today(world)
    for _ in range(100):
        with suppress(ViolationError, UnreachableError):
            world.drain(world.intent.tenants)
            world.until("the agent", lambda: world.machine.agent)
            break
        time.sleep(0.5)
    world.repairs.pop("xid", None)
    world.repair(*world.repairs)
    world.intent.half_made = {}
    labels = scenario.RELEASE_LABEL, scenario.MIG_PAUSE_LABEL, scenario.VALIDATOR_PAUSE_LABEL
    world.api.label(dict.fromkeys(labels))
    world.pause(False)
    world.exclude()
    world.pass_through()
    world.choose_config(world.intent.config)
    reboot(world, None, wipe=True)
    # The agent has lost its record of them, and in a dry run it looks at no slot.
    for slot in slots.held if (slots := world.observer.slots()) else ():
        world.api.call("PATCH", f"{LEASES}/{slot}", {"spec": {"holderIdentity": None}})
    world.settle()


def _summarise(seconds, failed, tally):
    lines = [f"\n{'FAULT':28} {'TIMES':>5} {'MEAN':>7}"]
    for name, taken in sorted(seconds.items()):
        lines.append(f"{name:28} {len(taken):5} {sum(taken) / len(taken):5.1f} s")
    pods = ", ".join(f"{number} {what}" for what, number in sorted(tally.items()))
    lines.append(f"\n{NAME}: {sum(map(len, seconds.values()))} faults, {len(failed)} failed. {pods}.")
    print("\n".join(lines))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(bool(run_campaign(**json.loads(sys.argv[1]))))
