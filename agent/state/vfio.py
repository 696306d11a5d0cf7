"""Works out which GPUs are for virtual machines, and sets those apart in the inventory. No I/O."""

from collections.abc import Collection, Container, Iterator
from dataclasses import replace

from agent.model import problems
from agent.model.controls import VFIO_DEVICES, WORKLOAD_LABEL, ControlAnnotations
from agent.model.devices import Gpu, PciCard
from agent.model.findings import Finding, GpuApi
from agent.model.inventory import DriverState, Snapshot
from agent.model.selector import ALL, parse_terms, selects
from agent.model.vfio import VfioMode, is_vfio_driver
from agent.settings.core import Settings
from agent.settings.vfio import VfioSettings

_UNKNOWN_MINOR = -1


def vfio_terms(settings: Settings, requests: ControlAnnotations) -> tuple[str, ...]:
    """Return the selector in force. The annotation beats the GPU Operator's label, and that the setting."""
    if not (vfio := _if_enabled(settings)) or requests.labels.get(WORKLOAD_LABEL) == "vm-vgpu":
        return ()
    if VFIO_DEVICES in requests.annotations:
        return tuple(parse_terms(requests.annotations[VFIO_DEVICES])[0])
    if WORKLOAD_LABEL in requests.labels:
        return (ALL,) if requests.labels[WORKLOAD_LABEL] == "vm-passthrough" else ()
    return vfio.devices


def vfio_mode(settings: Settings) -> VfioMode | None:
    """Return how GPUs on VFIO are offered, or None if the plugin is off."""
    if not (vfio := _if_enabled(settings)):
        return None
    return vfio.mode or (VfioMode.KUBEVIRT if settings.serving(GpuApi.DEVICE_PLUGIN) else VfioMode.DRA)


def _if_enabled(settings: Settings) -> VfioSettings | None:
    vfio: VfioSettings | None = getattr(settings, "vfio", None)
    return vfio if vfio and vfio.enabled else None


def is_chosen(terms: Collection[str], gpu: Gpu) -> bool:
    # A GPU that the driver has never had is given an index only for display, and that can change.
    if gpu.minor == _UNKNOWN_MINOR:
        return ALL in terms or gpu.bus_id in terms
    return gpu.bus_id is not None and selects(terms, gpu, gpu)


def chosen_for_vms(snapshot: Snapshot, settings: Settings, requests: ControlAnnotations) -> list[Gpu]:
    terms = vfio_terms(settings, requests)
    return [gpu for gpu in snapshot.all_gpus if is_chosen(terms, gpu)]


def set_apart(snapshot: Snapshot, terms: Collection[str], moved: Collection[str] = ()) -> Snapshot:
    """Return the snapshot with its `detached` GPUs, and without the findings that their absence causes.

    `moved` has the addresses of the cards that the agent has taken from their driver, or is taking.
    """
    detached, intended = list[Gpu](), set[str | None]()
    for card, gpu in _off_the_driver(snapshot):
        if card.bus_id in moved or is_chosen(terms, gpu):
            intended |= {card.bus_id, gpu.uuid}
        if gpu.uuid in intended or is_vfio_driver(card.kernel_driver):
            detached.append(gpu)
    if not detached:
        return snapshot
    left = [gpu for gpu in snapshot.gpus if gpu in detached]
    explained = intended | {gpu.uuid for gpu in left}
    known = [card.bus_id for card in snapshot.cards]
    known += [gpu.bus_id for gpu in (*snapshot.gpus, *snapshot.absent) if gpu.bus_id]
    snapshot = replace(
        snapshot,
        gpus=tuple(gpu for gpu in snapshot.gpus if gpu not in left),
        absent=(*snapshot.absent, *left),
        detached=tuple(detached),
        addresses=tuple(sorted({*known, *moved})),
        findings=tuple(each for each in snapshot.findings if not each.device or each.device not in explained),
    )
    has_looked = snapshot.state in (DriverState.READY, DriverState.WAITING)
    if has_looked and not snapshot.gpus and intended >= {card.bus_id for card in snapshot.cards}:
        findings = (problems.ALL_FOR_VMS.found(),)
        return replace(snapshot, state=DriverState.NOT_NEEDED, driver=None, rejected=(), findings=findings)
    return snapshot


def _off_the_driver(snapshot: Snapshot) -> Iterator[tuple[PciCard, Gpu]]:
    """Yield each card that is not bound to nvidia, with the GPU that was last seen at its address."""
    known = {gpu.bus_id: gpu for gpu in (*snapshot.absent, *snapshot.gpus)}
    index = max((gpu.index for gpu in known.values()), default=-1)
    for card in snapshot.cards:
        if card.kernel_driver != "nvidia":
            if card.bus_id not in known:
                index += 1
                known[card.bus_id] = Gpu(card.bus_id, index, _UNKNOWN_MINOR, "unknown", card.bus_id)
            yield card, known[card.bus_id]


def vfio_objections(
    snapshot: Snapshot, settings: Settings, requests: ControlAnnotations, listed: Container[str]
) -> Iterator[Finding]:
    """Withhold each GPU from the use that it is not chosen for, also while it cannot be moved.

    `listed` has the UUIDs of those that are listed for virtual machines.
    """
    chosen = chosen_for_vms(snapshot, settings, requests)
    for gpu in snapshot.gpus:
        if gpu in chosen:
            yield problems.VFIO_CHANGING.found(f"GPU {gpu.index} is for virtual machines.", device=gpu.uuid)
    for gpu in snapshot.detached:
        if gpu.uuid in listed and gpu not in chosen:
            message = f"GPU {gpu.index} is no longer for virtual machines."
            yield problems.VFIO_CHANGING.found(message, device=gpu.uuid)
