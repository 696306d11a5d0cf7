"""Lets the pods with claims end after DRA has been turned off. The chart's permissions may be gone too."""

from collections.abc import Sequence
from dataclasses import replace

import anyio

from agent.plugin import Context, until
from agent.plugin.dra import (
    ClaimError,
    DraEndpoint,
    Prepared,
    dra_services,
    require_ended,
    until_pods_have_ended,
)
from agent.plugin.loops import run_while
from agent.plugin.model import DRA_DRIVER, Subject
from agent.plugin.settings import DraSettings
from agent.plugins import dra
from agent.plugins.dra.hardware import ClaimHardware
from agent.plugins.dra.serve import SOCKET, is_taken
from agent.plugins.dra.specs import ClaimSpecs
from agent.plugins.dra.unprepare import Unpreparer


class _OnlyUnprepare:
    pool = ""

    def __init__(self, context: Context[DraSettings], unpreparer: Unpreparer) -> None:
        self._context = context
        self._claims, self._specs, self._unpreparer = context.state.claims, ClaimSpecs(context), unpreparer

    async def prepare(self, claim: Subject) -> Sequence[Prepared]:
        raise ClaimError("dra.enabled is off on this node")

    async def unprepare(self, claim: Subject) -> None:
        if claim.uid not in self._claims.current.by_uid and self._specs.is_foreign(claim.uid or ""):
            raise ClaimError("NVIDIA's driver has prepared this claim, and is not running")
        await require_ended(self._context, claim, self._claims.current.by_uid.values())
        with anyio.CancelScope(shield=True):  # the kubelet may hang up
            await self._unpreparer.unprepare(claim)


async def _serve(context: Context[DraSettings]) -> None:
    claims, store, hardware = context.state.claims, context.ledger.claims, ClaimHardware(context)
    unpreparer = Unpreparer(context, hardware)
    services = dra_services(_OnlyUnprepare(context, unpreparer))
    endpoint = DraEndpoint(context, DRA_DRIVER, SOCKET, services)
    if not store.has_gaps:  # no claim can be added any more
        store.confirm()
    async with anyio.create_task_group() as cleaning:
        cleaning.start_soon(hardware.keep_clean)
        async with anyio.create_task_group() as serving:
            serving.start_soon(run_while, lambda: not is_taken(context), endpoint.run_without_slices)
            await until_pods_have_ended(context, lambda: claims.current.by_uid.values())
            serving.cancel_scope.cancel()
        for claim in claims.current.by_uid.values():
            await unpreparer.unprepare(Subject(claim.namespace, claim.name, claim.uid))
        await until(lambda: not hardware.has_changes)
        store.remove_directory()
        cleaning.cancel_scope.cancel()


plugin = replace(dra.plugin, run=_serve)
