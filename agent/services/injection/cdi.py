"""The plan as a CDI spec."""

from collections.abc import Iterable, Mapping
from typing import Any

import orjson

from agent.model.devices import DeviceNode
from agent.model.injection import Grant, Mount, Plan

# The oldest version with `hostPath`, so that every runtime with CDI accepts it.
VERSION = "0.5.0"
# Not `nvidia.com/gpu`: a name that two specs define is dropped by the runtime.
KIND = "gpu-node-agent/gpu"
CLAIM_KIND = "gpu-node-agent/claim"
FILE_NAME = "gpu-node-agent-gpu.json"
ANNOTATION_PREFIX = "cdi.k8s.io/"


def qualified(name: str) -> str:
    return f"{KIND}={name}"


def render_spec(plan: Plan, kind: str = KIND) -> bytes | None:
    """None if there is no device, since a spec must have one."""
    # Under both names, so that the containers of running pods can restart after a change of ID strategy.
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": _nodes(device.nodes)}}
        for uuid, device in plan.devices.items()
        if device.nodes
        for name in (cdi_name(uuid), device.index)
    ]
    common = {
        "env": _env(plan.env),
        "deviceNodes": _nodes((*plan.control_nodes, *plan.optional_nodes)),
        "mounts": [_mount(mount) for mount in plan.mounts],
        "hooks": [_hook(command) for command in plan.hooks],
    }
    spec = {
        "cdiVersion": VERSION,
        "kind": kind,
        "devices": devices,
        "containerEdits": {key: edits for key, edits in common.items() if edits},
    }
    return _dumped(spec) if devices else None


def render_extras(grants: Mapping[str, Grant]) -> bytes:
    """What a claim adds to the common spec, as devices of these names."""
    devices = [
        {
            "name": name,
            "containerEdits": {"env": _env(grant.env), "mounts": list(map(_mount, grant.mounts))},
        }
        for name, grant in grants.items()
    ]
    return _dumped({"cdiVersion": VERSION, "kind": CLAIM_KIND, "devices": devices})


def cdi_name(uuid: str) -> str:
    """Drivers before 470 put slashes in MIG UUIDs, and one bad name would void the whole spec."""
    return uuid.replace("/", "_")


def _dumped(spec: dict[str, Any]) -> bytes:
    return orjson.dumps(spec, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def _env(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]


def _nodes(nodes: Iterable[DeviceNode]) -> list[dict[str, Any]]:
    entries = []
    for node in nodes:
        entry: dict[str, Any] = {"path": node.path, "hostPath": node.host_path}
        if node.numbers:
            entry |= {"type": "c", "major": node.numbers[0], "minor": node.numbers[1], "fileMode": node.mode}
        entries.append(entry)
    return entries


def _mount(mount: Mount) -> dict[str, Any]:
    access = ["rw", "noexec"] if mount.writable else ["ro"]
    options = [*access, "nosuid", "nodev", "rbind", "rprivate"]
    return {"hostPath": mount.source, "containerPath": mount.target, "options": options}


def _hook(command: tuple[str, ...]) -> dict[str, Any]:
    # With no `env` of its own, a hook would inherit the image's, LD_PRELOAD included.
    return {
        "hookName": "createContainer",
        "path": command[0],
        "args": command,
        "env": ["NVIDIA_CTK_DEBUG=false"],
    }
