"""Reading MIG: the mode, profiles, instances and MIG devices."""

from agent.sim.hardware import Profile
from agent.sim.mig import MAX_DEVICES
from agent.sim.nvml import structs
from agent.sim.nvml.calls import Call, Out, Wide, answers
from agent.sim.nvml.codes import Code, NvmlError
from agent.sim.nvml.handles import ComputeInstance, Device, GpuInstance
from agent.sim.nvml.system import hand_out
from agent.sim.state import Gpu, MigDevice

# Beyond these indices the driver says "invalid argument", and below them "not supported".
_GPU_PROFILE_INDICES, _COMPUTE_PROFILE_INDICES = 10, 8
_SLICES_BY_COMPUTE_PROFILE = (1, 2, 3, 4, 7)  # A compute profile's id is its index.


@answers("nvmlDeviceGetMigMode")
def mode(call: Call, gpu: Gpu, current: Out, pending: Out) -> None:
    _profiles(gpu)
    current.put_uint(gpu.mig is not None)
    pending.put_uint(gpu.mig is not None)


@answers("nvmlDeviceGetMaxMigDeviceCount")
def max_devices(call: Call, gpu: Gpu, count: Out) -> None:
    count.put_uint(MAX_DEVICES if gpu.spec.profiles else 0)


@answers("nvmlDeviceGetMigDeviceHandleByIndex")
def device_by_index(call: Call, gpu: Gpu, index: int, handle: Out) -> None:
    _profiles(gpu)
    if index >= MAX_DEVICES:
        raise NvmlError(Code.INVALID_ARGUMENT)
    if not gpu.mig or index >= len(gpu.mig):
        raise NvmlError(Code.NOT_FOUND)
    hand_out(call, Device(gpu, gpu.mig[index]), handle)


@answers("nvmlDeviceIsMigDeviceHandle")
def is_mig_device(call: Call, device: Device, answer: Out) -> None:
    answer.put_uint(device.mig is not None)


@answers("nvmlDeviceGetDeviceHandleFromMigDeviceHandle")
def parent(call: Call, device: Device, handle: Out) -> None:
    _mig_of(device)
    handle.put_handle(Device(device.gpu))


@answers("nvmlDeviceGetGpuInstanceId")
def gpu_instance_id(call: Call, device: Device, number: Out) -> None:
    number.put_uint(_mig_of(device).gpu_instance)


@answers("nvmlDeviceGetComputeInstanceId")
def compute_instance_id(call: Call, device: Device, number: Out) -> None:
    number.put_uint(_mig_of(device).compute_instance)


@answers("nvmlDeviceGetAttributes", "nvmlDeviceGetAttributes_v2")
def attributes(call: Call, device: Device, info: Out) -> None:
    profile = device.gpu.profile(_mig_of(device))
    slices = profile.shape.slices
    fields = profile.multiprocessors, *profile.engines, slices, slices, profile.memory_mib
    info.put(structs.DEVICE_ATTRIBUTES, *fields)


@answers("nvmlDeviceGetGpuInstanceProfileInfo")
def gpu_profile(call: Call, gpu: Gpu, index: int, info: Out) -> None:
    profile = _profile_at(gpu, index)
    info.put(structs.GPU_INSTANCE_PROFILE_INFO, profile.shape.id, False, *_figures(profile))


@answers("nvmlDeviceGetGpuInstanceProfileInfoV")
def versioned_gpu_profile(call: Call, gpu: Gpu, index: int, info: Out) -> None:
    profile = _profile_at(gpu, index)
    fields = *_figures(profile), f"MIG {profile.name}".encode()
    info.put_versioned(
        {
            2: (structs.GPU_INSTANCE_PROFILE_INFO_V2, (profile.shape.id, False, *fields)),
            3: (structs.GPU_INSTANCE_PROFILE_INFO_V3, (profile.shape.id, *fields, 0)),
        }
    )


@answers("nvmlDeviceGetGpuInstancePossiblePlacements_v2")
def placements(call: Call, gpu: Gpu, profile_id: int, array: Wide, count: Out) -> None:
    shape = _profile_with_id(gpu, profile_id).shape
    if array:  # Without one, the caller wants the count alone.
        places = (structs.GPU_INSTANCE_PLACEMENT.pack(start, shape.size) for start in shape.starts)
        Out(call.caller, array).put_bytes(b"".join(places))
    count.put_uint(len(shape.starts))


@answers("nvmlDeviceGetGpuInstances")
def gpu_instances(call: Call, gpu: Gpu, profile_id: int, array: Out, count: Out) -> None:
    name = _profile_with_id(gpu, profile_id).name
    found = [GpuInstance(gpu, mig) for mig in _devices(gpu) if mig.profile == name]
    array.put_bytes(b"".join(structs.HANDLE.pack(instance.handle) for instance in found))
    count.put_uint(len(found))


@answers("nvmlDeviceGetGpuInstanceById")
def gpu_instance_by_id(call: Call, gpu: Gpu, number: int, handle: Out) -> None:
    for mig in _devices(gpu):
        if mig.gpu_instance == number:
            return handle.put_handle(GpuInstance(gpu, mig))
    raise NvmlError(Code.NOT_FOUND)


@answers("nvmlGpuInstanceGetInfo")
def gpu_instance_info(call: Call, instance: GpuInstance, info: Out) -> None:
    gpu, mig = instance.gpu, instance.mig
    shape = gpu.profile(mig).shape
    info.put(structs.GPU_INSTANCE_INFO, Device(gpu).handle, mig.gpu_instance, shape.id, mig.start, shape.size)


@answers("nvmlGpuInstanceGetComputeInstanceProfileInfo")
def compute_profile(call: Call, instance: GpuInstance, index: int, engine: int, info: Out) -> None:
    fields, _name = _compute_profile(instance, index, engine)
    info.put(structs.COMPUTE_INSTANCE_PROFILE_INFO, *fields)


@answers("nvmlGpuInstanceGetComputeInstanceProfileInfoV")
def versioned_compute_profile(call: Call, instance: GpuInstance, index: int, engine: int, info: Out) -> None:
    fields, name = _compute_profile(instance, index, engine)
    info.put_versioned({2: (structs.COMPUTE_INSTANCE_PROFILE_INFO_V2, (*fields, name.encode()))})


@answers("nvmlGpuInstanceGetComputeInstances")
def compute_instances(call: Call, instance: GpuInstance, profile_id: int, array: Out, count: Out) -> None:
    _compute_profile(instance, profile_id, 0)
    present = profile_id == _filling_profile(instance)
    if present:
        array.put_handle(ComputeInstance(instance.gpu, instance.mig))
    count.put_uint(present)


@answers("nvmlGpuInstanceGetComputeInstanceById")
def compute_instance_by_id(call: Call, instance: GpuInstance, number: int, handle: Out) -> None:
    if number != instance.mig.compute_instance:
        raise NvmlError(Code.NOT_FOUND)
    handle.put_handle(ComputeInstance(instance.gpu, instance.mig))


@answers("nvmlComputeInstanceGetInfo", "nvmlComputeInstanceGetInfo_v2")
def compute_instance_info(call: Call, instance: ComputeInstance, info: Out) -> None:
    gpu, mig = instance.gpu, instance.mig
    owners = Device(gpu).handle, GpuInstance(gpu, mig).handle
    placement = 0, gpu.profile(mig).shape.slices
    info.put(
        structs.COMPUTE_INSTANCE_INFO, *owners, mig.compute_instance, _filling_profile(instance), *placement
    )


def _profiles(gpu: Gpu) -> tuple[Profile, ...]:
    if not gpu.spec.profiles:
        raise NvmlError(Code.NOT_SUPPORTED)
    return gpu.spec.profiles


def _devices(gpu: Gpu) -> list[MigDevice]:
    if gpu.mig is None:
        raise NvmlError(Code.NOT_SUPPORTED)
    return gpu.mig


def _mig_of(device: Device) -> MigDevice:
    if device.mig is None:
        raise NvmlError(Code.NOT_SUPPORTED)
    return device.mig


def _profile_at(gpu: Gpu, index: int) -> Profile:
    for profile in _profiles(gpu):
        if profile.shape.index == index:
            return profile
    raise NvmlError(Code.NOT_SUPPORTED if index < _GPU_PROFILE_INDICES else Code.INVALID_ARGUMENT)


def _profile_with_id(gpu: Gpu, profile_id: int) -> Profile:
    for profile in _profiles(gpu):
        if profile.shape.id == profile_id:
            return profile
    raise NvmlError(Code.INVALID_ARGUMENT)


def _figures(profile: Profile) -> tuple[int, ...]:
    shape = profile.shape
    return shape.slices, shape.limit, profile.multiprocessors, *profile.engines, profile.memory_mib


def _filling_profile(instance: GpuInstance | ComputeInstance) -> int:
    return _SLICES_BY_COMPUTE_PROFILE.index(instance.gpu.profile(instance.mig).shape.slices)


def _compute_profile(instance: GpuInstance, index: int, engine: int) -> tuple[tuple[int, ...], str]:
    if index >= _COMPUTE_PROFILE_INDICES or engine:
        raise NvmlError(Code.INVALID_ARGUMENT)
    if index > _filling_profile(instance):
        raise NvmlError(Code.NOT_SUPPORTED)
    profile = instance.gpu.profile(instance.mig)
    slices, whole = _SLICES_BY_COMPUTE_PROFILE[index], profile.shape.slices
    fields = index, slices, whole // slices, profile.multiprocessors * slices // whole, *profile.engines
    return fields, f"MIG {profile.name}" if slices == whole else f"MIG {slices}c.{profile.name}"
