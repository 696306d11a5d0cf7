"""Serves the plugin's sockets and runs its tasks, while no other DRA driver serves our name."""

from functools import partial

import anyio

from agent.plugin import Context, Finding, reconcile, until
from agent.plugin.dra import ClaimReader, DraEndpoint, dra_services
from agent.plugin.injection import cdi_objection
from agent.plugin.loops import run_while
from agent.plugin.model import DRA_DRIVER, DriverState, problems
from agent.plugin.settings import DraSettings
from agent.plugins.dra.catalog import DeviceCatalog
from agent.plugins.dra.collector import ClaimCollector
from agent.plugins.dra.prepare import Preparer
from agent.plugins.dra.publisher import SlicePublisher
from agent.plugins.dra.service import ClaimService, health_lists

COMPONENT = "dra-driver"
# Not the names of NVIDIA's driver: whichever of the two starts second would take the other's away.
SOCKET = "gpu-node-agent-dra.sock"


async def serve_claims(context: Context[DraSettings]) -> None:
    node = context.state.settings.current.node_name
    if not (node and context.api.configured):
        fix = "Run the agent in a pod, or set KUBECONFIG and NODE_NAME."
        message = "DRA needs an API server, and the Node's name."
        context.report([problems.DRA_API_MISSING.found(message, fix=fix)])
        return

    def is_needed() -> bool:
        has_gpus = context.inventory.state not in (DriverState.STARTING, DriverState.NO_GPU)
        return has_gpus or bool(context.state.claims.current.by_uid)

    await until(is_needed)  # most nodes have no GPU, and cost the API server nothing
    await run_while(lambda: not is_taken(context), partial(_serve, context, node))


def is_taken(context: Context[DraSettings]) -> bool:
    return context.state.findings.current.first(problems.DRA_TAKEN) is not None


async def _serve(context: Context[DraSettings], node: str) -> None:
    reader, catalog = ClaimReader(context.api, node), DeviceCatalog(context)
    preparer = Preparer(context, reader, catalog)
    async with anyio.create_task_group() as tasks:
        service = ClaimService(context, preparer, tasks, node)
        endpoint = DraEndpoint(
            context, DRA_DRIVER, SOCKET, dra_services(service, partial(health_lists, context))
        )
        publisher = SlicePublisher(context, reader, catalog, endpoint.registered)
        collector = ClaimCollector(context, reader, catalog)

        def report_readiness() -> None:
            findings = _cdi_findings(context)
            context.report(findings)
            context.state.has_published_slices |= bool(publisher.published.current)
            is_heard = endpoint.registered.current and publisher.published.current
            is_able = not findings and not context.paused(COMPONENT)
            context.serving([DRA_DRIVER] if is_heard and is_able else [])

        tasks.start_soon(endpoint.run)
        tasks.start_soon(collector.run, publisher.published, service)
        tasks.start_soon(reconcile, report_readiness)
        try:
            with context.metrics.collecting(service.families):
                await publisher.run()
        finally:
            context.serving(())
            if not is_taken(context):  # otherwise the slices are the other driver's by now
                await publisher.withdraw()


def _cdi_findings(context: Context[DraSettings]) -> list[Finding]:
    runtime = context.state.runtime.current
    objection = runtime and cdi_objection(context.state.settings.current.injection, runtime)
    if not (runtime and objection):
        return []
    message = f"No claim can be prepared, because {objection.reason}."
    return [problems.DRA_NEEDS_CDI.found(message, evidence=[f"according to {runtime.source}"])]
