"""The agent's side of MPS: the GPUs' compute mode, and the orders for the keeper."""

import posixpath
from collections.abc import Mapping

import anyio
from anyio.abc import TaskGroup

from agent.host.store import Store
from agent.host.tree import Host
from agent.model import problems
from agent.model.devices import Gpu
from agent.model.driver import Capability, Driver
from agent.model.findings import Finding
from agent.model.inventory import DriverState, Snapshot
from agent.model.mps import CONTROL_PROGRAM, MpsState, daemon_limits
from agent.model.roles import Role, Roles, Sharing
from agent.nvml.access import Nvml
from agent.nvml.process import NvmlError
from agent.services.mps.keeper import keep_daemons, keeper_runs
from agent.services.mps.orders import DaemonStatus, Orders, orders_file, status_file
from agent.state.board import Findings
from agent.state.shared import State

_EXCLUSIVE_PROCESS = 3
_POLL_SECONDS, _SETTLED_POLL_SECONDS = 0.1, 1
_MODE_RECHECK_SECONDS = 10
_NOT_OURS = (problems.HANDOVER.code, problems.EXCLUDED.code)
_NEEDED = (Capability.COMPUTE, Capability.UTILITY)


class MpsManager:
    def __init__(self, state: State, host: Host, nvml: Nvml) -> None:
        self._state = state
        self._host = host
        self._nvml = nvml
        self._orders = orders_file(host, state.findings.report)
        self._status = status_file(host)
        # By GPU, the compute mode to go back to. It is written before the mode is changed.
        self._store = Store(host, "compute-modes.json", dict[str, int], state.findings.report)
        self._modes: dict[str, int] = {}
        self._checked: dict[str, float] = {}
        self._failures: dict[str, str] = {}
        self._keeping = False
        # Said before any task runs, or a driver that is to be released at once would pass for free.
        state.mps.set(MpsState(daemons=len(self._statuses())))

    async def run(self) -> None:
        self._modes, self._keeping = dict(self._store.load() or {}), False
        ordered = self._orders.load() or Orders()
        async with anyio.create_task_group() as tasks:
            with self._state.bus.subscribe(Snapshot, Roles, Findings) as changes:
                while True:
                    snapshot, roles = self._state.inventory.current, self._state.roles.current.by_uuid
                    shared, statuses = self._shared(), self._statuses()
                    if snapshot.driver and roles:
                        await self._set_modes(snapshot.gpus, shared, statuses)
                        ordered = self._orders_for(snapshot, snapshot.driver, shared)
                    elif snapshot.state not in (DriverState.STARTING, DriverState.READY):
                        ordered, self._checked = Orders(), {}
                    # Otherwise the agent is just starting, and the daemons must not notice.
                    busy = bool(shared or statuses or any(gpu.uuid in self._modes for gpu in snapshot.gpus))
                    if busy or self._host.resolve(self._orders.path):
                        self._orders.save(ordered)
                        self._keep_if_nobody_does(tasks, ordered)
                    settled = self._publish(snapshot, shared, ordered, statuses)
                    await changes.wait(
                        (_SETTLED_POLL_SECONDS if settled else _POLL_SECONDS) if busy else None
                    )

    def _shared(self) -> dict[str, Role]:
        """MPS does not begin on a GPU that is somebody else's: exclusive mode would break their work."""
        findings = self._state.findings.current.all
        held = {finding.device for finding in findings if finding.code in _NOT_OURS} - self._modes.keys()
        return {
            uuid: role
            for uuid, role in self._state.roles.current.by_uuid.items()
            if role.sharing is Sharing.MPS and uuid not in held
        }

    def _statuses(self) -> dict[str, DaemonStatus]:
        statuses = self._status.load()
        return (
            statuses if statuses and keeper_runs(self._host) else {}
        )  # a killed keeper leaves its last word

    def _keep_if_nobody_does(self, tasks: TaskGroup, ordered: Orders) -> None:
        if ordered.daemons and not (self._keeping or self._state.settings.current.mps.separate_keeper):
            self._keeping = True
            tasks.start_soon(keep_daemons, self._host, self._state.findings.report)

    async def _set_modes(
        self, gpus: tuple[Gpu, ...], shared: Mapping[str, Role], statuses: Mapping[str, DaemonStatus]
    ) -> None:
        """Exclusive, so that nobody gets round the daemon. A reset or a reload of the driver forgets it."""
        now = anyio.current_time()
        for gpu in gpus:
            uuid = gpu.uuid
            try:
                if uuid in shared and now > self._checked.get(uuid, 0):
                    self._checked[uuid] = now + _MODE_RECHECK_SECONDS
                    mode = await self._nvml.ask(gpu, "compute_mode")
                    self._modes.setdefault(uuid, mode)
                    self._store.save(dict(self._modes))
                    if mode != _EXCLUSIVE_PROCESS:
                        await self._nvml.ask(gpu, "set_compute_mode", _EXCLUSIVE_PROCESS)
                    self._failures.pop(uuid, None)
                elif uuid not in shared and uuid not in statuses:
                    if uuid in self._modes:
                        await self._nvml.ask(gpu, "set_compute_mode", self._modes[uuid])
                        del self._modes[uuid]
                        self._store.save(dict(self._modes))
                    self._checked.pop(uuid, None)
                    self._failures.pop(uuid, None)
            except NvmlError as error:
                self._failures[uuid] = f"its compute mode cannot be set: {error}"

    def _orders_for(self, snapshot: Snapshot, driver: Driver, shared: Mapping[str, Role]) -> Orders:
        # A GPU whose mode has failed only later keeps its daemon, for the sake of its clients.
        daemons = {
            gpu.uuid: daemon_limits(shared[gpu.uuid], gpu.memory_bytes)
            for gpu in snapshot.gpus
            if gpu.uuid in shared and gpu.uuid in self._modes
        }
        files = {lib.soname: lib.path for lib in driver.libraries if lib.capability in _NEEDED}
        files |= {
            posixpath.basename(file.target): file.path for file in driver.files if "-mps-" in file.target
        }
        nodes = {path: node.numbers for path, node in snapshot.nodes.items() if node.numbers}
        return Orders(daemons, files, nodes) if daemons and CONTROL_PROGRAM in files else Orders()

    def _publish(
        self,
        snapshot: Snapshot,
        shared: Mapping[str, Role],
        ordered: Orders,
        statuses: Mapping[str, DaemonStatus],
    ) -> bool:
        """True if nothing is about to change."""
        serving, findings = {}, list[Finding]()
        for gpu in snapshot.gpus if snapshot.driver else ():
            status, failure = statuses.get(gpu.uuid, DaemonStatus()), self._failures.get(gpu.uuid)
            if gpu.uuid in shared and not failure:
                if status.limits == daemon_limits(shared[gpu.uuid], gpu.memory_bytes):
                    serving[gpu.uuid] = shared[gpu.uuid]
                elif gpu.uuid not in ordered.daemons:
                    failure = f"the driver has no {CONTROL_PROGRAM}"
                elif not self._keeping and not keeper_runs(self._host):
                    failure = "the pod's mps container is not running"
                else:
                    failure = status.error and f"its daemon does not run: {status.error}"
            if failure:
                findings.append(
                    problems.MPS_FAILED.found(f"MPS fails on GPU {gpu.index}: {failure}.", device=gpu.uuid)
                )
        unrestored = (gpu.uuid for gpu in snapshot.gpus if gpu.uuid in self._modes)
        mps = MpsState(serving, frozenset({*unrestored, *statuses}), len({*statuses, *ordered.daemons}))
        self._state.findings.report("mps", findings)
        self._state.mps.set(mps)
        return len(mps.objections(shared)) <= len(findings) if snapshot.driver else not statuses
