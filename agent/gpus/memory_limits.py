"""Has the driver limit each container's GPU memory, on the container's own cgroup.

Only the hard limit is set. A soft limit stays reserved in each ancestor if its cgroup is removed first,
and nothing can make the runtime wait for the agent with that.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from agent.core.log import Log
from agent.core.reconcile import reconcile, until
from agent.daemons.daemon import Daemon
from agent.daemons.mps.protocols import Version3
from agent.gpus.holders import HolderTracker
from agent.gpus.limit_persistence import keep_persistent, persistent_for_limits
from agent.gpus.service import Gpus
from agent.gpus.stored import StoredPod
from agent.host.cgroups import cgroup_of
from agent.host.processes import start_ticks
from agent.host.store import FileFormat, Store
from agent.host.tree import Host
from agent.injection import limit_hook
from agent.injection.hook_program import LIMIT_HOOK
from agent.model import problems
from agent.model.assignments import DRA_DRIVER
from agent.model.devices import Gpu, gpu_node
from agent.model.holders import Allocation
from agent.model.injection import Container
from agent.model.memory_limits import (
    LABEL,
    Amount,
    PodLimit,
    Share,
    amounts_due,
    divide,
    key_of,
    mps_enforces,
    why_not_enforced,
)
from agent.model.mps import host_name
from agent.model.node import Event, Subject, Wish
from agent.model.paths import RUN_DIR, HostPath, under
from agent.nvml.access import Nvml
from agent.nvml.process import NvmlError
from agent.nvml.session import StartError
from agent.state.shared import State

_START_SECONDS = 15
# The hook gives up after 30 s.
_CHANGE_SECONDS = 25
# A reload of the driver loses the limits.
_RECHECK_SECONDS = 30
_LIFT_SECONDS = 0.5

log = Log("memory limits")


class LimitError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class LimitedContainer:
    pid: int
    start_ticks: int
    cgroup: HostPath
    pod: StoredPod
    name: str
    shares: tuple[tuple[str, str, int], ...]
    """Each has an owner, a GPU's UUID and an amount in MiB."""

    @property
    def is_running(self) -> bool:
        return start_ticks(self.pid) == self.start_ticks


_LIMITED = FileFormat(
    under(RUN_DIR, "memory-limits.json"), tuple[LimitedContainer, ...], durable=False, may_bar=False
)
_AMOUNTS = FileFormat(
    under(RUN_DIR, "memory-amounts.json"), tuple[tuple[str, int], ...], durable=False, may_bar=False
)


class MemoryLimiter:
    """Sets a limit before its container starts, keeps it, and clears it when the container ends."""

    def __init__(self, state: State, host: Host, nvml: Nvml, gpus: Gpus, holders: HolderTracker) -> None:
        self._state = state
        self._host = host
        self._nvml = nvml
        self._gpus = gpus
        self._holders = holders
        self._store = Store(host, _LIMITED, state.findings.report)
        self._amounts_store = Store(host, _AMOUNTS, state.findings.report)
        self._amounts: set[tuple[str, int]] = set()
        """Each GPU and amount in MiB that has been a limit since the boot."""
        self._tasks: TaskGroup | None = None
        self._turn = anyio.Lock()
        self._containers: dict[LimitedContainer, dict[str, int]] = {}
        """The limit in force on each GPU, in MiB."""
        self._told: set[tuple[Allocation, str]] = set()

    async def run(self) -> None:
        self._amounts = set(self._amounts_store.load() or ())
        try:
            async with anyio.create_task_group() as self._tasks:
                await self._serve(self._tasks)
        finally:
            self._tasks = None

    async def _serve(self, tasks: TaskGroup) -> None:
        tasks.start_soon(reconcile, self._publish)
        tasks.start_soon(reconcile, self._lift_own)
        await until(lambda: self._state.installed.current.plan.limit_hook)
        self._containers = {each: {} for each in self._store.load() or ()}
        for container in self._containers:
            tasks.start_soon(self._clear_at_exit, container)
        tasks.start_soon(reconcile, self._restore)
        await limit_hook.serve(self._host, lambda container: self._admit(container, tasks))

    async def lift_stale_limits(self, container: Container) -> None:
        """Free a new container from the limit of one that has ended. A slow driver does not hold it back.

        Without `dmem`, the module knows a cgroup by its address in memory, and never hears of its removal.
        So a limit that could not be cleared in time passes to a later cgroup, and to all below that.
        """
        gpus = [gpu for gpu in self._state.inventory.current.gpus if gpu_node(gpu.minor) in container.devices]
        if self._tasks and self._amounts and gpus:
            self._tasks.start_soon(self._lift, container.pid, gpus, lifted := anyio.Event())
            with anyio.move_on_after(_LIFT_SECONDS):
                await lifted.wait()

    async def _lift_own(self) -> None:
        """Free the agent's own container likewise. NVML would give its limit as the size of the GPU."""
        snapshot = self._state.inventory.current
        if self._amounts and snapshot.driver:
            await self._lift("self", snapshot.gpus, anyio.Event())

    async def _lift(self, process: int | str, gpus: Sequence[Gpu], lifted: anyio.Event) -> None:
        if not (cgroup := cgroup_of(self._host, process)):
            lifted.set()
            return
        path = str(self._host.local(cgroup))
        async with self._turn:
            for gpu in gpus:
                if any(it.cgroup == cgroup and gpu.uuid in on for it, on in self._containers.items()):
                    continue
                with suppress(NvmlError):  # it has ended, or its GPU cannot have limits
                    limit, _ = await self._nvml.ask(gpu, "memory_limit", path)
                    if limit and (gpu.uuid, limit >> 20) in self._amounts:  # any other is somebody else's
                        await self._nvml.ask(gpu, "set_memory_limit", path, None)
                        log.info("Lifted the limit of an earlier container", gpu=gpu.index, mib=limit >> 20)
        lifted.set()

    async def _admit(self, container: Container, tasks: TaskGroup) -> str | None:
        """Limit a container that is about to start. Return why that failed, if it did."""
        try:
            new = await self._describe(container)
            if new in self._containers:  # each of its claims brings a hook
                return None
            tasks.start_soon(self._clear_at_exit, new)  # the runtime also ends one that is refused
            try:
                await self._limit(new)
            except StartError:  # NVML is closed while another GPU is reset, or moves to VFIO
                await until(lambda: not self._nvml.is_closed.current, _CHANGE_SECONDS)
                await self._limit(new)
        except (LimitError, NvmlError) as error:
            message = f"Its GPU memory cannot be limited, so the container does not start: {error}."
            log.warning(message, pod=container.pod and f"{container.pod.namespace}/{container.pod.name}")
            if container.pod:
                self._state.events.post(Event("MemoryLimitFailed", message, True, container.pod))
            return message
        return None

    async def _limit(self, new: LimitedContainer) -> None:
        async with self._turn:
            await self._apply([*self._containers, new], {gpu for _, gpu, _ in new.shares})
            self._store.save(tuple(self._containers))

    async def _describe(self, container: Container) -> LimitedContainer:
        state = self._state
        if not await until(lambda: state.assignments.current.by_uuid, _START_SECONDS):
            raise LimitError("the agent has no GPUs yet")
        cgroup, ticks = cgroup_of(self._host, container.pid), start_ticks(container.pid)
        if not (cgroup and ticks and container.pod):
            raise LimitError("it has no cgroup of version 2, or no pod")
        # A claim's hook names its share. That of replicas names none, and the kubelet's records tell.
        hooks = [words for program, *words in container.hooks if program.endswith(LIMIT_HOOK.name)]
        shares = {Share.parse(word) for words in hooks for word in words[1:]}
        if any(len(words) == 1 for words in hooks):
            shares |= await self._shares_of_replicas(container.pod, container.name)
        if not shares:
            raise LimitError("the agent cannot tell its amount any more, and its pod must be made anew")
        pod = StoredPod.of(container.pod)
        return LimitedContainer(container.pid, ticks, cgroup, pod, container.name, tuple(sorted(shares)))

    async def _shares_of_replicas(self, pod: Subject, container: str) -> set[Share]:
        held = [
            each
            for each in (await self._holders.refresh(processes=False)).allocations
            if each.resource != DRA_DRIVER and each.container == container and _is_same(each.pod, pod)
        ]
        if not held:
            raise LimitError("the kubelet has no record of its GPUs")
        owner = f"{pod.uid or pod.name}/{container}"
        return {
            Share(f"{owner}/{it.resource}", uuid, mib)
            for it in held
            for uuid, mib in it.memory_mib or self._limits_by_rule(it)
        }

    def _limits_by_rule(self, allocation: Allocation) -> list[tuple[str, int]]:
        """Return the limits of an allocation for which the kubelet's checkpoint gives none."""
        present = {device.uuid for gpu in self._state.inventory.current.gpus for device in gpu.devices}
        if missing := allocation.devices - present:
            raise LimitError(f"{min(missing)} is no longer on this node")
        return [(due.gpu.uuid, due.mib) for due in self._due(allocation)]

    async def _apply(self, containers: list[LimitedContainer], uuids: set[str]) -> None:
        """Give each container its part of each of its shares on these GPUs. A newcomer goes last."""
        running = [container for container in containers if container.is_running]
        await keep_persistent(self._gpus, uuids, {gpu for it in running for _, gpu, _ in it.shares})
        for uuid in sorted(uuids):
            gpu, wanted = self._gpu(uuid), dict[LimitedContainer, int]()
            for share in {share for it in running for share in it.shares if share[1] == uuid}:
                users = [it for it in running if share in it.shares]
                in_use = [(await self._read(gpu, it))[1] for it in users] if len(users) > 1 else [0]
                for user, part in zip(users, divide(share[2], in_use), strict=True):
                    wanted[user] = wanted.get(user, 0) + part
            if not all(mib for it, mib in wanted.items() if it not in self._containers):
                raise LimitError(f"other containers already use all of its claim's memory on GPU {gpu.index}")
            for container in (it for it in running if it in wanted):
                await self._set(gpu, container, wanted[container])
        self._publish()

    async def _set(self, gpu: Gpu, container: LimitedContainer, mib: int) -> None:
        if (gpu.uuid, mib) not in self._amounts:
            self._amounts.add((gpu.uuid, mib))
            self._amounts_store.save(tuple(sorted(self._amounts)))
        # What is read may be an ancestor's limit, which the container would share with others.
        is_own = self._containers.get(container, {}).get(gpu.uuid) == mib
        try:
            if (await self._read(gpu, container))[0] != mib or not is_own:
                await self._nvml.ask(gpu, "set_memory_limit", self._path(container), mib << 20)
                if (found := (await self._read(gpu, container))[0]) != mib:
                    raise LimitError(f"the driver reads back {found or 'no'} MiB in place of {mib}")
                log.info("Limited a container", pod=container.pod.name, gpu=gpu.index, mib=mib)
        except NvmlError:
            if container.is_running:
                raise
        self._containers.setdefault(container, {})[gpu.uuid] = mib

    async def _read(self, gpu: Gpu, container: LimitedContainer) -> tuple[int | None, int]:
        """Return the container's limit and its use, in MiB."""
        limit, used = await self._nvml.ask(gpu, "memory_limit", self._path(container))
        return None if limit is None else limit >> 20, -(-used >> 20)

    async def _clear_at_exit(self, container: LimitedContainer) -> None:
        await _wait_for_exit(container)
        uuids = {gpu for _, gpu, _ in container.shares}
        async with self._turn:  # or a round that is under way could set the limit again
            for uuid in uuids:
                # The runtime may be faster, and a cgroup that is gone cannot be named.
                with suppress(NvmlError, LimitError):
                    await self._nvml.ask(self._gpu(uuid), "set_memory_limit", self._path(container), None)
            self._containers.pop(container, None)
            self._store.save(tuple(self._containers))
            with suppress(NvmlError, LimitError):  # `_restore` tries again
                await self._apply(list(self._containers), uuids)
        self._publish()

    async def _restore(self) -> float:
        findings = []
        async with self._turn:
            limited = {gpu for container in self._containers for _, gpu, _ in container.shares}
            limited |= persistent_for_limits(self._gpus) & {
                gpu.uuid for gpu in self._state.inventory.current.gpus
            }
            for uuid in sorted(limited) if self._state.inventory.current.driver else ():
                try:
                    await self._apply(list(self._containers), {uuid})
                except StartError:  # as while another GPU is reset
                    return _RECHECK_SECONDS
                except (LimitError, NvmlError) as error:
                    message = f"The memory limits of running containers cannot be checked: {error}."
                    findings.append(problems.MEMORY_LIMIT_LOST.found(message, device=uuid))
        self._state.findings.report("memory limits/lost", findings)
        return _RECHECK_SECONDS

    def _publish(self) -> None:
        """Show each pod's limit, and say where an amount is only counted."""
        state = self._state
        snapshot, installed = state.inventory.current, state.installed.current
        assignments = state.assignments.current.by_uuid
        if not (snapshot.driver and assignments and installed.plan.devices):
            return
        obstacles = {
            gpu: why_not_enforced(
                gpu, installed, assignments[gpu.uuid].resource if gpu.uuid in assignments else ""
            )
            for gpu in snapshot.gpus
        }
        state.wishes.wish("memory-limits", Wish(labels={} if any(obstacles.values()) else {LABEL: "true"}))
        unmet = [
            problems.MEMORY_NOT_ENFORCED.found(
                f"The replicas of GPU {gpu.index} are to have memory limits, but {why}.", device=gpu.uuid
            )
            for gpu, why in obstacles.items()
            if why and any(assignments[it.uuid].limits_memory for it in gpu.devices if it.uuid in assignments)
        ]
        state.findings.report("memory limits", unmet)

        limits = {
            (container.pod.namespace, container.pod.name, container.name, uuid): PodLimit(mib, "driver")
            for container, by_gpu in self._containers.items()
            for uuid, mib in by_gpu.items()
        }
        arguments = {
            name: Daemon(None, self._host, host_name(name)).arguments for name in state.mps.current.up
        }
        told = set()
        for allocation in (each for each in state.holders.current.allocations if each.pod and each.pod.name):
            for due in self._due(allocation):
                by_mps, key = self._mps_enforces(due, arguments), (allocation, due.gpu.uuid)
                limits.setdefault(key_of(*key), PodLimit(due.mib, "mps" if by_mps else "none"))
                if key in self._told:
                    told.add(key)
                elif (why := obstacles[due.gpu]) and by_mps is False:
                    told.add(key)
                    message = (
                        f"Its {due.mib} MiB of GPU {due.gpu.index} are counted, but not enforced: {why}."
                    )
                    if due.daemon:
                        message += " MPS has the limit only in a variable, which the container can change."
                    state.events.post(Event("MemoryNotEnforced", message, warning=True, pod=allocation.pod))
        self._told = told
        state.memory_limits.set(limits)

    def _mps_enforces(self, due: Amount, arguments: Mapping[str, list[str]]) -> bool | None:
        """Return None until the MPS daemon is up, since only its arguments tell whether it has namespaces."""
        if not due.daemon:
            return False
        if not (words := arguments.get(due.daemon)):
            return None
        limits = self._state.mps.current.up[due.daemon]
        return mps_enforces(due, limits, has_namespaces=Version3.options[0] in words)

    def _due(self, allocation: Allocation) -> Iterator[Amount]:
        state = self._state
        claims = list(state.claims.current.by_uid.values()) if allocation.claim else []
        return amounts_due(
            allocation, state.inventory.current.gpus, state.assignments.current.by_uuid, claims
        )

    def _gpu(self, uuid: str) -> Gpu:
        if gpu := next((gpu for gpu in self._state.inventory.current.gpus if gpu.uuid == uuid), None):
            return gpu
        raise LimitError(f"{uuid} is no longer on this node")

    def _path(self, container: LimitedContainer) -> str:
        """Return the cgroup's path inside the agent's pod, where NVML opens it."""
        return str(self._host.local(container.cgroup))


async def _wait_for_exit(container: LimitedContainer) -> None:
    """Wait for the container's process. Its ID may pass to another process or to a thread at any time."""
    try:
        if container.is_running:
            with open(os.pidfd_open(container.pid), "rb") as process:  # noqa: ASYNC230
                if container.is_running:
                    await anyio.wait_readable(process)
    except OSError:
        if container.is_running:
            raise


def _is_same(known: Subject | None, pod: Subject) -> bool:
    """Compare pods, of which one source knows only the name and another only the UID."""
    if known and known.uid and pod.uid:
        return known.uid == pod.uid
    return known is not None and (known.namespace, known.name) == (pod.namespace, pod.name)
