"""Takes the agent off a node that has the uninstall label, so that deleting its pod leaves nothing."""

import os
from dataclasses import dataclass, replace

import anyio

from agent.core.log import Log
from agent.core.reconcile import reconcile, until
from agent.daemons.daemon import daemons_on_host
from agent.gpus.mps import ExclusiveMode
from agent.gpus.rebind import Rebind
from agent.gpus.service import Gpus
from agent.host.boot import read_load_id
from agent.host.store import FileFormat, Store
from agent.host.tree import Host
from agent.kube.api import Api
from agent.kube.patches import owners_of
from agent.model import problems
from agent.model.assignments import DRA_DRIVER, Assignment
from agent.model.controls import UNINSTALL_LABEL
from agent.model.daemons import IMEX_PREFIX
from agent.model.findings import Finding
from agent.model.inventory import DriverState
from agent.model.node import Wish
from agent.node.follow import watch_into
from agent.node.writer import NodeWriter
from agent.plugin.context import Services
from agent.state.node import Wishes
from agent.state.plugins import Phase
from agent.state.shared import State
from agent.state.supervision import keep_running

_RECHECK_SECONDS = 2
_MAX_NAMED = 5

log = Log("uninstall")


@dataclass(frozen=True, slots=True)
class StoredUninstall:
    pod: str
    """The pod that has left the node. A restart of its container must not bring the agent back."""


_FILE = FileFormat("uninstalled.json", StoredUninstall, may_bar=False)


class Uninstaller:
    """Waits for the pods that need the agent, undoes its changes, and then clears the Node."""

    def __init__(self, state: State, host: Host) -> None:
        self._state = state
        self._host = host
        self._store = Store(host, _FILE, state.findings.report)
        self._us = StoredUninstall(os.environ.get("POD_NAME", ""))

    def is_done(self) -> bool:
        """Say whether this pod has already left the node. Raises UnreadableError."""
        return bool(self._us.pod) and self._store.load() == self._us

    async def wind_down(self, services: Services, plugins: anyio.CancelScope) -> None:
        """Return once the label has been set, and nothing on the node depends on the agent any more."""
        state, reservation = self._state, services.gpus.reservation()
        while True:
            await until(self._is_asked)
            reservation.withhold_node(problems.UNINSTALLING.found())
            while self._is_asked():
                has_seen = reservation.scheduler_has_seen()
                await services.holders.refresh(processes=False)
                self._report(obstacles := self._obstacles(services.gpus))
                if has_seen and not obstacles:
                    reservation.stop_mps()
                    state.is_uninstalling.set(True)
                    plugins.cancel()
                    await self._undo_changes(services.gpus)
                    await self._store.commit(self._us)
                    return
                await until(lambda: not self._is_asked(), reservation.recheck_seconds())
            reservation.release()
            self._report([])

    async def clear_node(self, api: Api) -> None:
        """Remove all that the agent has written on the Node, and last the label. Runs until cancelled."""
        state = self._state
        state.findings.withdraw("")
        state.findings.report("uninstall", [problems.UNINSTALLED.found()])
        log.info("The agent has left this node, and its pod can be deleted")

        def wish_nothing() -> None:
            if node := state.node.current:
                wishes = dict.fromkeys(owners_of(node), Wish())
                taints = frozenset({state.settings.current.readiness.startup_taint or ""})
                last = Wish(lifted_taints=taints)
                if not wishes and all(taint["key"] not in taints for taint in node.taints):
                    last = replace(last, consumed_labels=frozenset({UNINSTALL_LABEL}))
                state.wishes.set(Wishes(wishes | {"uninstall": last}))

        state.wishes.set(Wishes())
        async with anyio.create_task_group() as tasks:
            watch = watch_into(state, api, state.settings.current.node_name or "", anyio.Event())
            tasks.start_soon(keep_running, state, "node watch", watch.run)
            tasks.start_soon(keep_running, state, "node writer", NodeWriter(state, api, watch).run)
            await reconcile(wish_nothing)

    def _is_asked(self) -> bool:
        node = self._state.node.current
        return node is not None and node.labels.get(UNINSTALL_LABEL) == "true"

    def _obstacles(self, gpus: Gpus) -> list[str]:
        """Return what would be harmed if the agent left now. Any other pod can do without it."""
        state = self._state
        holders, assignments = state.holders.current, state.assignments.current.by_uuid
        # MPS has not seen the last refresh yet, which may have added a pod's name to a record.
        found, mps_clients = [], {(each.resource, each.ids) for each in state.mps.current.allocations}
        for allocation in holders.allocations:
            if allocation.resource == DRA_DRIVER:
                found.append(f"{allocation} has a claim, and could not end")
            elif allocation.devices & {entry.gpu for entry in gpus.journal.entries(Rebind)}:
                found.append(f"{allocation} has a GPU that is to come back from VFIO")
            elif (allocation.resource, allocation.ids) in mps_clients:
                found.append(f"{allocation} is a client of MPS")
            elif state.installed.current.plan.limit_hook and any(
                assignments.get(uuid, Assignment()).limits_memory for uuid in allocation.devices
            ):
                found.append(f"{allocation} has a memory limit, and could not restart")
        if not found:  # an administrator's claim holds nothing
            found += [f"claim {claim} is still prepared" for claim in state.claims.current.admitted]
        found += [
            f"claim {claim} has the channel of a ComputeDomain" for claim in state.channel_claims.current
        ]
        if not state.channel_claims.current and daemons_on_host(self._host, IMEX_PREFIX):
            found.append("an IMEX daemon runs, which only computeDomains.enabled can end")
        if not state.inventory.current.driver:
            needs_none = Rebind.kind if state.inventory.current.knows_bus else None
            kinds = (kind for kind in self._left_to_undo(gpus) if kind != needs_none)
            found += [f"{kind} cannot be undone without the driver" for kind in kinds]
        found += holders.unknowns()
        changes = {it.code for it in state.reserved.current} - {problems.UNINSTALLING.code}
        found += [f"{code} is under way" for code in sorted(changes)]
        if state.inventory.current.state is DriverState.STARTING or state.locked.current:
            found.append("the GPUs are being read or changed")
        return list(dict.fromkeys(found))

    async def _undo_changes(self, gpus: Gpus) -> None:
        """End the daemons, and undo all that lasts only as long as its plugin. A MIG layout stays."""
        state = self._state
        for name in state.plugins.current.by_name:
            state.plugins.update(name, phase=Phase.DISABLED)

        def left() -> list[str]:
            kinds = self._left_to_undo(gpus) + (["an MPS daemon"] if state.mps.current.daemons else [])
            return [f"{kind} is not undone yet" for kind in kinds]

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gpus.undo_interrupted)
            while not await until(lambda: not left(), _RECHECK_SECONDS):
                self._report(left())
            tasks.cancel_scope.cancel()

    def _left_to_undo(self, gpus: Gpus) -> list[str]:
        """Name the changes that can be undone. A failed GPU takes none, and an unloaded driver loses most."""
        state, failures = self._state, (problems.GPU_FAILED.code, problems.GPU_UNRESPONSIVE.code)
        snapshot, is_loaded = state.inventory.current, read_load_id(self._host).module
        failed = {finding.device for finding in snapshot.findings if finding.code in failures}
        sound = {gpu.uuid for gpu in snapshot.gpus} - failed
        entries = [it for it in gpus.journal.all() if it.is_open or not it.change.outlasts_plugin]
        entries += gpus.journal.entries(ExclusiveMode)
        detached = {gpu.uuid for gpu in snapshot.detached}
        changes = [
            it.change for it in entries if it.gpu in sound or (it.change.detaches and it.gpu in detached)
        ]
        return sorted({change.kind for change in changes if is_loaded or change.lost_at != "reload"})

    def _report(self, obstacles: list[str]) -> None:
        findings: list[Finding] = []
        if obstacles:
            more = f"; and {len(obstacles) - _MAX_NAMED} more" if len(obstacles) > _MAX_NAMED else ""
            message = f"The agent cannot leave yet: {'; '.join(obstacles[:_MAX_NAMED])}{more}."
            findings.append(problems.UNINSTALL_WAITS.found(message))
        self._state.findings.report("uninstall", findings)
