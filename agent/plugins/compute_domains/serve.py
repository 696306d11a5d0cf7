"""Runs the plugin's two halves: every agent may lead, and one with GPUs also serves its node's channel."""

import posixpath
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import anyio

from agent.plugin import Context, off_loop, reconcile, until
from agent.plugin.domains import (
    ComputeDomainSettings,
    ImexDaemon,
    character_majors,
    disagreement,
    imex_domains_on_host,
    service_in_the_way,
    service_state,
)
from agent.plugin.dra import ClaimReader, DraEndpoint, dra_services
from agent.plugin.kubelet import is_served
from agent.plugin.loops import Cell, keep_running, run_while
from agent.plugin.model import problems
from agent.plugins.compute_domains.channel import CHANNELS, Channel
from agent.plugins.compute_domains.controller import Controller
from agent.plugins.compute_domains.leader import Election
from agent.plugins.compute_domains.objects import DRIVER
from agent.plugins.compute_domains.slice import keep_slice

COMPONENT = "dra-driver"
SOCKET = "gpu-node-agent-compute-domains.sock"
_CHECK_SECONDS = 60
_RIVAL_SECONDS = 2


async def serve_domains(context: Context[ComputeDomainSettings]) -> None:
    node = context.state.settings.current.node_name
    if not (node and context.api.configured):
        fix = "Run the agent in a pod, or set KUBECONFIG and NODE_NAME."
        context.report([problems.DOMAIN_API_MISSING.found("ComputeDomains need an API server.", fix=fix)])
        return
    election, reader = Election(context, node), ClaimReader(context.api, node)
    channel = Channel(context, reader)
    for domain in imex_domains_on_host(context.host):  # at once, or a release of the driver would overlook it
        ImexDaemon(context.state, context.host, domain).report()
    async with anyio.create_task_group() as tasks:
        # Templates must exist before an autoscaler adds the first GPU node, so any node may lead.
        tasks.start_soon(_stand_for_leader, context, election)
        # With the driver released too, since the kubelet may repeat a call to unprepare.
        await until(lambda: context.inventory.gpus or channel.has_claims or _was_serving(context))
        tasks.start_soon(channel.run)
        tasks.start_soon(reconcile, partial(_check_node, context))
        await unless_taken(context, partial(_serve_channel, context, reader, channel, election))


async def unless_taken(
    context: Context[ComputeDomainSettings], serve: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Run `serve` whenever NVIDIA's driver does not serve this node's channel."""
    is_taken = Cell(True)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_while, lambda: not is_taken.current, serve)
        await reconcile(
            partial(_look_for_nvidia, context, is_taken), wake_on=[context.kubelet.registry_changed]
        )


def _was_serving(context: Context[ComputeDomainSettings]) -> bool:
    return context.host.resolve(f"{posixpath.dirname(context.kubelet.registry)}/plugins/{DRIVER}") is not None


async def _stand_for_leader(context: Context[ComputeDomainSettings], election: Election) -> None:
    """Any tenant's object reaches the leader. If one makes it fail, this node's channel is still served."""

    async def run() -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(election.run)
            await run_while(lambda: election.is_leader.current, lambda: Controller(context).run())

    name = f"{context.name}/leader"
    try:
        await keep_running(context.state, name, run)
    finally:
        context.state.findings.report(f"supervisor/{name}")


async def _serve_channel(
    context: Context[ComputeDomainSettings], reader: ClaimReader, channel: Channel, election: Election
) -> None:
    endpoint = DraEndpoint(context, DRIVER, SOCKET, dra_services(channel))

    def is_offered() -> bool:
        is_able = context.inventory.driver and CHANNELS in character_majors(context.host)
        is_leaving = context.state.findings.current.first(problems.UNINSTALLING)
        stands_aside = context.paused(COMPONENT) or is_leaving or election.has_rival.current
        return bool(endpoint.registered.current and is_able and not stands_aside)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(endpoint.run)
        await keep_slice(context, reader, is_offered)


def _look_for_nvidia(context: Context[ComputeDomainSettings], is_taken: Cell[bool]) -> float | None:
    registry = context.kubelet.registry
    sockets = [
        context.host.locate(f"{registry}/{name}") for name in context.host.names(registry, f"{DRIVER}*.sock")
    ]
    is_taken.set(any(map(is_served, filter(None, sockets))))
    context.report([problems.DOMAINS_TAKEN.found()] if is_taken.current else [], topic="rival")
    return _RIVAL_SECONDS if sockets else None  # a socket that is left behind tells of no start or end


async def _check_node(context: Context[ComputeDomainSettings]) -> float | None:
    """Report before the first job what would stop it."""
    snapshot = context.inventory
    findings, has_clique = list(disagreement(snapshot.gpus)), any(gpu.clique for gpu in snapshot.gpus)
    if snapshot.driver and has_clique and not context.settings.host_managed:
        findings += await off_loop(service_in_the_way, context.host)
    elif (
        snapshot.driver
        and has_clique
        and (state := await service_state(context.host, snapshot.driver)) != "READY"
    ):
        findings.append(problems.IMEX_SERVICE_NOT_READY.found(evidence=[state]))
    context.report(findings, topic="node")
    return (_RIVAL_SECONDS if findings else _CHECK_SECONDS) if has_clique else None
