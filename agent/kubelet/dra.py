"""The kubelet's DRA APIs in all their versions, translated to and from the agent's own types."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from time import time
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import anyio
from grpclib.server import Stream

from agent.core.log import Log
from agent.kubelet.wire import (
    dra_health_v1_grpc,
    dra_health_v1_pb2,
    dra_health_v1alpha1_grpc,
    dra_health_v1alpha1_pb2,
    dra_v1_grpc,
    dra_v1_pb2,
    dra_v1beta1_grpc,
    dra_v1beta1_pb2,
)
from agent.kubelet.wire import plugin_registration_pb2 as registry
from agent.kubelet.wire.plugin_registration_grpc import RegistrationBase
from agent.model.node import Subject

_KIND = "DRAPlugin"
_VERSIONS = ("v1.DRAPlugin", "v1beta1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
_MAX_MESSAGE = 1024
# These become parts of paths and URLs.
_UID, _NAME = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}"), re.compile(r"[0-9a-z][0-9a-z.-]{0,252}")

log = Log("kubelet")


class ClaimError(Exception):
    """One claim cannot be prepared or unprepared. The message ends up in the pod's Events."""


class Prepared(NamedTuple):
    """One device of a prepared claim, as the kubelet gets it."""

    request: str
    name: str
    cdi_id: str | None
    share_id: str | None


class Health(NamedTuple):
    """One device's health, as the kubelet gets it. None is unknown."""

    name: str
    healthy: bool | None
    message: str


class ClaimHandler(Protocol):
    """Prepares and unprepares claims. It raises ClaimError to fail one."""

    pool: str

    async def prepare(self, claim: Subject) -> Sequence[Prepared]: ...

    async def unprepare(self, claim: Subject) -> None: ...


HealthWatch = Callable[[], AsyncIterator[Sequence[Health]]]


async def _no_health() -> AsyncIterator[Sequence[Health]]:
    """Keep the stream open. Kubelet 1.34 asks every driver for one, and logs each refusal every 5 s."""
    yield ()
    await anyio.sleep_forever()


def dra_services(handler: ClaimHandler, watch: HealthWatch = _no_health) -> list[Any]:
    return [
        _ClaimsV1(handler, dra_v1_pb2),
        _ClaimsV1beta1(handler, dra_v1beta1_pb2),
        _HealthV1(handler.pool, watch, dra_health_v1_pb2),
        _HealthV1alpha1(handler.pool, watch, dra_health_v1alpha1_pb2),
    ]


class Registration(RegistrationBase):
    """Tells the kubelet about the driver. `on_status` gets None if it accepts, or else its reason."""

    def __init__(self, driver: str, endpoint: str, on_status: Callable[[str | None], None]) -> None:
        self._info = registry.PluginInfo(
            type=_KIND, name=driver, endpoint=endpoint, supported_versions=_VERSIONS
        )
        self._on_status = on_status

    async def GetInfo(self, stream: Stream[Any, Any]) -> None:
        await stream.recv_message()
        await stream.send_message(self._info)

    async def NotifyRegistrationStatus(self, stream: Stream[Any, Any]) -> None:
        if status := await stream.recv_message():
            self._on_status(None if status.plugin_registered else status.error or "no reason given")
        await stream.send_message(registry.RegistrationStatusResponse())


class _Claims:
    """Serves the claim calls in the API version whose messages are in `wire`."""

    def __init__(self, handler: ClaimHandler, wire: ModuleType) -> None:
        self._handler = handler
        self._wire = wire

    async def NodePrepareResources(self, stream: Stream[Any, Any]) -> None:
        await _answer_each(stream, self._wire.NodePrepareResourcesResponse(), self._prepare)

    async def NodeUnprepareResources(self, stream: Stream[Any, Any]) -> None:
        reply = self._wire.NodeUnprepareResourcesResponse()
        await _answer_each(stream, reply, lambda claim, _: self._handler.unprepare(claim))

    async def _prepare(self, claim: Subject, answer: Any) -> None:
        for device in await self._handler.prepare(claim):
            entry = answer.devices.add(
                request_names=[device.request],
                pool_name=self._handler.pool,
                device_name=device.name,
                cdi_device_ids=[device.cdi_id] if device.cdi_id else [],
            )
            if device.share_id and self._wire is dra_v1_pb2:
                entry.share_id = device.share_id


async def _answer_each(
    stream: Stream[Any, Any], reply: Any, act: Callable[[Subject, Any], Awaitable[None]]
) -> None:
    async def answer(claim: Subject, entry: Any) -> None:
        try:
            if not (
                _UID.fullmatch(claim.uid or "") and all(map(_NAME.fullmatch, (claim.name, claim.namespace)))
            ):
                raise ClaimError("the request does not name a claim by a valid namespace, name and UID")
            await act(claim, entry)
        except ClaimError as error:
            entry.error = str(error)
        except OSError as error:  # the node's fault, and the kubelet asks again
            entry.error = f"gpu-node-agent cannot use the node's files: {error}"
        except Exception as error:
            log.exception("Could not serve a claim", claim=f"{claim.namespace}/{claim.name}")
            entry.error = f"gpu-node-agent failed: {error!r}"

    request = await stream.recv_message()
    claims = {claim.uid: claim for claim in request.claims} if request else {}
    async with anyio.create_task_group() as tasks:
        for uid, claim in claims.items():
            tasks.start_soon(answer, Subject(claim.namespace, claim.name, uid), reply.claims[uid])
    await stream.send_message(reply)


class _Health:
    """Streams device health in the API version whose messages are in `wire`."""

    def __init__(self, pool: str, watch: HealthWatch, wire: ModuleType) -> None:
        self._pool = pool
        self._watch = watch
        self._wire = wire

    async def NodeWatchResources(self, stream: Stream[Any, Any]) -> None:
        await stream.recv_message()
        codes = {True: self._wire.HEALTHY, False: self._wire.UNHEALTHY, None: self._wire.UNKNOWN}
        async for devices in self._watch():
            message = self._wire.NodeWatchResourcesResponse()
            for device in devices:
                message.devices.add(
                    device={"pool_name": self._pool, "device_name": device.name},
                    health=codes[device.healthy],
                    last_updated_time=int(time()),
                    message=device.message[:_MAX_MESSAGE],
                )
            await stream.send_message(message)


class _ClaimsV1(_Claims, dra_v1_grpc.DRAPluginBase): ...


class _ClaimsV1beta1(_Claims, dra_v1beta1_grpc.DRAPluginBase): ...


class _HealthV1(_Health, dra_health_v1_grpc.DRAResourceHealthBase): ...


class _HealthV1alpha1(_Health, dra_health_v1alpha1_grpc.DRAResourceHealthBase): ...
