"""The one place that decides what is on offer, under which name, and why not."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from agent.model import problems
from agent.model.devices import Gpu, MigDevice
from agent.model.findings import Finding
from agent.settings.core import MigStrategy, Settings

GPU_RESOURCE = "nvidia.com/gpu"
REPLICA_SEPARATOR = "::"


@dataclass(frozen=True, slots=True)
class Offer:
    """A whole GPU or a MIG device."""

    uuid: str
    gpu_uuid: str
    numa_node: int | None
    replicas: int = 1
    withheld: tuple[Finding, ...] = ()

    @property
    def ids(self) -> list[str]:
        """What the kubelet calls it. These are NVIDIA's IDs, so pods outlive a switch of plugin."""
        if self.replicas == 1:
            return [self.uuid]
        return [f"{self.uuid}{REPLICA_SEPARATOR}{n}" for n in range(self.replicas)]


@dataclass(frozen=True, slots=True)
class Offers:
    resources: Mapping[str, tuple[Offer, ...]] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def available(self, resource: str) -> int:
        return sum(offer.replicas for offer in self.resources.get(resource, ()) if not offer.withheld)


def derive_offers(
    gpus: tuple[Gpu, ...], deliverable: Container[str], findings: Iterable[Finding], settings: Settings
) -> Offers:
    """A device is listed once it can be handed to a container, and from then on only ever withheld."""
    own = []
    if settings.mig_strategy == "single" and (flaw := single_strategy_flaw(gpus)):
        own.append(problems.MIG_LAYOUT_INVALID.found(f"The MIG strategy is `single`, but {flaw}."))
    reasons = defaultdict(list)
    for finding in (*findings, *own):
        if finding.withholds:
            reasons[finding.device].append(finding)

    resources = defaultdict(list)
    for resource, gpu, device in _devices(gpus, settings.mig_strategy):
        if device.uuid in deliverable:
            scopes = dict.fromkeys((None, gpu.uuid, device.uuid))
            withheld = tuple(finding for scope in scopes for finding in reasons[scope])
            resources[resource].append(Offer(device.uuid, gpu.uuid, gpu.numa_node, withheld=withheld))
    return Offers({name: tuple(offers) for name, offers in resources.items()}, tuple(own))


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


def _devices(gpus: tuple[Gpu, ...], strategy: MigStrategy) -> Iterator[tuple[str, Gpu, Gpu | MigDevice]]:
    for gpu in gpus:
        if strategy == "none" or not gpu.mig_enabled:
            yield GPU_RESOURCE, gpu, gpu
            continue
        for device in gpu.mig_devices:
            mixed = f"nvidia.com/mig-{device.profile.replace('+', '.')}"
            yield GPU_RESOURCE if strategy == "single" else mixed, gpu, device
