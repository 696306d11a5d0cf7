"""Collecting the files of a driver that has been found: all that a container could need."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase

import orjson

from agent.host.elf import NotUsableError, read_elf
from agent.host.tree import Host
from agent.model.driver import Capability, Driver, DriverFile, Library
from agent.model.paths import ContainerPath, HostPath, under
from agent.services.driver import layouts
from agent.services.driver.search import library_directories

COMPUTE, UTILITY, VIDEO = Capability.COMPUTE, Capability.UTILITY, Capability.VIDEO
GRAPHICS, DISPLAY, NGX = Capability.GRAPHICS, Capability.DISPLAY, Capability.NGX

# Every `lib*.so.<version>` is taken, since each driver branch has its own set. This only sorts them,
# and one that it does not know counts as compute.
_CAPABILITIES = {
    UTILITY: "nvidia-ml nvidia-cfg nvidia-nscq",
    VIDEO: "nvcuvid nvidia-encode nvidia-opticalflow vdpau_nvidia",
    GRAPHICS: "*_nvidia nvidia-gl* nvidia-egl* nvidia-tls nvidia-rtcore nvoptix nvidia-fbc nvidia-ifr "
    "nvidia-cbl nvidia-vulkan-producer nvidia-vksc* nvidia-present nvidia-wayland* nvidia-api",
    NGX: "nvidia-ngx",
}
_OWN_VERSIONS = ("libnvidia-egl-*.so.*", "libnvidia-nvvm70.so.*", "libnvidia-api.so.*")
# The vendor-neutral loaders are the image's business, and the settings tool's GUI is nobody's.
_LEFT_OUT = ("GL", "EGL", "GLX", "OpenGL", "OpenCL", "GLESv1_CM", "GLESv2", "nvidia-gtk2", "nvidia-gtk3")

_PROGRAMS = {
    UTILITY: "nvidia-smi nvidia-debugdump nvidia-persistenced nv-fabricmanager nvidia-imex nvidia-imex-ctl",
    COMPUTE: "nvidia-cuda-mps-control nvidia-cuda-mps-server",
    DISPLAY: "nvidia-xconfig",
}
# Source below one of the data directories, the container's directory, the capability.
_DATA = (
    ("vulkan/icd.d/nvidia_icd*.json", "/etc/vulkan/icd.d", GRAPHICS),
    ("vulkan/implicit_layer.d/nvidia_layers*.json", "/etc/vulkan/implicit_layer.d", GRAPHICS),
    ("glvnd/egl_vendor.d/10_nvidia.json", "/usr/share/glvnd/egl_vendor.d", GRAPHICS),
    ("egl/egl_external_platform.d/*_nvidia_*.json", "/usr/share/egl/egl_external_platform.d", GRAPHICS),
    ("nvidia/nvoptix.bin", "/usr/share/nvidia", GRAPHICS),
    ("OpenCL/vendors/nvidia.icd", "/etc/OpenCL/vendors", COMPUTE),
    ("X11/xorg.conf.d/*nvidia*.conf", "/usr/share/X11/xorg.conf.d", DISPLAY),
)
_X_MODULE_DIRS = ("nvidia/xorg", "xorg/modules/drivers", "xorg/modules/extensions")
SOCKETS = ("nvidia-persistenced/socket", "nvidia-fabricmanager/socket")
_NIX_STORE = "/nix/store/"


def with_files(host: Host, driver: Driver) -> Driver:
    collector = _Collector(host, driver)
    libraries = collector.libraries()
    programs = list(collector.programs())
    data = list(collector.data())
    files = (
        *programs,
        *data,
        *collector.libraries_named_in(data, libraries),
        *collector.x_modules(),
        *collector.firmware(),
        *collector.sockets(),
        *collector.store_paths([library.path for library in libraries] + [file.path for file in programs]),
    )
    first_per_target = {file.target: file for file in reversed(files)}
    return replace(driver, libraries=libraries, files=tuple(reversed(first_per_target.values())))


def _capability(stem: str) -> Capability:
    for capability, patterns in _CAPABILITIES.items():
        if any(fnmatchcase(stem, pattern) for pattern in patterns.split()):
            return capability
    return COMPUTE


class _Collector:
    def __init__(self, host: Host, driver: Driver) -> None:
        self._host = host
        self._driver = driver
        real = (HostPath(posixpath.dirname(path)) for path in (driver.nvml, driver.cuda))
        self._directories = list(dict.fromkeys((*real, *library_directories(host, driver.root, driver.top))))
        self._prefix = posixpath.dirname(self._directories[0])

    def libraries(self) -> tuple[Library, ...]:
        patterns = (f"lib*.so.{self._driver.version}", *_OWN_VERSIONS)
        by_soname: dict[str, Library] = {}
        for directory in self._directories:
            for subdirectory in ("", "vdpau"):
                place = under(directory, subdirectory)
                for name in self._host.names(place, "lib*.so.*", self._driver.top):
                    wanted = any(fnmatchcase(name, pattern) for pattern in patterns)
                    if wanted and (library := self._library(under(place, name), subdirectory)):
                        by_soname.setdefault(library.soname, library)
        return tuple(by_soname.values())

    def _library(self, path: HostPath, subdirectory: str) -> Library | None:
        name = posixpath.basename(path)
        stem = name.removeprefix("lib").partition(".so")[0]
        resolved = self._file(path)
        if resolved is None or stem in _LEFT_OUT or {"stubs", "compat"} & set(resolved.split("/")[-3:]):
            return None
        try:
            soname = read_elf(self._host.local(resolved)).soname
        except NotUsableError:
            return None
        # These two are loaded by this name, whatever their files say.
        if resolved in (self._driver.nvml, self._driver.cuda):
            soname = f"lib{stem}.so.1"
        return Library(
            resolved, soname if soname and "/" not in soname else name, _capability(stem), subdirectory
        )

    def programs(self) -> Iterator[DriverFile]:
        for capability, names in _PROGRAMS.items():
            for name in names.split():
                places = (under(self._driver.root, directory, name) for directory in layouts.PROGRAM_DIRS)
                if path := next(filter(None, map(self._file, places)), None):
                    yield DriverFile(path, ContainerPath(f"/usr/bin/{name}"), capability)

    def data(self) -> Iterator[DriverFile]:
        directories = [under(self._driver.root, directory) for directory in layouts.DATA_DIRS]
        directories += [under(self._prefix, directory) for directory in layouts.PREFIX_DATA_DIRS]
        for pattern, target, capability in _DATA:
            for directory in directories:
                yield from self._matching(under(directory, pattern), target, capability)

    def libraries_named_in(
        self, data: list[DriverFile], libraries: tuple[Library, ...]
    ) -> Iterator[DriverFile]:
        """Some packages give the Vulkan and EGL loaders an absolute path, which must then exist."""
        by_soname = {library.soname: library for library in libraries}
        for file in data:
            with suppress(orjson.JSONDecodeError, LookupError, TypeError, AttributeError):
                if file.target.endswith(".json"):
                    named = orjson.loads(self._host.read(file.path) or b"")["ICD"]["library_path"]
                    if named.startswith("/"):
                        yield DriverFile(by_soname[posixpath.basename(named)].path, named, file.capability)

    def x_modules(self) -> Iterator[DriverFile]:
        """They keep their host paths, which the X configuration names."""
        for directory in self._directories:
            for place in (under(directory, subdirectory) for subdirectory in _X_MODULE_DIRS):
                target = under("/", place.removeprefix(self._driver.top))
                for name in ("nvidia_drv.so", f"libglxserver_nvidia.so.{self._driver.version}"):
                    if path := self._file(under(place, name)):
                        bare = name.removesuffix(f".{self._driver.version}")
                        yield DriverFile(path, ContainerPath(f"{target}/{bare}"), DISPLAY)

    def firmware(self) -> Iterator[DriverFile]:
        below = f"nvidia/{self._driver.version}"
        # A driver container writes a path here that already starts with its root.
        custom = self._host.text("/sys/module/firmware_class/parameters/path")
        directories = [custom] if custom.startswith(self._driver.top) else []
        kernel = os.uname().release
        directories += [
            under(self._driver.root, place.format(kernel=kernel)) for place in layouts.FIRMWARE_DIRS
        ]
        for directory in (*directories, under(self._prefix, layouts.PREFIX_FIRMWARE_DIR)):
            yield from self._matching(under(directory, below, "gsp*.bin"), f"/lib/firmware/{below}", None)

    def sockets(self) -> Iterator[DriverFile]:
        for name in SOCKETS:
            for directory in ("run", "var/run"):
                path = self._host.resolve(under(self._driver.top, directory, name), self._driver.top)
                if path and (entry := self._host.entry(path)) and entry.is_socket:
                    yield DriverFile(path, ContainerPath(f"/run/{name}"), None, writable=True)

    def store_paths(self, binaries: Iterable[HostPath]) -> Iterator[DriverFile]:
        """On NixOS, programs and libraries name their loader and one another by store path."""
        for binary in binaries:
            if binary.startswith(_NIX_STORE):
                with suppress(NotUsableError):
                    elf = read_elf(self._host.local(binary))
                    for path in (binary, elf.interpreter or "", *elf.search_path):
                        package = "/".join(path.split("/")[:4])
                        if path.startswith(_NIX_STORE) and (resolved := self._host.resolve(package)):
                            yield DriverFile(resolved, ContainerPath(package), None)

    def _matching(
        self, pattern: HostPath, target: str, capability: Capability | None
    ) -> Iterator[DriverFile]:
        for found in self._host.glob(pattern, self._driver.top):
            if path := self._file(found):
                yield DriverFile(path, ContainerPath(f"{target}/{posixpath.basename(found)}"), capability)

    def _file(self, path: HostPath) -> HostPath | None:
        resolved = self._host.resolve(path, self._driver.top)
        entry = self._host.entry(resolved) if resolved else None
        return resolved if entry and entry.is_file else None
