"""Wires the agent together, and takes it apart in order."""

import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module

import anyio

from agent import __version__
from agent.errors import FatalError
from agent.host.blocking import off_loop
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.log import Log
from agent.model import problems
from agent.model.paths import RUN_DIR, under
from agent.registry import load_plugin, plugin_options
from agent.services.driver.watcher import DriverWatcher
from agent.services.injection.injector import keep_deliverable
from agent.services.runtime.probe import follow_runtime
from agent.settings.load import Loaded
from agent.state.plugins import Phase
from agent.state.shared import State
from agent.supervisor import first_cause, host_plugin, keep_running

_LOCK = under(RUN_DIR, "lock")
_LOCK_POLL_SECONDS = 0.25

log = Log("agent")


async def run_agent(loaded: Loaded) -> None:
    state = State(loaded.settings)
    host = Host(loaded.settings.host)
    log.info("Starting", version=__version__, host_root=host.root, node=loaded.settings.node_name)
    state.findings.report("settings", map(problems.SETTING_IGNORED.found, loaded.warnings))
    try:
        async with anyio.create_task_group() as tasks:
            await tasks.start(_stop_on_signal, tasks.cancel_scope)
            tasks.start_soon(_serve_node, state, host)
            tasks.start_soon(keep_running, state, "http", partial(_serve_http, state))
    except* FatalError as group:
        raise first_cause(group) from None
    log.info("Stopped")


async def _serve_node(state: State, host: Host) -> None:
    plugins = []
    for name in plugin_options():
        if getattr(state.settings.current, name).enabled:
            plugins.append(plugin := load_plugin(name))
            state.plugins.update(name, serving=frozenset() if plugin.serves_devices else None)
        else:
            state.plugins.update(name, phase=Phase.DISABLED)
    services: dict[str, Callable[[], Awaitable[None]]] = {
        "driver": DriverWatcher(state, host).run,
        "runtime": partial(follow_runtime, state, host),
        "injection": partial(keep_deliverable, state, host),
    }

    lock = await _be_the_only_agent(state, host)
    try:
        async with anyio.create_task_group() as tasks:
            for name, service in services.items():
                tasks.start_soon(keep_running, state, name, service)
            for plugin in plugins:
                tasks.start_soon(host_plugin, state, host, plugin)
    finally:
        os.close(lock)  # last, so that a successor finds our sockets and workers gone


async def _serve_http(state: State) -> None:
    # aiohttp takes longer to import than the driver takes to find, and the GPUs need not wait for it.
    http = await off_loop(import_module, "agent.http")
    await http.serve_http(state)


async def _be_the_only_agent(state: State, host: Host) -> int:
    while True:
        try:
            if (lock := HostWriter(host).try_lock(_LOCK)) is not None:
                state.findings.report("agent")
                return lock
            finding = problems.NOT_THE_ONLY_AGENT.found(
                f"Another agent holds {_LOCK}. Waiting for it to end."
            )
        except OSError as error:
            fix = "Run the agent as root, with the host mounted read-write."
            finding = problems.NOT_THE_ONLY_AGENT.found(f"Cannot take {_LOCK}: {error.strerror}.", fix=fix)
        state.findings.report("agent", [finding])
        await anyio.sleep(_LOCK_POLL_SECONDS)


async def _stop_on_signal(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP) as signals:
        task_status.started()
        async for number in signals:
            # NVIDIA's config manager sends SIGHUP to ask for a reload, never for an exit.
            if number != signal.SIGHUP:
                log.info("Stopping", signal=number.name)
                scope.cancel()
