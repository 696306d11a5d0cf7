"""Sets the compute mode of GPUs with MPS, and says which daemons should run for which clients."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import anyio
from anyio.abc import TaskGroup
from pydantic import Field

from agent.core.reconcile import Cell, reconcile, untracked
from agent.daemons.daemon import Daemon, DaemonError, DriverFiles, daemons_on_host
from agent.daemons.mps.daemon import Goal, MpsDaemon
from agent.daemons.mps.stored import DAEMON_LIST, StoredDaemons, StoredLimits
from agent.gpus.change import Change, ChangeError, GpuControl
from agent.gpus.holders import HolderTracker
from agent.gpus.journal import JournalEntry
from agent.gpus.service import Gpus
from agent.host.store import Store
from agent.host.tree import Host
from agent.model import problems
from agent.model.assignments import DRA_DRIVER, Assignment, Sharing
from agent.model.claims import Claim
from agent.model.devices import Gpu
from agent.model.findings import GpuApi
from agent.model.holders import Allocation
from agent.model.inventory import DriverState, Snapshot
from agent.model.mps import (
    HOST_NAME_PREFIX,
    Limits,
    MpsState,
    client_name,
    daemon_limits,
    devices_of,
    host_name,
    share,
)
from agent.model.node import Event, Subject
from agent.nvml.access import Nvml
from agent.nvml.process import NvmlError
from agent.nvml.session import blames_no_gpu
from agent.state.offers import all_devices
from agent.state.shared import State

_OWNER = "mps"
_DEFAULT, _EXCLUSIVE_PROCESS = 0, 3
_VOLTA = (7, 0)
_POLL_SECONDS = 0.1
_MODE_RECHECK_SECONDS = 10
# The CUDA check cannot run in exclusive mode either, so MPS waits until a GPU has passed.
_NOT_OURS = (
    problems.HANDOVER,
    problems.EXCLUDED,
    problems.CUDA_FAILED,
    problems.CUDA_WRONG_RESULT,
    problems.GPU_CHECKING,
)


@dataclass(frozen=True)
class ExclusiveMode(Change):
    """Sets the compute mode to exclusive, so that no process gets round the daemon."""

    kind = "compute-mode"
    lost_at = "reload"

    before: Annotated[int, Field(ge=_DEFAULT, le=_EXCLUSIVE_PROCESS)]

    async def apply(self, control: GpuControl) -> None:
        await control.ask("set_compute_mode", _EXCLUSIVE_PROCESS)

    async def undo(self, control: GpuControl) -> None:
        if await control.ask("compute_mode") == _EXCLUSIVE_PROCESS:
            await control.ask("set_compute_mode", self.before)


class MpsManager:
    """Keeps a daemon for each GPU that is shared by MPS and for each claim that asks for one."""

    def __init__(self, state: State, host: Host, nvml: Nvml, gpus: Gpus, holders: HolderTracker) -> None:
        self._state = state
        self._host = host
        self._nvml = nvml
        self._gpus = gpus
        self._holders = holders
        self._list = Store(host, DAEMON_LIST, state.findings.report)
        self._daemons = Cell[dict[str, MpsDaemon]]({})
        self._next_mode_check: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._accounted_for: set[str] = set()
        # Most claims have no daemon. A step for each of those would delay the kubelet's answer.
        self._claimed = Cell(self._claims_with_daemons())
        state.claims.feeds(lambda: self._claimed.set(self._claims_with_daemons()))
        # This is said before any task runs, or a driver that is to be released at once would seem free.
        state.mps.set(MpsState(daemons=len(daemons_on_host(host, HOST_NAME_PREFIX))))

    @property
    def _exclusive(self) -> dict[str, JournalEntry[ExclusiveMode]]:
        return {entry.gpu: entry for entry in self._gpus.journal.entries(ExclusiveMode)}

    def _with_our_mode(self, gpus: tuple[Gpu, ...]) -> set[str]:
        """Leave out a GPU on which somebody has turned MIG on. Its mode can be restored only afterwards."""
        return {gpu.uuid for gpu in gpus if not gpu.mig_enabled} & self._exclusive.keys()

    async def run(self) -> None:
        stored = (self._list.load() or StoredDaemons()).daemons
        # Where the journal is lost, the exclusive mode is still our doing, and nothing to go back to.
        for uuid in devices_of(stored) - self._exclusive.keys():
            if uuid.startswith("GPU-"):
                self._gpus.journal.adopt(uuid, ExclusiveMode(_DEFAULT), _OWNER)
        if daemons_on_host(self._host, HOST_NAME_PREFIX):
            await self._holders.refresh(processes=False)  # or their clients would seem to have gone
        async with anyio.create_task_group() as tasks:
            self._daemons.set({})
            for name, limits in stored.items():
                self._add(tasks, name, limits.restore())
            await reconcile(partial(self._step, tasks))

    async def _step(self, tasks: TaskGroup) -> float | None:
        snapshot, daemons = self._state.inventory.current, self._daemons.current
        if snapshot.driver:
            running = (name for name, daemon in daemons.items() if daemon.is_running)
            await self._drop_lapsed_modes(snapshot.gpus, devices_of(running))
        shared = self._shared()
        with untracked():  # a reservation that begins during this step must not find these GPUs free
            earlier = self._state.mps.current
            self._state.mps.set(replace(earlier, involved=earlier.involved.union(shared)))
        wanted = self._wanted(snapshot.gpus, shared)
        if snapshot.driver and self._state.assignments.current.by_uuid:
            await self._set_modes(snapshot.gpus, devices_of(wanted), devices_of(daemons))
            # A GPU whose mode has failed only later keeps its daemon, for the sake of its clients.
            unset = {gpu.uuid for gpu in snapshot.gpus} - self._exclusive.keys()
            runnable = {name: limits for name, limits in wanted.items() if not devices_of([name]) & unset}
            await self._keep(tasks, runnable, DriverFiles.of(snapshot, snapshot.driver))
        elif snapshot.state not in (DriverState.STARTING, DriverState.READY):
            self._next_mode_check = {}
            await self._keep(tasks, {name: daemon.limits for name, daemon in daemons.items()}, None)
        # Otherwise the agent is just starting, and the daemons must not notice.

        self._publish(snapshot, shared, wanted)
        involved = devices_of(wanted) | self._with_our_mode(snapshot.gpus)
        if not (snapshot.driver and involved):
            return None
        return _POLL_SECONDS if self._is_locked(involved) else _MODE_RECHECK_SECONDS

    async def _keep(self, tasks: TaskGroup, wanted: Mapping[str, Limits], driver: DriverFiles | None) -> None:
        """Give each daemon its goal. With no driver they only stop, and stay for their clients' mounts."""
        for name in wanted.keys() - self._daemons.current.keys():
            self._add(tasks, name, wanted[name])
        await self._save()
        gpus = self._state.inventory.current.gpus
        each_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        each_bytes //= sum(len(gpu.mig_devices) or 1 for gpu in gpus) or 1
        for name, daemon in self._daemons.current.items():
            clients, knows_all = self._clients(name)
            is_wanted = name in wanted and bool(driver or clients or not knows_all)
            if is_wanted and wanted[name] != daemon.limits:
                # Limits reach only later servers. New ones, and their clients, take a new daemon.
                own = daemon.known_clients()
                clients = dict.fromkeys(own & clients.keys() if knows_all else own, daemon.limits)
                is_wanted, knows_all = bool(clients), True
            uuids = devices_of([name])
            is_old = any((gpu.compute_capability or _VOLTA) < _VOLTA for gpu in gpus if gpu.uuid in uuids)
            daemon.goal.set(Goal(is_wanted, driver, clients, knows_all, each_bytes * len(uuids), is_old))
        if self._claimed.current[1] or not self._state.settings.current.serving(GpuApi.DRA):
            await self._remove_unlisted()

    def _add(self, tasks: TaskGroup, name: str, limits: Limits) -> None:
        on_host, tell = Daemon(self._state, self._host, host_name(name)), partial(self._tell_clients, name)
        daemon = MpsDaemon(self._state, self._host, on_host, name, limits, tell)

        async def run() -> None:
            await daemon.run()
            self._daemons.set({key: it for key, it in self._daemons.current.items() if it is not daemon})

        self._daemons.set(self._daemons.current | {name: daemon})
        tasks.start_soon(run)

    async def _save(self) -> None:
        listed = {name: StoredLimits.of(daemon.limits) for name, daemon in self._daemons.current.items()}
        if listed or self._list.has_content:
            await self._list.commit(StoredDaemons(listed))

    async def _remove_unlisted(self) -> None:
        """Remove the daemons that nobody wants, and that a lost list has left without a name."""
        unlisted = daemons_on_host(self._host, HOST_NAME_PREFIX) - set(map(host_name, self._daemons.current))
        if not unlisted or self._state.holders.current.unknowns():
            return
        in_use = [name for claim in self._claimed.current[0] for name in claim.daemons]
        in_use += [uuid for it in self._state.holders.current.allocations if it.mps for uuid in it.devices]
        for name in unlisted - set(map(host_name, in_use)):
            with suppress(DaemonError, OSError):  # the next step tries again
                await Daemon(self._state, self._host, name).remove()

    def _clients(self, name: str) -> tuple[dict[str, Limits], bool]:
        """Return the limits of each of a daemon's clients, and whether it can have no others."""
        (claims, is_complete), holders = self._claimed.current, self._state.holders.current
        clients = {
            client_name([claim.uid]): device.mps
            for claim in claims
            for device in claim.devices
            if device.daemon == name and device.mps
        }
        assignment = self._state.assignments.current.by_uuid.get(name)
        memory = next(
            (gpu.memory_bytes for gpu in self._state.inventory.current.gpus if gpu.uuid == name), None
        )
        has_rule = assignment is not None and assignment.sharing is Sharing.MPS
        for allocation in holders.allocations_on({name}):
            if allocation.resource != DRA_DRIVER and allocation.mps is not False and not allocation.inherited:
                limits = self._daemons.current[name].limits  # where the rule is lost
                if assignment and has_rule:
                    limits = share(len(allocation.ids), assignment.replicas, memory)
                clients[client_name(allocation.ids)] = limits
        knows_claims = is_complete or has_rule or not self._state.settings.current.serving(GpuApi.DRA)
        return clients, knows_claims and not holders.unknowns()

    def _allocations(self, names: Iterable[str]) -> list[Allocation]:
        if not (names := set(names)):
            return []
        claims = {
            Subject(it.namespace, it.name) for it in self._claimed.current[0] if names & it.daemons.keys()
        }
        allocations = self._state.holders.current.allocations_on(devices_of(names))
        return [each for each in allocations if each.resource != DRA_DRIVER or each.claim in claims]

    def _tell_clients(self, name: str, reason: str, message: str) -> None:
        with untracked():
            for pod in {each.pod for each in self._allocations([name]) if each.pod and each.pod.name}:
                self._state.events.post(Event(reason, message, warning=True, pod=pod))

    def _shared(self) -> dict[str, Assignment]:
        """Return the GPUs to share. MPS does not begin on one that is somebody else's."""
        state, assignments = self._state, self._state.assignments.current.by_uuid
        shared = {uuid: each for uuid, each in assignments.items() if each.sharing is Sharing.MPS}
        if not shared:
            return {}
        codes = {problem.code for problem in _NOT_OURS}
        barred = {finding.device for finding in state.findings.current.all if finding.code in codes}
        reserved = {finding.device for finding in state.reserved.current}  # None is the whole node
        barred |= reserved | state.unvetted() | state.validation.current.unchecked
        if None in reserved or state.findings.current.first(problems.OTHER_PLUGIN_SERVES):
            barred |= shared.keys()
        barred = (barred - self._exclusive.keys()) | self._gpus.without_mps()
        return {uuid: assignment for uuid, assignment in shared.items() if uuid not in barred}

    def _claims_with_daemons(self) -> tuple[list[Claim], bool]:
        """Return the claims that ask for a daemon, and whether all claims are known."""
        claims = self._state.claims.current
        return [replace(claim, ready=True) for claim in claims.admitted if claim.daemons], claims.complete

    def _wanted(self, gpus: tuple[Gpu, ...], shared: Mapping[str, Assignment]) -> dict[str, Limits]:
        (claims, is_complete), assignments = self._claimed.current, self._state.assignments.current.by_uuid
        earlier = {name: daemon.limits for name, daemon in self._daemons.current.items()}
        wanted = {name: limits for claim in claims for name, limits in claim.daemons.items()}
        if not is_complete:  # a claim's record may be lost while its daemon has clients
            self._accounted_for |= wanted.keys()
            wanted |= {name: limits for name, limits in earlier.items() if name not in self._accounted_for}
        for_claims = {
            device.uuid
            for gpu, device in all_devices(gpus)
            if assignments.get(gpu.uuid, Assignment()).resource == DRA_DRIVER
        }
        # A device that does not answer just now has no assignment, but its claim's pods still run.
        away = devices_of(earlier) - assignments.keys()
        if self._state.settings.current.serving(GpuApi.DRA):
            for_claims |= away
        wanted = {name: limits for name, limits in wanted.items() if devices_of([name]) <= for_claims}
        # A GPU's assignment may be lost too. Its clients are in the kubelet's checkpoint.
        for allocation in self._state.holders.current.allocations if earlier else ():
            if allocation.mps:
                wanted |= {uuid: earlier[uuid] for uuid in allocation.devices & earlier.keys()}
        return wanted | {
            gpu.uuid: daemon_limits(shared[gpu.uuid], gpu.memory_bytes) for gpu in gpus if gpu.uuid in shared
        }

    def _is_locked(self, gpus: Iterable[str]) -> bool:
        with untracked():  # the step polls while it has work, and its own locks must not wake it
            return not self._state.locked.current.isdisjoint(gpus)

    async def _drop_lapsed_modes(self, gpus: tuple[Gpu, ...], with_daemon: set[str]) -> None:
        """Forget a mode that the GPU has lost unseen. Its entry would spare the GPU its CUDA check."""
        unverified = self._exclusive.keys() - self._next_mode_check.keys() - with_daemon
        for gpu in (gpu for gpu in gpus if gpu.uuid in unverified):
            with suppress(NvmlError, ChangeError):
                if await self._nvml.ask(gpu, "compute_mode") != _EXCLUSIVE_PROCESS:
                    await self._restore_mode(gpu)

    async def _set_modes(self, gpus: tuple[Gpu, ...], shared: set[str], with_daemon: set[str]) -> None:
        now = anyio.current_time()
        for gpu in gpus:
            try:
                if gpu.uuid in shared and now >= self._next_mode_check.get(gpu.uuid, 0):
                    if self._is_locked([gpu.uuid]):
                        continue
                    # A reset loses the mode, and no event tells of that.
                    self._next_mode_check[gpu.uuid] = now + _MODE_RECHECK_SECONDS
                    await self._make_exclusive(gpu)
                elif gpu.uuid not in shared and gpu.uuid not in with_daemon:
                    await self._restore_mode(gpu)
                    self._next_mode_check.pop(gpu.uuid, None)
                else:
                    continue
                self._failures.pop(gpu.uuid, None)
            except (NvmlError, ChangeError) as error:
                if not blames_no_gpu(error):
                    self._failures[gpu.uuid] = f"its compute mode cannot be set: {error}"

    async def _make_exclusive(self, gpu: Gpu) -> None:
        mode, entry = await self._nvml.ask(gpu, "compute_mode"), self._exclusive.get(gpu.uuid)
        if mode != _EXCLUSIVE_PROCESS or entry is None:
            async with self._gpus.reserve([gpu.uuid], None) as reservation:
                # The reservation may just have undone another plugin's mode, so it is read again.
                change = entry.change if entry else ExclusiveMode(await self._nvml.ask(gpu, "compute_mode"))
                await reservation.apply(gpu.uuid, change, owner=_OWNER)

    async def _restore_mode(self, gpu: Gpu) -> None:
        entry = self._exclusive.get(gpu.uuid)
        if entry and not gpu.mig_enabled and not self._is_locked([gpu.uuid]):
            async with self._gpus.reserve([gpu.uuid], None) as reservation:
                for _, error in await reservation.undo([entry]):
                    raise error

    def _publish(
        self, snapshot: Snapshot, shared: Mapping[str, Assignment], wanted: Mapping[str, Limits]
    ) -> None:
        """Set `state.mps` and the findings."""
        daemons = self._daemons.current
        statuses = {name: daemon.status.current for name, daemon in daemons.items()}
        up, failures = {}, dict(self._failures) if snapshot.driver else {}
        for name, status in statuses.items() if snapshot.driver else ():
            if status.error:
                failures[name] = status.error
            elif status.is_up and daemons[name].is_serving and wanted.get(name) == daemons[name].limits:
                up[name] = wanted[name]
        for name in wanted:
            if failed := devices_of([name]) & self._failures.keys():
                failures[name] = self._failures[min(failed)]
                up.pop(name, None)
        # A claim's daemon that fails is that claim's trouble, and no reason to withhold the GPU.
        findings = [
            problems.MPS_FAILED.found(
                f"MPS fails on GPU {gpu.index}: {failures[gpu.uuid]}.",
                device=gpu.uuid,
                evidence=[f"Its log is {daemons[gpu.uuid].log}"] if gpu.uuid in daemons else (),
            )
            for gpu in snapshot.gpus
            if gpu.uuid in failures and (gpu.uuid in shared or gpu.uuid not in devices_of(wanted))
        ]
        active = [
            name for name, daemon in daemons.items() if daemon.is_serving or not statuses[name].has_stopped
        ]
        involved = devices_of(active) | self._with_our_mode(snapshot.gpus)
        serving = {uuid: assignment for uuid, assignment in shared.items() if uuid in up}
        clients = {name: statuses[name].clients for name in up}
        self._state.findings.report("mps", findings)
        self._state.mps.set(
            MpsState(
                serving,
                frozenset(involved),
                len(active),
                up,
                failures,
                clients,
                tuple(self._allocations(daemons)),
            )
        )
