"""The one place that decides what is on offer, under which name, and why not."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from agent.model import problems
from agent.model.assignments import DRA_DRIVER, REPLICA_SEPARATOR, Assignment, Sharing, api_of, device_of
from agent.model.controls import DRA_DEVICES, EXCLUDE, OUT_OF_SERVICE
from agent.model.devices import Gpu, MigDevice
from agent.model.findings import Finding, GpuApi
from agent.model.holders import Holders
from agent.model.inventory import Snapshot
from agent.model.selector import FORMS, parse_terms, selects
from agent.model.vfio import Passthrough, VfioMode
from agent.settings.core import Settings
from agent.settings.dra import names_mig_device
from agent.state.assignments import dra_assignments
from agent.state.vfio import vfio_mode

_ALSO_AGAINST_VFIO = {
    problem.code
    for problem in (
        problems.DRA_API_MISSING,
        problems.DRA_NEEDS_CDI,
        problems.DRA_TAKEN,
        problems.GPUS_PAUSED,
        problems.NO_GOOD_CONFIG,
        problems.NODE_NOT_READ,
        problems.STATE_UNREADABLE,
        problems.UNINSTALLING,
        problems.VGPU_HOST,
    )
}


@dataclass(frozen=True, slots=True)
class Offer:
    """A whole GPU or a MIG device."""

    uuid: str
    gpu_uuid: str
    numa_node: int | None
    replicas: int = 1
    withheld: tuple[Finding, ...] = ()
    sharing: Sharing = Sharing.NONE
    one_each: bool = False
    parts: tuple["Offer", ...] = ()
    """The MIG devices of a GPU that is DRA's."""
    degraded: tuple[Finding, ...] = ()
    """Why the device is given out only when no sound one is free."""
    passthrough: Passthrough | None = None

    @property
    def with_parts(self) -> tuple["Offer", ...]:
        return self, *self.parts

    @property
    def ids(self) -> tuple[str, ...]:
        """Return the device's IDs for the kubelet.

        They match NVIDIA's, so pods survive a switch of plugin.
        """
        if self.passthrough:
            return (self.passthrough.id,)
        return _replica_ids(self.uuid, self.replicas) if self.replicas > 1 else (self.uuid,)


@lru_cache(maxsize=256)
def _replica_ids(uuid: str, replicas: int) -> tuple[str, ...]:
    return tuple(f"{uuid}{REPLICA_SEPARATOR}{n}" for n in range(replicas))


@dataclass(frozen=True, slots=True)
class Offers:
    resources: Mapping[str, tuple[Offer, ...]] = field(default_factory=dict)
    kept: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By resource, IDs that are not on offer, but stay healthy for the pods that hold them.

    A kubelet that restarts admits each pod again, and fails one whose IDs are unhealthy or gone.
    """
    spare: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By resource, free replicas that are left out while pods hold others beyond the device's number."""

    @property
    def awaits_checks(self) -> bool:
        """Say whether some device is withheld only until its first CUDA check is over."""
        reasons = (
            offer.withheld[0] for offers in self.resources.values() for offer in offers if offer.withheld
        )
        return any(reason.code == problems.CUDA_CHECK_PENDING.code for reason in reasons)

    def healthy(self, resource: str) -> int:
        """Return the number of healthy IDs as the kubelet counts them, whether or not pods hold them."""
        return self.available(resource) + len(self.kept.get(resource, ())) - len(self.spare.get(resource, ()))

    def available(self, resource: str) -> int:
        return sum(offer.replicas for offer in self.resources.get(resource, ()) if not offer.withheld)


def derive_offers(
    gpus: tuple[Gpu, ...],
    assignments: Mapping[str, Assignment],
    deliverable: Container[str],
    findings: Iterable[Finding],
    unchecked: Container[str] = (),
) -> Offers:
    """Work out which devices are listed, and which of those are withheld.

    A device is listed once it has an assignment and can be given to a pod. After that it is only withheld.
    """
    reasons, existing = defaultdict(list), {device.uuid for _, device in all_devices(gpus)}
    for finding in findings:
        if finding.withholds or finding.degrades:
            passes_to_gpu = finding.parent and finding.device not in existing
            reasons[finding.parent if passes_to_gpu else finding.device].append(finding)

    def offer(gpu: Gpu, device: Gpu | MigDevice, assignment: Assignment) -> Offer:
        companions = (other.uuid for other in gpus if other.offered_with == gpu.uuid)
        scopes = dict.fromkeys((None, gpu.uuid, device.uuid, *companions))
        apis = (None, api_of(assignment.resource))
        found = [finding for scope in scopes for finding in reasons[scope] if finding.api in apis]
        withheld = tuple(finding for finding in found if finding.withholds)
        if not withheld and gpu.uuid in unchecked:  # any other reason may be why it is not checked yet
            withheld = (problems.CUDA_CHECK_PENDING.found(device=gpu.uuid),)
        parts = gpu.mig_devices if device is gpu and assignment.resource == DRA_DRIVER else ()
        return Offer(
            device.uuid,
            gpu.uuid,
            gpu.numa_node,
            assignment.replicas,
            withheld,
            assignment.sharing,
            assignment.one_each,
            tuple(offer(gpu, part, assignment) for part in parts),
            tuple(finding for finding in found if finding.degrades),
        )

    resources = defaultdict(list)
    for gpu, device in all_devices(gpus):
        if (assignment := assignments.get(device.uuid)) and device.uuid in deliverable:
            resources[assignment.resource].append(offer(gpu, device, assignment))
    return Offers({name: tuple(offers) for name, offers in resources.items()})


def with_passthrough(
    offers: Offers, devices: Mapping[str, Passthrough], snapshot: Snapshot, findings: Sequence[Finding]
) -> Offers:
    """Add the GPUs that are on VFIO. Nothing that ails NVIDIA's driver withholds those."""
    resources = dict(offers.resources)
    for gpu, card in snapshot.on_vfio:
        if (device := devices.get(gpu.uuid)) and device.card == card:
            found = [
                each
                for each in findings
                if each.api in (None, api_of(device.resource))
                and (each.device == gpu.uuid if each.device else each.code in _ALSO_AGAINST_VFIO)
            ]
            withheld, degraded = (
                tuple(it for it in found if it.withholds),
                tuple(it for it in found if it.degrades),
            )
            offer = Offer(
                gpu.uuid, gpu.uuid, device.gpu.numa_node, 1, withheld, degraded=degraded, passthrough=device
            )
            resources[device.resource] = (*resources.get(device.resource, ()), offer)
    return Offers(resources)


def with_held(offers: Offers, holders: Holders) -> Offers:
    """Adjust the offers for the IDs that pods hold.

    Withholding a healthy device must not harm the pod that has it, and must let no other pod in.
    """
    held = defaultdict[tuple[str, str], set[str]](set)
    for allocation in holders.allocations:
        for id_ in allocation.ids - holders.forgotten if allocation.resource != DRA_DRIVER else ():
            device, _, foreign = id_.partition(REPLICA_SEPARATOR)
            held[allocation.resource, device].add(foreign if foreign in allocation.foreign_ids else id_)
    kept, spare = defaultdict[str, frozenset[str]](frozenset), defaultdict[str, frozenset[str]](frozenset)
    for resource, listed in offers.resources.items():
        for offer in listed:
            ids = held.get((resource, offer.uuid))
            if not ids or any(map(_is_fault, offer.withheld)):
                continue
            if offer.withheld:
                kept[resource] |= ids
            elif beyond := ids.difference(offer.ids):
                kept[resource] |= beyond
                spare[resource] |= set([id_ for id_ in offer.ids if id_ not in ids][-len(beyond) :])
    # With its stored assignment lost, a device is listed only under the name that it is to get.
    withheld = {
        part.uuid
        for listed in offers.resources.values()
        for offer in listed
        for part in offer.with_parts
        if part.withheld and not any(map(_is_fault, part.withheld))
    }
    for allocation in holders.allocations if withheld else ():
        ours = {id_ for id_ in allocation.ids - holders.forgotten if device_of(id_) in withheld}
        is_foreign = allocation.inherited or allocation.fits_no_role
        if ours and allocation.resource != DRA_DRIVER and not is_foreign:
            kept[allocation.resource] |= ours
    return Offers(offers.resources, dict(kept), dict(spare))


def _is_fault(finding: Finding) -> bool:
    """Say whether the finding means that the device itself is broken."""
    return finding.withdraws and finding.code not in problems.OF_THE_CONFIG


def all_devices(gpus: Iterable[Gpu]) -> Iterator[tuple[Gpu, Gpu | MigDevice]]:
    return ((gpu, device) for gpu in gpus for device in gpu.devices)


def objections(
    gpus: tuple[Gpu, ...], settings: Settings, annotations: Mapping[str, str], detached: tuple[Gpu, ...] = ()
) -> Iterator[Finding]:
    """Yield the reasons to withhold devices that follow from the settings and the Node alone."""
    for_claims = dra_assignments(gpus, settings, annotations)
    others = tuple(gpu for gpu in gpus if gpu.uuid not in for_claims)
    if settings.mig_strategy == "single" and (flaw := single_strategy_flaw(others)):
        yield problems.MIG_LAYOUT_INVALID.found(f"The MIG strategy is `single`, but {flaw}.")
    for gpu in others if settings.mig_strategy == "none" else ():
        if gpu.mig_enabled:
            message = f"GPU {gpu.index} has MIG on, so no pod could use it whole, and migStrategy is `none`."
            yield problems.MIG_NOT_OFFERED.found(message, device=gpu.uuid)
    if settings.serving(GpuApi.DRA):
        split, complaints = read_selector(annotations, DRA_DEVICES, (*gpus, *detached))
        yield from complaints
        for part in list(filter(names_mig_device, split))[:5]:
            message = f"The annotation {DRA_DEVICES} has the MIG device {part}, but it takes whole GPUs."
            yield problems.ANNOTATION_IGNORED.found(message)
        if gpus and not for_claims and vfio_mode(settings) is not VfioMode.DRA:
            yield problems.DRA_HAS_NO_GPUS.found()
    annotated, complaints = read_selector(annotations, EXCLUDE, (*gpus, *detached))
    yield from complaints
    sources = {"the setting `exclude`": settings.exclude, f"the annotation {EXCLUDE}": annotated}
    for source, terms in sources.items():
        for gpu, device in selected(terms, (*gpus, *detached)):
            message = f"{gpu.name_of(device)} is excluded by {source}."
            yield problems.EXCLUDED.found(message, device=device.uuid)


def out_of_service(snapshot: Snapshot, annotations: Mapping[str, str]) -> Iterator[Finding]:
    """Withdraw the devices that an administrator has listed, also those on VFIO."""
    terms, complaints = read_selector(annotations, OUT_OF_SERVICE, (*snapshot.all_gpus, *snapshot.absent))
    yield from complaints
    for gpu, device in selected(terms, snapshot.all_gpus):
        message = f"{gpu.name_of(device)} ({device.uuid}) is listed in {OUT_OF_SERVICE}."
        yield problems.OUT_OF_SERVICE.found(message, device=device.uuid)


def selected(terms: Iterable[str], gpus: Iterable[Gpu]) -> Iterator[tuple[Gpu, Gpu | MigDevice]]:
    """Yield the devices that the terms select. A GPU that is selected whole stands for its MIG devices."""
    for gpu, device in all_devices(gpus if terms else ()):
        if selects(terms, gpu, device) and (device is gpu or not selects(terms, gpu, gpu)):
            yield gpu, device


def read_selector(
    annotations: Mapping[str, str], key: str, gpus: tuple[Gpu, ...]
) -> tuple[list[str], list[Finding]]:
    """Return an annotation's valid terms, which still apply, and findings about the others."""
    terms, bad = parse_terms(annotations.get(key, ""))
    messages = [f"The annotation {key} has {term[:80]!r}, which is not {FORMS}." for term in bad]
    if gpus:
        unmatched = (term for term in terms if not any(selected([term], gpus)))
        messages += [
            f"The annotation {key} has {term[:80]!r}, which is no GPU of this node." for term in unmatched
        ]
    return terms, list(map(problems.ANNOTATION_IGNORED.found, messages[:5]))


def single_strategy_flaw(gpus: tuple[Gpu, ...]) -> str | None:
    split = [gpu for gpu in gpus if gpu.mig_enabled]
    if not split:
        return None
    if empty := [gpu for gpu in split if not gpu.mig_devices]:
        return f"GPU {empty[0].index} has MIG on and no instances"
    if len(split) < len(gpus):
        return "only some GPUs have MIG on"
    profiles = sorted({device.profile for gpu in split for device in gpu.mig_devices})
    return f"there are several profiles: {', '.join(profiles)}" if len(profiles) > 1 else None
