"""What a GPU container gets. `docs/injection.md` gives the reasons."""

import posixpath
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from agent.model import devices, problems
from agent.model.devices import DeviceNode
from agent.model.driver import Capability, Driver
from agent.model.findings import Finding
from agent.model.injection import Mount, Plan, PlannedDevice
from agent.model.inventory import Snapshot
from agent.model.paths import STATE_DIR, ContainerPath, HostPath, under
from agent.services.driver.layouts import TRIPLET
from agent.settings.core import InjectionSettings

EMPTY_DIRECTORY = under(STATE_DIR, "mounts/v1/.empty-directory")
GDS_FILES = ("/run/udev", "/etc/cufile.json")

# The first two are built into the loaders of the Debian and Red Hat families, and so need no cache.
_SYSTEM_DIRS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")
_NVIDIA_DIR = "/usr/local/nvidia"
# The names that NVIDIA's hook would have made as links, by library.
_OTHER_NAMES = {
    "libcuda": "libcuda.so",
    "libnvidia-ml": "libnvidia-ml.so",
    "libnvidia-opticalflow": "libnvidia-opticalflow.so",
    "libGLX_nvidia": "libGLX_indirect.so.0",
    "libnvidia-allocator": "gbm/nvidia-drm_gbm.so",
}
_CONTROL_NODES = (devices.CONTROL_NODE, devices.UVM_NODE, devices.UVM_TOOLS_NODE, devices.MODESET_NODE)


def make_plan(
    snapshot: Snapshot, driver: Driver, settings: InjectionSettings, gds_files: Mapping[str, HostPath]
) -> tuple[Plan, list[Finding]]:
    mounts = [*_library_mounts(driver, settings), *_file_mounts(driver, settings)]
    if settings.gds:
        mounts += [Mount(source, ContainerPath(target)) for target, source in gds_files.items()]
    if settings.mask_cuda_compat:
        mounts.append(Mount(EMPTY_DIRECTORY, ContainerPath("/usr/local/cuda/compat")))
    optional_nodes, findings = _optional_nodes(snapshot, settings)
    plan = Plan(
        env={
            # CUDA images say `all`. Where NVIDIA's runtime is the default, it would act on that.
            "NVIDIA_VISIBLE_DEVICES": "void",
            # Triton reads ld.so.cache, and never looks where the loader does.
            "TRITON_LIBCUDA_PATH": _library_dirs(settings)[-1],
        },
        mounts=tuple({mount.target: mount for mount in mounts}.values()),
        control_nodes=tuple(snapshot.nodes[path] for path in _CONTROL_NODES if path in snapshot.nodes),
        optional_nodes=optional_nodes,
        hooks=_hooks(driver, settings),
        devices=dict(_devices(snapshot, graphics=has_graphics(settings))),
    )
    return plan, findings


def has_graphics(settings: InjectionSettings) -> bool:
    return Capability.GRAPHICS in settings.capabilities or Capability.DISPLAY in settings.capabilities


def _capabilities(settings: InjectionSettings) -> set[Capability]:
    return {*settings.capabilities, *([Capability.GRAPHICS] if has_graphics(settings) else [])}


def _library_dirs(settings: InjectionSettings) -> list[str]:
    return [
        *(["/usr/lib"] if settings.usr_lib else []),
        *_SYSTEM_DIRS,
        *([f"{_NVIDIA_DIR}/lib64"] if settings.usr_local_nvidia else []),
    ]


def _library_mounts(driver: Driver, settings: InjectionSettings) -> Iterator[Mount]:
    wanted = _capabilities(settings)
    if wanted & {Capability.VIDEO, Capability.GRAPHICS}:  # their libraries load the compute ones
        wanted.add(Capability.COMPUTE)
    for library in driver.libraries:
        if library.capability in wanted:
            names = [posixpath.join(library.subdirectory, library.soname)]
            if other := _OTHER_NAMES.get(library.soname.partition(".so")[0]):
                names.append(other)
            if settings.versioned_names:
                names.append(posixpath.join(library.subdirectory, posixpath.basename(library.path)))
            for directory in _library_dirs(settings):
                yield from (Mount(library.path, ContainerPath(f"{directory}/{name}")) for name in names)


def _file_mounts(driver: Driver, settings: InjectionSettings) -> Iterator[Mount]:
    for file in driver.files:
        if file.capability is None or file.capability in _capabilities(settings):
            yield Mount(file.path, file.target, file.writable)
            if settings.usr_local_nvidia and file.target.startswith("/usr/bin/"):
                yield Mount(file.path, ContainerPath(_NVIDIA_DIR + file.target.removeprefix("/usr")))


def _optional_nodes(
    snapshot: Snapshot, settings: InjectionSettings
) -> tuple[tuple[DeviceNode, ...], list[Finding]]:
    groups = (
        (settings.gds, "GDS", ("/dev/nvidia-fs*",)),
        (settings.mofed, "MOFED", ("/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm")),
        (settings.gdrcopy, "GDRCopy", ("/dev/gdrdrv",)),
        (settings.nvswitch, "NVSwitch", ("/dev/nvidia-nvswitch*",)),
        (settings.imex_channels, "IMEX", (devices.IMEX_CHANNEL_NODE,)),
    )
    nodes, findings = [], []
    for wanted, name, patterns in groups:
        if wanted:
            found = [
                node for path, node in snapshot.nodes.items() if any(fnmatchcase(path, p) for p in patterns)
            ]
            nodes += found
            if not found and name == "IMEX" and settings.imex_required:
                findings.append(problems.IMEX_CHANNEL_MISSING.found())
            elif not found:
                findings.append(
                    problems.OPTION_UNAVAILABLE.found(f"{name} is on, but there is no {patterns[0]}.")
                )
    return tuple(nodes), findings


def _hooks(driver: Driver, settings: InjectionSettings) -> tuple[tuple[str, ...], ...]:
    if settings.hook is None:
        return ()
    program = (settings.hook, "hook") if settings.hook.endswith("/nvidia-ctk") else (settings.hook,)
    return (
        (*program, "enable-cuda-compat", f"--host-driver-version={driver.version}"),
        (*program, "update-ldcache", *(f"--folder={directory}" for directory in _SYSTEM_DIRS)),
    )


def _devices(snapshot: Snapshot, *, graphics: bool) -> Iterator[tuple[str, PlannedDevice]]:
    def nodes(uuid: str) -> tuple[DeviceNode, ...]:
        paths = (path for path in snapshot.device_paths.get(uuid, ()) if graphics or "/dri/" not in path)
        return tuple(snapshot.nodes[path] for path in paths if path in snapshot.nodes)

    for gpu in snapshot.gpus:
        yield gpu.uuid, PlannedDevice(str(gpu.index), gpu.minor, nodes(gpu.uuid))
        for device in gpu.mig_devices:
            yield device.uuid, PlannedDevice(f"{gpu.index}:{device.index}", gpu.minor, nodes(device.uuid))
