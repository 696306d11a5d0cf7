"""Gives each GPU an index that lasts, and keeps GPUs that stop answering in the inventory.

NVML closes the gap that a lost GPU leaves, so the agent numbers the GPUs itself and stores the numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache

from agent.host.store import FileFormat
from agent.model import problems
from agent.model.devices import Gpu, MigDevice, PciCard
from agent.model.findings import Finding
from agent.nvml.process import NO_PERMISSION, NvmlError
from agent.nvml.session import GpuUnresponsiveError


@dataclass(frozen=True, slots=True)
class StoredMigDevice:
    """A MIG device in gpus.json."""

    uuid: str
    index: int
    gpu_instance: int
    compute_instance: int
    profile: str
    memory_mib: int
    multiprocessors: int
    gpu_slices: int
    compute_slices: int
    engines: tuple[tuple[str, int], ...]
    profile_id: int | None = None
    start: int = 0
    size: int = 0


@dataclass(frozen=True, slots=True)
class StoredGpu:
    """A GPU in gpus.json. Sharing rules count absent GPUs too, so the file has more than the index."""

    uuid: str
    index: int
    minor: int
    name: str
    bus_id: str | None = None
    memory_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    numa_node: int | None = None
    clique: str | None = None
    mig_enabled: bool | None = None
    mig_devices: tuple[StoredMigDevice, ...] = ()
    nvml_index: int = 0
    serial: str | None = None
    unified_memory: bool = False
    dra_minor: int | None = None
    """The minor in its DRA names, once those have been published."""

    def to_model(self) -> Gpu:
        devices = tuple(MigDevice(**asdict(device)) for device in self.mig_devices)
        return replace(Gpu(**asdict(self)), mig_devices=devices, dra_minor=None)


GPUS_FILE = FileFormat("gpus.json", tuple[StoredGpu, ...])


@lru_cache(maxsize=64)  # each scan saves the GPUs, and they seldom change
def stored_gpu(gpu: Gpu, dra_minor: int | None) -> StoredGpu:
    devices = tuple(StoredMigDevice(**asdict(device)) for device in gpu.mig_devices)
    stored = {field.name: getattr(gpu, field.name) for field in fields(StoredGpu)}
    return replace(StoredGpu(**stored), mig_devices=devices, dra_minor=dra_minor)


def numbered(
    answering: Sequence[Gpu], known: Sequence[Gpu], cards: Sequence[PciCard], nvml_count: int
) -> tuple[list[Gpu], list[Gpu]]:
    """Return the GPUs that answer, with their lasting indices, and the absent ones, which keep theirs.

    A GPU is known by its UUID. A new card in a known slot replaces the old one, and takes its index.
    """
    by_uuid = {gpu.uuid: gpu.index for gpu in known}
    indices = {gpu.uuid: by_uuid[gpu.uuid] for gpu in answering if gpu.uuid in by_uuid}
    is_this_machine = bool(indices) or not answering
    by_slot = {gpu.bus_id: gpu.index for gpu in known if gpu.bus_id and gpu.uuid not in indices}
    for gpu in answering:
        if gpu.uuid not in indices and gpu.bus_id in by_slot:
            indices[gpu.uuid] = by_slot.pop(gpu.bus_id)
    # With no card in common, the record is another machine's, as after a cloned disk or a moved VM.
    absent = [gpu for gpu in known if is_this_machine and gpu.index not in indices.values()]

    # NVML counts in the order of the bus. If it lists too few, the bus tells where the gaps are.
    bound = sorted(card.bus_id for card in cards if card.kernel_driver == "nvidia")
    taken = {*indices.values(), *(gpu.index for gpu in absent)}
    for gpu in answering:
        if gpu.uuid not in indices:
            index = bound.index(gpu.bus_id) if len(bound) > nvml_count and gpu.bus_id in bound else gpu.index
            indices[gpu.uuid] = max(taken) + 1 if index in taken else index
            taken.add(indices[gpu.uuid])
    return [replace(gpu, index=indices[gpu.uuid]) for gpu in answering], absent


def dra_minors(gpus: Sequence[Gpu], published: Mapping[int, int]) -> dict[int, int]:
    """Return by index the minor in each GPU's DRA names.

    Minors can change at a reboot or a return from VFIO, but a claim keeps the name that it was allocated.
    """
    minors, own = dict(published), [gpu.minor for gpu in gpus]
    for gpu in gpus:
        is_taken = gpu.minor in minors.values()
        minors.setdefault(gpu.index, max(*own, *minors.values()) + 1 if is_taken else gpu.minor)
    return minors


def with_dra_minors(gpus: Sequence[Gpu], published: Mapping[int, int]) -> list[Gpu]:
    minors = dra_minors(gpus, published)
    return [replace(it, dra_minor=None if minors[it.index] == it.minor else minors[it.index]) for it in gpus]


def with_failed(
    known: Sequence[Gpu], answering: Sequence[Gpu], failures: Mapping[int, NvmlError]
) -> tuple[list[Gpu], list[Finding]]:
    """Return the inventory, in which a GPU that has stopped answering stays, and a finding for each."""
    indices, minors = {gpu.index for gpu in answering}, {gpu.minor for gpu in answering}
    # A GPU whose device node now belongs to another must go, or its name would lead to that one.
    gone = [gpu for gpu in known if gpu.index not in indices and gpu.minor not in minors]
    findings = [_failed(gpu, failures.get(gpu.nvml_index)) for gpu in gone]
    for index in sorted(failures.keys() - {gpu.nvml_index for gpu in gone}):
        denied = failures[index].code == NO_PERMISSION  # the hardware is not at fault
        problem = problems.GPU_INACCESSIBLE if denied else problems.GPU_UNIDENTIFIED
        findings.append(problem.found(f"GPU {index}: {failures[index]}."))
    return sorted((*answering, *gone), key=lambda gpu: gpu.index), findings


def not_taken(cards: Sequence[PciCard], gpus: Sequence[Gpu], nvml_count: int) -> Iterator[Finding]:
    """Report each GPU on the PCI bus that NVML does not list."""
    listed = {gpu.bus_id for gpu in gpus}
    if None in listed:
        return
    # The module keeps a GPU that it failed to start. A display adapter is not served either, but is counted.
    all_started = sum(card.kernel_driver == "nvidia" for card in cards) <= nvml_count
    for card in cards:
        if card.bus_id not in listed and not (card.kernel_driver == "nvidia" and all_started):
            owner = f"is bound to {card.kernel_driver}" if card.kernel_driver else "has no kernel driver"
            message = f"The GPU at {card.bus_id} {owner}, and is not served."
            yield problems.GPU_NOT_TAKEN.found(message, device=card.bus_id)


def _failed(gpu: Gpu, error: NvmlError | None) -> Finding:
    problem = problems.GPU_UNRESPONSIVE if isinstance(error, GpuUnresponsiveError) else problems.GPU_FAILED
    message = f"GPU {gpu.index} ({gpu.bus_id or gpu.uuid}): {error or 'NVML no longer lists it'}."
    return problem.found(message, device=gpu.uuid)
