"""Keeps persistence mode on while a GPU has memory limits, which the driver drops with its last user."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from agent.core.log import Log
from agent.core.reconcile import untracked
from agent.gpus.change import Change, ChangeError, GpuControl
from agent.gpus.service import Gpus
from agent.gpus.tuning import set_persistence
from agent.nvml.process import NvmlError
from agent.nvml.session import StartError

_OWNER = "memory limits"

log = Log("memory limits")


@dataclass(frozen=True)
class PersistenceOn(Change):
    """Turns persistence mode on for a GPU's memory limits."""

    kind = "persistence-on"
    lost_at = "reload"
    outlasts_plugin = False

    async def apply(self, control: GpuControl) -> None:
        await set_persistence(control, enabled=True)

    async def undo(self, control: GpuControl) -> None:
        await set_persistence(control, enabled=False)


def persistent_for_limits(gpus: Gpus) -> set[str]:
    with untracked():
        return {entry.gpu for entry in gpus.journal.entries(PersistenceOn)}


async def keep_persistent(gpus: Gpus, uuids: Iterable[str], limited: Collection[str]) -> None:
    """Turn the mode on for those of these GPUs that are `limited`, and undo that for the others.

    It is turned on only once, so that a tuning rule against it wins. Raises StartError while NVML is closed.
    """
    for uuid in sorted(uuids):
        with untracked():
            entries = [entry for entry in gpus.journal.entries(PersistenceOn) if entry.gpu == uuid]
        if (uuid in limited) == bool(entries):
            continue
        try:
            async with gpus.reserve([uuid], None) as reservation:
                if entries:
                    for _, error in await reservation.undo(entries):
                        raise error
                elif not await reservation.ask(uuid, "persistence_mode"):
                    await reservation.apply(uuid, PersistenceOn(), owner=_OWNER)
        except StartError:
            raise
        except (ChangeError, NvmlError) as error:  # the limits still hold while the agent has the GPU open
            log.warning("Cannot change persistence mode", gpu=uuid, reason=str(error))
