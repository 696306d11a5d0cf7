"""Brings back the MIG layouts, which a reload of the driver destroys, whoever has made them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from agent.plugin import Change, ChangeError, Context, GpuControl
from agent.plugin.gpus import Reservation, Reset
from agent.plugin.model import Instance, Layout, place_of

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


async def restore_layouts(
    context: Context[Any], reservation: Reservation, layouts: Mapping[str, Instances]
) -> None:
    """Give each GPU that has no MIG device its layout. The journal keeps a change that fails."""
    for uuid, instances in layouts.items():
        async with reservation.locked([uuid]):
            # The MIG plugin may have been quicker.
            if any(gpu.uuid == uuid and not gpu.mig_devices for gpu in context.inventory.gpus):
                try:
                    await reservation.apply(uuid, RestoreLayout(instances))
                except ChangeError as error:
                    context.log.warning("Cannot restore a MIG layout yet", device=uuid, reason=str(error))
                else:
                    entries = context.gpus.journal.entries(RestoreLayout)
                    await reservation.commit([entry for entry in entries if entry.gpu == uuid])
