"""Runs plugins and services so that one's failure is never another's."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import anyio

from agent.errors import FatalError
from agent.log import Log
from agent.model import problems
from agent.model.backoff import Backoff
from agent.model.coordination import Coordination
from agent.model.findings import GpuApi
from agent.plugin import Context, Plugin
from agent.state.plugins import Phase
from agent.state.shared import State

# A task that has run this long since its last failure counts as well again.
_SETTLED_SECONDS = 10

log = Log("supervisor")


async def keep_running(
    state: State,
    name: str,
    run: Callable[[], Awaitable[None]],
    on_phase: Callable[[Phase], None] = lambda _: None,
) -> None:
    backoff = Backoff(0.5, 60)
    owner = f"supervisor/{name}"

    async def forgive() -> None:
        await anyio.sleep(_SETTLED_SECONDS)
        backoff.reset()
        state.findings.report(owner)

    while True:
        on_phase(Phase.RUNNING)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(forgive)
                await run()
                tasks.cancel_scope.cancel()
        except Exception as group:
            error = first_cause(group)
            if isinstance(error, FatalError):
                raise error from None
            finding = problems.PLUGIN_FAILED.found(f"{name} failed: {type(error).__name__}: {error}")
            if finding not in state.findings.current.all:
                log.exception("Restarting after a failure", task=name)
            state.findings.report(owner, [finding])
            on_phase(Phase.RESTARTING)
            await anyio.sleep(backoff.next())
        else:
            state.findings.report(owner)
            on_phase(Phase.FINISHED)
            return


async def host_plugin(plugin: Plugin[Any], context: Context[Any]) -> None:
    """Runs the plugin whenever no label pauses it."""
    state, owner = context.state, f"{plugin.name}/pause"

    def on_phase(phase: Phase) -> None:
        restarts = state.plugins.current.by_name[plugin.name].restarts + (phase is Phase.RESTARTING)
        serving = frozenset[str]() if plugin.serves_devices else None
        state.plugins.update(plugin.name, phase=phase, restarts=restarts, serving=serving)
        if phase is not Phase.RUNNING:
            state.plugins.update(plugin.name, vetted=None)

    async def run() -> None:
        try:
            await plugin.run(context)
        except SystemExit as exit_:
            raise RuntimeError(f"it tried to end the agent with sys.exit({exit_.code!r})") from exit_

    def pause() -> str | None:
        return state.coordination.current.paused.get(plugin.paused_by or "")

    problem = problems.GPUS_PAUSED if plugin.serves_devices else problems.PLUGIN_PAUSED
    api = next((api for api in GpuApi if api == plugin.name), None)
    with state.bus.subscribe(Coordination) as changes:
        while True:
            while cause := pause():
                on_phase(Phase.PAUSED)
                state.findings.report(f"supervisor/{plugin.name}")
                finding = problem.found(f"{plugin.name} is paused by {cause}.")
                state.findings.report(owner, [replace(finding, api=api)])
                await changes.wait()
            state.findings.report(owner)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_running, state, plugin.name, run, on_phase)
                while not pause():
                    await changes.wait()
                tasks.cancel_scope.cancel()


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
