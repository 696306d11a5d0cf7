"""The config files of containerd, CRI-O and NVIDIA's toolkit. One that cannot be read says nothing."""

import posixpath
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agent.host.tree import Host
from agent.model.paths import HostPath, under
from agent.model.runtime import DEFAULT_CDI_DIRS, Runtime

# A distribution's own containerd comes first: the system's is then often Docker's.
CONTAINERD_FILES = (
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
)
_CRI_TABLES = ("io.containerd.cri.v1.runtime", "io.containerd.grpc.v1.cri", "cri")
_CRIO_FILE = "/etc/crio/crio.conf"
_CRIO_HOOKS = "/usr/share/containers/oci/hooks.d"
_TOOLKIT_FILE = "nvidia-container-runtime/config.toml"

Table = dict[str, Any]


def dig(table: Any, *keys: Any) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) and isinstance(key, str) else None
    return table


def cdi_dirs(value: Any) -> tuple[HostPath, ...]:
    paths = [path for path in value if str(path).startswith("/")] if isinstance(value, list) else []
    return tuple(HostPath(posixpath.normpath(path)) for path in paths) or DEFAULT_CDI_DIRS


def containerd_from_files(host: Host) -> Runtime | None:
    """Files can rule CDI out, but not in: the binary may be too old, or not restarted since."""
    for path in CONTAINERD_FILES:
        documents = list(_with_imports(host, path, set()))
        if documents and not any(map(_disables_cri, documents)):
            cri: Table = {}
            for document in documents:
                for name in _CRI_TABLES:
                    cri = _merged(cri, dig(document, "plugins", name))
            name = dig(cri, "containerd", "default_runtime_name") or "runc"
            return Runtime(
                "containerd",
                source=path,
                accepts_cdi=False if cri.get("enable_cdi") is False else None,
                cdi_dirs=cdi_dirs(cri.get("cdi_spec_dirs")),
                default_handler=str(
                    dig(cri, "containerd", "runtimes", name, "options", "BinaryName") or "runc"
                ),
            )
    return None


def with_crio_files(host: Host, runtime: Runtime) -> Runtime:
    table: Table = {}
    for path in (_CRIO_FILE, *host.glob(f"{_CRIO_FILE}.d/*")):
        table = _merged(table, dig(_toml(host, path), "crio", "runtime"))
    name = table.get("default_runtime", "crun")
    handler = str(dig(table, "runtimes", name, "runtime_path") or name)
    # NVIDIA's old OCI hook acts for every handler.
    hooked = any("nvidia" in hook for hook in host.names(_CRIO_HOOKS))
    return replace(
        runtime, cdi_dirs=cdi_dirs(table.get("cdi_spec_dirs")), default_handler=None if hooked else handler
    )


def with_toolkit(host: Host, runtime: Runtime) -> Runtime:
    """Add what the toolkit accepts, from the file that belongs to the default handler's binary."""
    if not (runtime.nvidia_is_default and runtime.default_handler):
        return runtime
    beside = under(posixpath.dirname(runtime.default_handler) or "/", ".config", _TOOLKIT_FILE)
    table = _toml(host, beside) or _toml(host, f"/etc/{_TOOLKIT_FILE}")
    if table is None:
        return runtime
    accept = "accept-nvidia-visible-devices"
    return replace(
        runtime,
        toolkit_accepts_envvar=table.get(f"{accept}-envvar-when-unprivileged") is not False,
        toolkit_accepts_volume_mounts=table.get(f"{accept}-as-volume-mounts") is True,
    )


def _disables_cri(document: Table) -> bool:
    """As Docker's packages do. Such a containerd runs no pods."""
    disabled = document.get("disabled_plugins")
    return isinstance(disabled, list) and any(name in disabled for name in _CRI_TABLES)


def _with_imports(host: Host, path: str, seen: set[str]) -> Iterator[Table]:
    document = _toml(host, path)
    resolved = host.resolve(path)
    if document is None or resolved is None or resolved in seen:
        return
    seen.add(resolved)
    yield document
    imports = document.get("imports")
    for pattern in imports if isinstance(imports, list) else ():
        for imported in host.glob(posixpath.join(posixpath.dirname(path), str(pattern))):
            yield from _with_imports(host, imported, seen)


def _toml(host: Host, path: str) -> Table | None:
    content = host.read(path)
    try:
        return None if content is None else tomllib.loads(content.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        return None


def _merged(table: Table, later: Any) -> Table:
    merged = dict(table)
    for key, value in later.items() if isinstance(later, dict) else ():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both else value
    return merged
