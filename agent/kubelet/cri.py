"""Asking a container runtime who it is and how it is set up. Nothing here can change it."""

from pathlib import Path
from typing import Any, NamedTuple

import orjson

from agent.kubelet.sockets import connect
from agent.kubelet.wire import cri_pb2 as wire
from agent.kubelet.wire.cri_grpc import RuntimeServiceStub

_SECONDS = 3


class Answer(NamedTuple):
    name: str
    version: str
    config: dict[str, Any]
    """The settings in force, which are not always those in its files. Only containerd tells them."""


async def describe_runtime(socket: Path) -> Answer:
    """Raises CallError."""
    async with connect(socket, _SECONDS) as channel:
        runtime = RuntimeServiceStub(channel)
        identity = await runtime.Version(wire.VersionQuestion())
        report = await runtime.Status(wire.StatusQuestion(verbose=True))
    try:
        config = orjson.loads(report.details.get("config", "{}"))
    except orjson.JSONDecodeError:
        config = {}
    return Answer(identity.name, identity.version, config if isinstance(config, dict) else {})
