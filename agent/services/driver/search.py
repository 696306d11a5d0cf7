"""Looking through each possible root for an NVML and a libcuda that match the loaded module."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass

from agent.host import loader
from agent.host.elf import NotUsableError, read_elf
from agent.host.tree import Host
from agent.model.devices import CONTROL_NODE
from agent.model.driver import Driver, Flaw, Rejection
from agent.model.paths import HOST_TOP, HostPath, under
from agent.services.driver import layouts

NVML, CUDA = "libnvidia-ml", "libcuda"
_VERSIONED = re.compile(rf"({NVML}|{CUDA})\.so\.(\d+(?:\.\d+){{1,2}})")


@dataclass(frozen=True, slots=True)
class Search:
    candidates: tuple[Driver, ...]
    """Best first. Their files are not collected yet, and NVML has not been tried."""
    rejected: tuple[Rejection, ...]


def search(host: Host, configured_root: HostPath | None, module_version: str | None) -> Search:
    """With no module version to go by, every complete set of libraries is a candidate."""
    candidates: dict[HostPath, Driver] = {}
    rejected: list[Rejection] = []
    seen = set()
    for root in dict.fromkeys(filter(None, (configured_root, _operator_root(host), *layouts.ROOTS))):
        resolved = host.resolve(root)
        if resolved is None:
            rejected.append(Rejection(root, Flaw.ABSENT, "does not exist"))
        elif resolved not in seen:
            seen.add(resolved)
            for driver in _drivers_in(host, resolved, module_version, rejected):
                candidates.setdefault(driver.nvml, driver)

    # A driver container that has gone can leave its files behind, but its device nodes went with it.
    def is_leftover(driver: Driver) -> bool:
        return bool(host.resolve(CONTROL_NODE)) and not host.resolve(under(driver.top, CONTROL_NODE))

    return Search(tuple(sorted(candidates.values(), key=is_leftover)), tuple(dict.fromkeys(rejected)))


def library_directories(host: Host, root: HostPath, top: HostPath) -> list[HostPath]:
    places = [path for pattern in layouts.LIBRARY_DIRS for path in host.glob(under(root, pattern), top)]
    if root == top:
        for library in loader.cached_libraries(host, top, (f"{NVML}.so", f"{CUDA}.so")):
            places.append(HostPath(posixpath.dirname(library)))
        places += loader.configured_directories(host, top)
    if root != HOST_TOP:
        places.append(root)
    return list(dict.fromkeys(filter(None, (host.resolve(place, top) for place in places))))


def _operator_root(host: Host) -> HostPath | None:
    # The file is meant for a shell to source. It is only ever parsed.
    found = re.search(
        r"""(?m)^NVIDIA_DRIVER_ROOT=["']?(/[^"'\s]*)""", host.text(layouts.OPERATOR_DRIVER_READY)
    )
    return HostPath(found[1]) if found else None


def _drivers_in(
    host: Host, root: HostPath, module_version: str | None, rejected: list[Rejection]
) -> list[Driver]:
    # A driver container is a whole OS, whose links mean its own /. A plain prefix has the host's.
    top = root if host.resolve(under(root, "usr"), root) else HOST_TOP
    before = len(rejected)
    versions: dict[str, dict[str, HostPath]] = defaultdict(dict)
    for directory in library_directories(host, root, top):
        for name in host.names(directory, "lib*.so*"):
            if name.partition(".so")[0] in (NVML, CUDA):
                try:
                    library, version, path = _inspect(host, under(directory, name), top)
                    versions[version].setdefault(library, path)
                except NotUsableError as error:
                    rejected.append(Rejection(under(directory, name), Flaw.UNUSABLE_FILE, str(error)))

    drivers = []
    for version in sorted(versions, key=lambda text: [int(part) for part in text.split(".")], reverse=True):
        found = versions[version]
        path = found.get(NVML) or found[CUDA]
        if module_version not in (None, version):
            reason = f"is version {version}, but the loaded module is {module_version}"
            rejected.append(Rejection(path, Flaw.WRONG_VERSION, reason))
        elif len(found) == 1:
            lacking = CUDA if NVML in found else NVML
            rejected.append(Rejection(path, Flaw.INCOMPLETE, f"has no {lacking}.so.{version} in {root}"))
        elif entry := host.entry(path):
            identity = (entry.device, entry.inode, *entry.version)
            drivers.append(Driver(version, root, top, found[NVML], found[CUDA], identity))
    if not drivers and len(rejected) == before:
        rejected.append(
            Rejection(root, Flaw.EMPTY, "holds no driver libraries" if host.names(root) else "is empty")
        )
    return drivers


def _inspect(host: Host, path: HostPath, top: HostPath) -> tuple[str, str, HostPath]:
    """The library that a name leads to, its version, and its real path."""
    resolved = host.resolve(path, top)
    entry = host.entry(resolved) if resolved else None
    if resolved is None or entry is None:
        raise NotUsableError("is a link to nothing")
    if not entry.is_file:
        raise NotUsableError("is not a file")
    directories = resolved.removeprefix(top).split("/")[:-1]
    if "stubs" in directories:
        raise NotUsableError("is a link-time stub of the CUDA toolkit")
    if "compat" in directories:
        raise NotUsableError("is a forward-compatibility copy, not the driver's own")
    named = _VERSIONED.fullmatch(posixpath.basename(resolved))
    if named is None:
        raise NotUsableError("does not lead to a file that ends in the driver's version")
    try:
        read_elf(host.local(resolved))
    except NotUsableError as error:
        raise NotUsableError(f"is {error}") from None
    return named[1], named[2], resolved
