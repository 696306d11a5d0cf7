"""Brings back the MIG layouts, which a reload of the driver destroys, whoever has made them."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from agent.plugin import Change, ChangeError, Context, Gpu, GpuControl
from agent.plugin.gpus import NothingChangedError, Reservation, Reset
from agent.plugin.model import Instance, Layout, place_of, problems

Instances = tuple[tuple[int, str, tuple[int, ...]], ...]
"""Each GPU instance's start, its profile, and the slices of its compute instances."""


@dataclass(frozen=True)
class RestoreLayout(Change):
    """Turns MIG on and makes these instances. If that is cut short, the agent finishes it."""

    kind = "restore-layout"
    lost_at = "reload"
    alters_inventory = True

    instances: Instances

    async def apply(self, control: GpuControl) -> None:
        await control.set_mig_layout(lambda _: Layout(True, tuple(starmap(Instance, self.instances))))

    undo = apply


def present_layouts(context: Context[Any]) -> dict[str, Instances]:
    """Return the layout of each GPU that has MIG on, by UUID. Claims make their own."""
    assignments = context.state.assignments.current.by_uuid
    on_demand = {uuid for uuid, assignment in assignments.items() if assignment.mig_on_demand}
    layouts = {}
    for gpu in (gpu for gpu in context.inventory.gpus if gpu.mig_enabled):
        # An ended claim's instance may still be there. Made anew, it would be nobody's to destroy.
        temporary = context.gpus.journal.temporary_layout(gpu.uuid)
        of_claims = {change.made_instance() for change in temporary}
        lasting = tuple(device for device in gpu.mig_devices if place_of(device) not in of_claims)
        if lasting or not (temporary or gpu.uuid in on_demand):
            layouts[gpu.uuid] = Reset.of(replace(gpu, mig_devices=lasting)).instances
    return layouts


def answering_gpus(context: Context[Any]) -> list[Gpu]:
    """Leave out the GPUs that fail. The inventory shows those as they last were, with their MIG devices."""
    snapshot, codes = context.inventory, (problems.GPU_FAILED.code, problems.GPU_UNRESPONSIVE.code)
    failing = {finding.device for finding in snapshot.findings if finding.code in codes}
    return [gpu for gpu in snapshot.gpus if snapshot.driver and gpu.uuid not in failing]


async def restore_layout(
    context: Context[Any], reservation: Reservation, uuid: str, layout: Instances
) -> bool:
    """Give a GPU that has no MIG device its layout. Return False if that must be asked for again.

    The journal keeps a change that fails.
    """
    async with reservation.locked([uuid]):
        gpu = next((gpu for gpu in answering_gpus(context) if gpu.uuid == uuid), None)
        if gpu is None or gpu.mig_devices:  # the MIG plugin may have been quicker
            return gpu is not None
        try:
            await reservation.apply(uuid, RestoreLayout(layout))
        except ChangeError as error:
            context.log.warning("Cannot restore a MIG layout yet", device=uuid, reason=str(error))
            return not isinstance(error, NothingChangedError)
        entries = context.gpus.journal.entries(RestoreLayout)
        await reservation.commit([entry for entry in entries if entry.gpu == uuid])
        return True
