"""Lets a job's pod end after ComputeDomains have been turned off. The chart's permissions may be gone too."""

from collections.abc import Sequence
from dataclasses import replace

import anyio

from agent.plugin import Context
from agent.plugin.domains import ComputeDomainSettings, ImexDaemon, imex_domains_on_host
from agent.plugin.dra import (
    ClaimError,
    DraEndpoint,
    Prepared,
    dra_services,
    require_ended,
    until_pods_have_ended,
)
from agent.plugin.model import Subject
from agent.plugins import compute_domains
from agent.plugins.compute_domains.channel import end_daemon, remove_spec
from agent.plugins.compute_domains.objects import DRIVER
from agent.plugins.compute_domains.serve import SOCKET, unless_taken
from agent.plugins.compute_domains.stored import ChannelClaims


class _OnlyUnprepare:
    pool = ""

    def __init__(self, context: Context[ComputeDomainSettings], claims: ChannelClaims) -> None:
        self._context, self._claims = context, claims

    async def prepare(self, claim: Subject) -> Sequence[Prepared]:
        raise ClaimError("computeDomains.enabled is off on this node")

    async def unprepare(self, claim: Subject) -> None:
        await require_ended(self._context, claim, (each.as_claim() for each in self._claims.current))
        await self.end(claim)

    async def end(self, claim: Subject) -> None:
        remove_spec(self._context, claim.uid or "")
        others = tuple(each for each in self._claims.current if each.uid != claim.uid and not each.is_ending)
        for domain in {each.domain for each in self._claims.current} - {each.domain for each in others}:
            await end_daemon(self._context, domain)
        self._claims.set(others)
        await self._claims.written()


async def _serve(context: Context[ComputeDomainSettings]) -> None:
    for domain in imex_domains_on_host(context.host):  # or a release of the driver would overlook it
        ImexDaemon(context.state, context.host, domain).report()
    handler = _OnlyUnprepare(context, claims := ChannelClaims(context))
    endpoint = DraEndpoint(context, DRIVER, SOCKET, dra_services(handler))
    async with anyio.create_task_group() as serving:
        serving.start_soon(unless_taken, context, endpoint.run_without_slices)
        await until_pods_have_ended(context, lambda: (each.as_claim() for each in claims.current))
        serving.cancel_scope.cancel()
    for claim in claims.current:
        await handler.end(Subject(claim.namespace, claim.name, claim.uid))
    claims.remove_files()


plugin = replace(compute_domains.plugin, run=_serve)
