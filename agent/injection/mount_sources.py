"""Keeps the files that Allocate replies mount, under names that outlast a driver upgrade.

The kubelet stores a plain Allocate reply and replays it whenever the container restarts. If that named
`libcuda.so.<old version>`, the runtime would make a directory of that name among the host's libraries.
So replies name links, whose own names hold no version, and the agent retargets those.
"""

import posixpath
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.injection.names import LOADER_CONFIG, OWN_LIBRARIES
from agent.model.devices import DeviceNode
from agent.model.injection import Finishing, Mount, Plan
from agent.model.paths import RUN_DIR, STATE_DIR, ContainerPath, HostPath, under

LINKS_DIRECTORY = under(STATE_DIR, "mounts/v1")
# Device numbers can change at a reboot, so these must not outlast one.
NODES_DIRECTORY = under(RUN_DIR, "nodes/v1")

LOADER_DIRECTORY = under(STATE_DIR, "loader/v1")
_LOADER_CONFIG_SOURCE, _LOADER_LINKS = under(LOADER_DIRECTORY, "ld.so.conf"), under(LOADER_DIRECTORY, "links")
LOADER_MOUNTS = (
    Mount(_LOADER_CONFIG_SOURCE, LOADER_CONFIG),
    Mount(_LOADER_LINKS, ContainerPath(OWN_LIBRARIES)),
)


def by_way_of_links(
    mounts: Iterable[Mount], version: str
) -> tuple[tuple[Mount, ...], dict[HostPath, HostPath]]:
    """Return the mounts with links as their sources, and where each link must lead."""
    link_of: dict[HostPath, HostPath] = {}
    linked = []
    for mount in mounts:
        if mount.source.startswith(STATE_DIR):
            linked.append(mount)
            continue
        if mount.source not in link_of:
            link_of[mount.source] = under(LINKS_DIRECTORY, _link_name(mount, version, taken=link_of.values()))
        linked.append(mount._replace(source=link_of[mount.source]))
    return tuple(linked), {link: source for source, link in link_of.items()}


def retarget(host: Host, links: dict[HostPath, HostPath]) -> None:
    """Make each link lead to its source. Raises OSError."""
    writer = HostWriter(host)
    earlier = [under(LINKS_DIRECTORY, name) for name in host.names(LINKS_DIRECTORY, "[!.]*")]
    for link in earlier:
        remove_stray_directory(writer.place(link))
    for link, source in links.items():
        writer.link(link, source)
    # A file that the new driver lacks must not keep an older pod's container from restarting.
    for link in earlier:
        if link not in links and not host.resolve(link):
            # Each has its own, or a container could write another's library through a socket's mount.
            empty = under(LINKS_DIRECTORY, f".empty-{posixpath.basename(link)}")
            writer.write(empty, b"")
            writer.link(link, host.resolve(empty) or empty)


def copy_nodes(host: Host, plan: Plan) -> dict[ContainerPath, DeviceNode]:
    """Make a node with the plan's mode for each that has another on the host. Raises OSError."""
    writer, copies = HostWriter(host), {}
    for node in (*plan.control_nodes, *(node for device in plan.devices.values() for node in device.nodes)):
        if node.for_group and node.numbers:
            path = under(NODES_DIRECTORY, node.path.removeprefix("/dev/").replace("/", "-"))
            writer.place(path).parent.chmod(0o700)  # the host's other users gain nothing
            entry = host.entry(path)
            if not entry or (entry.numbers, stat.S_IMODE(entry.mode)) != (node.numbers, node.mode):
                writer.device_node(path, node.numbers, node.mode, (0, 0))
            copies[node.path] = replace(node, host_path=path)
    return copies


def remove_stray_directory(path: Path) -> None:
    """Remove the directory that a runtime makes for a missing mount source. No rename can replace it."""
    if path.is_dir() and not path.is_symlink():
        path.rmdir()


def _link_name(mount: Mount, version: str, taken: Iterable[HostPath]) -> str:
    target = mount.target.replace(f".{version}", "").replace(f"/{version}/", "/")
    name = posixpath.basename(target)
    if name == "socket" or under(LINKS_DIRECTORY, name) in taken:
        return target.strip("/").replace("/", "-")
    return name


def write_loader_files(host: Host, plan: Finishing) -> None:
    """Write the loader's config and links for containers whose root is not finished. Raises OSError.

    The links of an earlier driver stay, for the containers that still run on it.
    """
    writer = HostWriter(host)
    remove_stray_directory(writer.place(_LOADER_CONFIG_SOURCE))
    writer.write(_LOADER_CONFIG_SOURCE, f"{OWN_LIBRARIES}\n".encode())
    host.resolve(_LOADER_CONFIG_SOURCE)  # so that a traced host notices if it is deleted
    by_link_name = {name: plan.libraries[soname] for name, soname in plan.link_names.items()}
    for name, destination in {**plan.libraries, **by_link_name}.items():
        writer.link(under(_LOADER_LINKS, name), HostPath(destination), absolute=True)
