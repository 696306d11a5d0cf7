"""Reads from the agent's shared state what the ladder needs to know about one GPU."""

from collections.abc import Callable

from agent.plugin import Context, Finding, Gpu
from agent.plugin.gpus import Phase, read_selector, selected
from agent.plugin.host import has_systemctl, read_load_id
from agent.plugin.model import EXCLUDE, OUT_OF_SERVICE, DriverState, is_of_node, problems
from agent.plugins.repair.ladder import FAILED_CHECKS, Action, Fault, Plan, next_step
from agent.plugins.repair.records import Records, Step
from agent.plugins.repair.settings import RepairSettings

_REMEDIES = ("reset", "reboot", "replace")


class Situation:
    """Answers questions about one GPU. Inside `until`, each answer is followed as it changes."""

    def __init__(
        self,
        context: Context[RepairSettings],
        records: Records,
        uuid: str,
        is_requested: Callable[[str], bool],
    ) -> None:
        self.uuid = uuid
        self._context, self._records, self._is_requested = context, records, is_requested

    @property
    def gpu(self) -> Gpu | None:
        return next((gpu for gpu in self._context.inventory.gpus if gpu.uuid == self.uuid), None)

    @property
    def name(self) -> str:
        return next((f"GPU {gpu.index} ({gpu.uuid})" for gpu in self._known()), self.uuid)

    def plan(self) -> Plan:
        record, settings = self._records.of(self.uuid), self._context.settings
        is_ready = bool(self.gpu and self._context.inventory.driver)
        if self._is_requested(self.uuid) and is_ready:
            return Plan(Action.RESET)
        if record.step is Step.CHECKING:
            return Plan(Action.CHECK)
        if not (self.is_known() or self._has_lost_driver()):
            return Plan(Action.WAIT)
        fault = self._fault()
        if (
            record.unchecked
            and is_ready
            and not (fault and not fault.only_degrades)
            and record.step is not Step.REBOOTING
        ):
            return Plan(Action.CHECK)  # something else has ended the fault, or there never was one
        if self.is_left_alone():
            return Plan(Action.REST)
        if fault is None:  # a fault that has had its remedy has yet to end
            return Plan(Action.WAIT if any(each.withdraws for each in self._findings()) else Action.REST)
        if self._context.state.findings.current.first(problems.DRIVER_UPGRADING):
            return Plan(Action.WAIT)  # the new driver may be the cause, and the old one is about to go
        plan = next_step(fault, record, settings, self._context.api.clock.now())
        if plan.action is Action.RESET and not is_ready:
            return Plan(Action.WAIT)
        if plan.action is Action.REBOOT and settings.reboot and not has_systemctl(self._context.host):
            return Plan(Action.STOP, fault, f"{plan.reason}, and the host has no systemctl")
        return Plan(Action.REST) if fault.only_degrades and self._is_in_use() else plan

    def is_known(self) -> bool:
        """Say whether the findings are up to date, also with the agent's last reset of this GPU."""
        state = self._context.state
        if not self._context.inventory.has_counted:
            return False
        seen = state.resets_seen.current
        is_read = seen is not None and seen[self.uuid] == state.resets.current[self.uuid]
        return self.uuid not in state.unvetted() and (is_read or not self.is_on("health"))

    def is_restored(self) -> bool:
        """Say whether the GPU has its MIG instances back, which after a crash takes a moment."""
        return not any(entry.gpu == self.uuid and entry.is_open for entry in self._context.gpus.journal.all())

    def is_on(self, plugin: str) -> bool:
        status = self._context.state.plugins.current.by_name.get(plugin)
        return status is not None and status.phase is not Phase.DISABLED

    def is_left_alone(self) -> bool:
        """Say whether repair is off, or an operator has taken the GPU over. It may be missing by now."""
        state, terms = self._context.state, [*self._context.state.settings.current.exclude]
        for key in (EXCLUDE, OUT_OF_SERVICE):
            terms += read_selector(state.requests.current.annotations, key, ())[0]
        is_taken_over = any(device is gpu for gpu, device in selected(terms, self._known()))
        return is_taken_over or not self._context.settings.enabled

    def health_faults(self) -> list[str]:
        """Return the faults that still need their remedy, and that no check could end."""
        found = [each.code for each in self._findings() if each.remedy and each.withdraws]
        return [code for code in found if code not in FAILED_CHECKS] or ([] if self.gpu else ["gpu-missing"])

    def faults_left(self) -> list[str]:
        """Return what shows that the last attempt has not helped."""
        cause = self._records.of(self.uuid).last.fault
        found = [
            each.code for each in self._findings() if each.remedy and (each.withdraws or each.code == cause)
        ]
        return found or self.health_faults()

    def obstacles(self) -> list[str]:
        """Return the faults that must end before a check can run."""
        harmless = (*FAILED_CHECKS, *problems.OF_THE_CONFIG)
        return [each.code for each in self._findings() if each.withdraws and each.code not in harmless]

    def _known(self) -> list[Gpu]:
        snapshot = self._context.inventory
        return [gpu for gpu in (*snapshot.gpus, *snapshot.absent) if gpu.uuid == self.uuid]

    def _devices(self) -> set[str]:
        return {self.uuid, *(device.uuid for gpu in self._known() for device in gpu.devices)}

    def _findings(self) -> list[Finding]:
        """Return the findings about the GPU and its MIG devices, the worst first."""
        devices, found = self._devices(), self._context.state.findings.current.all
        return [each for each in found if each.device in devices or each.parent == self.uuid]

    def _fault(self) -> Fault | None:
        """Return the fault with the gravest remedy. One that only degrades counts if none withdraws."""
        findings = self._findings()
        has_failed = self._records.of(self.uuid).step in (Step.FAILED, Step.REBOOTING)
        findings = [each for each in findings if each.withdraws] or [
            each for each in findings if each.degrades
        ]
        # CUDA can fail for the node's own reasons, so that counts only after a repair.
        failed_check = problems.CUDA_FAILED.code if has_failed else None
        remedies = {each: "reset" if each.code == failed_check else each.remedy or "" for each in findings}
        mendable = [each for each in findings if remedies[each] in _REMEDIES]
        if not mendable:
            return None
        worst = max(mendable, key=lambda each: _REMEDIES.index(remedies[each]))
        of_node = is_of_node(
            worst.code, self._context.state.findings.current.all, self._context.inventory.gpus
        )
        return Fault(worst.code, remedies[worst], not worst.withdraws, of_node)

    def _has_lost_driver(self) -> bool:
        """Say whether the driver has gone since a reset failed in this boot, which leaves only a reboot."""
        record = self._records.of(self.uuid)
        is_waiting = self._context.inventory.state is DriverState.WAITING
        has_failed = is_waiting and record.step in (Step.FAILED, Step.REBOOTING)
        return has_failed and record.last.boot_id == read_load_id(self._context.host).boot_id

    def _is_in_use(self) -> bool:
        return not self._devices().isdisjoint(self._context.state.holders.current.devices)
