"""Finds the processes and modules that keep the nvidia module from being unloaded."""

import re
from collections.abc import Iterator

from agent.doctor.facts import Facts, Results, Skipped
from agent.driver.layouts import OPERATOR_CONTAINER_PID, OPERATOR_CONTAINER_READY
from agent.driver.users import DriverUsers, find_users
from agent.model import problems
from agent.model.controls import RELEASE_LABEL
from agent.model.inventory import DriverState
from agent.model.text import counted

MODULE = "/sys/module/nvidia"
# Every tool that unloads the driver unloads these first.
_ITS_OWN = ("nvidia_modeset", "nvidia_uvm", "nvidia_peermem", "nvidia_fs", "nvidia_vgpu_vfio", "gdrdrv")
_SHOWN = 40
_CONTAINER_WAITS = f"{OPERATOR_CONTAINER_PID}: a driver container waits to load its module"


def find_holders(facts: Facts, seconds: float, *, mapped: bool = False) -> DriverUsers:
    return find_users(facts.host, facts.processes, facts.snapshot.cards, seconds, mapped=mapped)


def in_use(facts: Facts, asked: str | None) -> Results:
    """Report the driver's users if it needs to be unloaded. `asked` is the evidence of a request for that."""
    is_loaded = facts.module_version or facts.host.resolve(MODULE)
    reason = is_loaded and (asked or _why_unload(facts))
    if not reason:
        return
    holders = find_holders(facts, 5, mapped=True)
    if reason == _CONTAINER_WAITS and _container_has_loaded(facts, holders):
        return
    if not (holders.complete and facts.processes.pids):
        why = "Not every process could be searched." if facts.processes.pids else "No process can be seen."
        yield Skipped("holders of the driver", why)
    foreign = [module for module in holders.modules if module not in _ITS_OWN]
    references = facts.host.text(f"{MODULE}/refcnt")
    unseen = bool(re.fullmatch("[0-9]{1,9}", references)) and int(references) > len(holders.modules)
    if not (holders.processes or foreign or (unseen and holders.modules)):
        return

    who = [f"{one.name} ({one.pid})" + (f" in pod {one.pod}" if one.pod else "") for one in holders.processes]
    who += [f"module {module}" for module in foreign]
    names = ", ".join(who[:3]) + (f" and {len(who) - 3} more" if who[3:] else "")
    evidence = [reason, *map(str, holders.processes[:_SHOWN])]
    if others := holders.processes[_SHOWN:]:
        evidence.append(f"and {counted(len(others), 'other')}")
    if holders.modules:
        evidence.append(f"{MODULE}/holders: {', '.join(holders.modules)}")
    if references:
        evidence.append(f"{MODULE}/refcnt: {references}")
    fix = f"In this order: {'; '.join(_steps_to_unload(holders, unseen))}."
    if any("agent.nvml.worker" in facts.processes.words(one.pid, "cmdline") for one in holders.processes):
        fix += f" The agent itself lets go when the Node has {RELEASE_LABEL}=true."
    message = f"The driver cannot be unloaded: it is held by {names or 'processes that cannot be seen'}."
    yield problems.DRIVER_IN_USE.found(message, evidence=evidence, fix=fix)


def _container_has_loaded(facts: Facts, holders: DriverUsers) -> bool:
    """Say whether the module is the driver container's own. Its daemons open it before it is ready."""
    pid = facts.host.text(OPERATOR_CONTAINER_PID)
    cgroup = re.fullmatch("[0-9]{1,9}", pid) and facts.processes.text(int(pid), "cgroup")
    return any(one.pod and facts.processes.text(one.pid, "cgroup") == cgroup for one in holders.processes)


def _steps_to_unload(holders: DriverUsers, has_unseen_users: bool) -> Iterator[str]:
    if pods := dict.fromkeys(one.pod for one in holders.processes if one.pod):
        yield f"delete pod {', '.join(pods)}"
    if services := dict.fromkeys(one.service for one in holders.processes if one.service):
        yield f"run `systemctl stop {' '.join(services)}`"
    # systemd, PID 1, keeps a copy of what logind has open, and closes it together with logind.
    if pids := [str(one.pid) for one in holders.processes if not (one.pod or one.service or one.pid == 1)]:
        yield f"run `kill {' '.join(pids)}`"
    if has_unseen_users and not holders.processes:
        yield "find the holders as root, with `fuser -v /dev/nvidia*`"
    yield f"run `rmmod {' '.join((*holders.modules, 'nvidia'))}`"


def _why_unload(facts: Facts) -> str | None:
    """Return the host's evidence that the driver needs to be unloaded, if it has any."""
    if facts.snapshot.is_upgrading:  # the upgrade names the holders, and the driver's own pod is none
        return None
    if facts.snapshot.state is DriverState.RELEASED:
        return "The agent was asked to let go of the driver, and has"
    if facts.snapshot.state is DriverState.RELEASING:  # its own worker is still among the holders
        return None
    if facts.core_found(problems.VERSION_MISMATCH):
        return "The loaded module must make way for the installed version"
    if not facts.host.resolve(OPERATOR_CONTAINER_READY):
        for pid in facts.processes.named("driver-manager"):
            return f"/proc/{pid}: the GPU Operator's driver-manager is clearing the node"
        if facts.core_found(problems.DRIVER_INSTALLING) and facts.host.resolve(OPERATOR_CONTAINER_PID):
            return _CONTAINER_WAITS
    return None
