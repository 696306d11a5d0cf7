"""MIG layouts: where instances sit on a GPU, and the capability nodes that guard them."""

import uuid
from collections import Counter
from collections.abc import Sequence

from agent.errors import UsageError
from agent.sim.choices import one_of
from agent.sim.hardware import Profile
from agent.sim.state import Gpu, MigDevice

MAX_DEVICES = 7
MEMORY_SLICES = 8
GPU_INSTANCE_IDS = 15
COMPUTE_INSTANCE_IDS = 8
CONFIG_MINOR, MONITOR_MINOR = 1, 2


def lay_out(gpu: Gpu, names: Sequence[str] | None) -> list[MigDevice] | None:
    """The devices of a layout, in the order given. Those that the GPU has stay put where they can."""
    if names is None:
        return None
    known = {profile.name: profile for profile in gpu.spec.profiles}
    if not known:
        raise UsageError(f"GPU {gpu.index} ({gpu.name}) has no MIG. The models a100 and h100 do.")
    profiles = [known[one_of(name, known, f"{gpu.model} MIG profile")] for name in names]
    too_many = any(count > profile.shape.limit for profile, count in Counter(profiles).items())
    starts = None if too_many else _place(gpu, profiles, frozenset())
    if starts is None:
        raise UsageError(f"{', '.join(names)} do not fit on GPU {gpu.index} ({gpu.name}) together.")
    return [_device(gpu, profile, start) for profile, start in zip(profiles, starts, strict=True)]


def capability_minor(gpu_minor: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    per_instance = 1 + COMPUTE_INSTANCE_IDS
    minor = MONITOR_MINOR + 1 + (gpu_minor * GPU_INSTANCE_IDS + gpu_instance) * per_instance
    return minor if compute_instance is None else minor + 1 + compute_instance


def capability_minors(gpu: Gpu, device: MigDevice) -> tuple[int, int]:
    return (
        capability_minor(gpu.minor, device.gpu_instance),
        capability_minor(gpu.minor, device.gpu_instance, device.compute_instance),
    )


def _place(gpu: Gpu, profiles: list[Profile], taken: frozenset[int]) -> list[int] | None:
    if not profiles:
        return []
    first, *rest = profiles
    present = {device.start for device in gpu.mig or () if device.profile == first.name}
    for start in sorted(first.shape.starts, key=lambda start: start not in present):
        slices = frozenset(range(start, start + first.shape.size))
        if not slices & taken and (others := _place(gpu, rest, taken | slices)) is not None:
            return [start, *others]
    return None


def _device(gpu: Gpu, profile: Profile, start: int) -> MigDevice:
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{gpu.uuid}/{profile.name}/{start}")
    # Ids number a binary tree over the memory slices: 0 is all of them, 1 and 2 the halves, and so on.
    gpu_instance = (MEMORY_SLICES + start) // profile.shape.size - 1
    return MigDevice(profile.name, start, f"MIG-{identity}", gpu_instance)
