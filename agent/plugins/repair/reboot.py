"""Reboots the node for GPUs that no reset can mend, or hands it to kured or the cloud."""

from collections.abc import Mapping
from dataclasses import replace

from agent.plugin import ChangeError, Context, Wish, off_loop, reconcile
from agent.plugin.host import read_load_id, systemctl
from agent.plugin.loops import Cell
from agent.plugin.model import Condition, HostPath, problems
from agent.plugins.repair.budget import Budget
from agent.plugins.repair.drain import TAINT, NodeDrain
from agent.plugins.repair.gpu import GpuRepair
from agent.plugins.repair.ladder import Action
from agent.plugins.repair.records import Reboot, Records, Result, Step
from agent.plugins.repair.reporter import Progress
from agent.plugins.repair.settings import RepairSettings

_KURED_FILE = HostPath("/run/reboot-required")
_KURED_TEXT = "gpu-node-agent: a GPU needs a reboot"
_GKE_LABEL, _EKS_CONDITION = "cloud.google.com/fault-behavior", "AcceleratedHardwareReady"
_GKE_STATUS = "cloud.google.com/report-and-replace-status"
_RECHECK_SECONDS = 2


class NodeReboot:
    """Works towards one reboot for as long as any GPU's plan needs it."""

    def __init__(
        self,
        context: Context[RepairSettings],
        records: Records,
        budget: Budget,
        repairs: Cell[Mapping[str, GpuRepair]],
    ) -> None:
        self.progress: Progress | None = None
        self._context, self._records, self._budget, self._repairs = context, records, budget, repairs
        self._drain = NodeDrain(context)
        self._reservation = context.gpus.reservation()
        self._boot_id = read_load_id(context.host).boot_id
        self._has_asked = False
        if (reboot := records.current.reboot) and reboot.boot_id != self._boot_id:
            records.update(reboot=None)
        if records.current.reboot:
            self._say("reboot", "It goes on once the GPUs have been read.")

    def wish(self) -> Wish:
        """Return what the Node must show for the reboot."""
        match self._records.current.reboot:
            case Reboot(means="agent"):
                return Wish(taints={TAINT: "true"})
            case Reboot(means="gke", is_reported=True):
                return Wish(kept_labels=frozenset({_GKE_LABEL}))
            case Reboot(means="gke", fault=fault):
                return Wish(labels={_GKE_LABEL: "SDC" if fault == problems.CUDA_WRONG_RESULT.code else "XID"})
            case Reboot(means="eks", fault=fault):
                failure = Condition(False, "NvidiaRepairNeeded", f"No reset can mend {fault}.")
                return Wish(conditions={_EKS_CONDITION: failure})
        return Wish()

    async def run(self) -> None:
        try:
            await reconcile(self._step)
        finally:
            if self._is_draining():  # this outlasts a crash of the plugin
                self._context.report([problems.NODE_REBOOTING.found()], topic="reboot")
            self._reservation.release()

    async def _step(self) -> float | None:
        settings, reboot = self._context.settings, self._records.current.reboot
        needing, means = self._needing(), settings.reboot_means
        if not (needing and means) or (reboot and reboot.means != means):
            repairs = self._repairs.current.values()
            is_known = repairs and all(repair.situation.is_known() for repair in repairs)
            if needing or is_known or not (means and settings.acts):
                self._call_off()
                return None if self._take_back_kureds_file() else _RECHECK_SECONDS
            return None
        if not self._has_asked:
            if reason := await self._budget.take("node", "reboot"):
                self._say("slot", reason)
                return _RECHECK_SECONDS
            self._records.update(reboot=reboot or Reboot(self._boot_id, means, min(needing.values())))
            if means == "agent" and (reason := await self._drain.step()):
                self._say("eviction" if settings.evict else "pods", reason)
                return _RECHECK_SECONDS
        gpus = [gpu.uuid for gpu in self._context.inventory.gpus] if means == "agent" else []
        async with self._reservation.locked(gpus, spare_pods=False):
            if (self._needing(), self._context.settings) == (needing, settings):  # all this has taken time
                await self._ask(needing, means)
        if means == "gke" and self._has_asked:
            self._follow_gke()
        return None

    def _needing(self) -> dict[str, str]:
        """Return the GPUs that need a reboot, each with its fault."""
        repairs = self._repairs.current if self._context.settings.acts else {}
        plans = {uuid: repair.situation.plan() for uuid, repair in repairs.items()}
        return {
            uuid: plan.fault.code
            for uuid, plan in plans.items()
            if plan.action is Action.REBOOT and plan.fault
        }

    async def _ask(self, needing: Mapping[str, str], means: str) -> None:
        """Record the attempts, and then ask for the reboot. The cloud is asked through `wish`."""
        context = self._context
        for uuid, fault in needing.items():
            if self._records.of(uuid).step is not Step.REBOOTING:
                self._records.begin(uuid, "reboot", fault, self._boot_id)
        if self._has_asked:
            return
        self._say("reboot", "The agent has asked for it." if means == "agent" else f"It is left to {means}.")
        try:
            await self._records.require_on_disk()
            if means == "agent":
                await off_loop(systemctl, context.host, "reboot")
            elif means == "kured" and not context.host.resolve(_KURED_FILE):
                context.files.write(_KURED_FILE, f"{_KURED_TEXT}\n".encode())
        except (ChangeError, OSError) as error:
            for uuid in needing:
                self._repairs.current[uuid].end_attempt(Result.NOT_POSSIBLE, str(error))
        else:
            self._has_asked = True

    def _follow_gke(self) -> None:
        """GKE removes its label when it fails. To set it again would drain the node again, without end."""
        node, reboot = self._context.state.node.current, self._records.current.reboot
        if not (node and reboot):
            return
        if _GKE_LABEL in node.labels:
            self._records.update(reboot=replace(reboot, is_reported=True))
            self._say("reboot", "GKE has been told.")
        elif reboot.is_reported:
            reason = (
                f"{_GKE_LABEL} was removed, and GKE's status is {node.labels.get(_GKE_STATUS, 'unknown')}"
            )
            for uuid, repair in self._repairs.current.items():
                if self._records.of(uuid).step is Step.REBOOTING:
                    repair.end_attempt(Result.FAILED, reason)

    def _is_draining(self) -> bool:
        reboot = self._records.current.reboot
        return reboot is not None and reboot.means == "agent"

    def _call_off(self) -> None:
        if self._records.current.reboot:
            for uuid, record in self._records.current.gpus.items():
                if (record.last.action, record.last.result, record.last.boot_id) == (
                    "reboot",
                    Result.UNDER_WAY,
                    self._boot_id,
                ):
                    self._records.cancel(uuid)
            self._records.update(reboot=None)
        self._budget.give_up("node", "reboot")
        self.progress, self._has_asked, self._drain = None, False, NodeDrain(self._context)
        self._reservation.release()
        self._context.report(topic="reboot")

    def _take_back_kureds_file(self) -> bool:
        """Remove the file, unless the system's own updates have written it. Return False if that fails."""
        try:
            if self._context.host.text(_KURED_FILE) == _KURED_TEXT:
                self._context.files.remove(_KURED_FILE)
        except OSError:
            return False
        return True

    def _say(self, waits_for: str, reason: str) -> None:
        reboot = self._records.current.reboot
        cause = f" for {reboot.fault}" if reboot else ""
        message = f"The node is to be rebooted{cause}. {reason}"
        self.progress = Progress("rebooting", waits_for)
        if is_draining := self._is_draining():
            self._reservation.withhold_node(problems.NODE_REBOOTING.found(message))
        self._context.report([] if is_draining else [problems.REPAIR_WAITS.found(message)], topic="reboot")
