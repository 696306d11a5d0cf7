"""Wires the agent together, and takes it apart in order."""

import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import Any

import anyio

from agent import __version__
from agent.app.config import Configuration
from agent.app.lock import NodeLock
from agent.app.registry import load_for_remaining_claims, load_plugin, plugin_options
from agent.app.services import FLUSH_SECONDS, open_services
from agent.app.supervisor import run_plugin, until_readable
from agent.app.uninstall import Uninstaller
from agent.core.errors import FatalError
from agent.core.log import Log
from agent.driver.watcher import DriverWatcher
from agent.gpus.change import Change
from agent.gpus.handover import Handover
from agent.gpus.memory_limits import MemoryLimiter
from agent.gpus.mps import ExclusiveMode, MpsManager
from agent.gpus.mps_volumes import report_covered_volumes
from agent.host.blocking import off_loop
from agent.host.store import flush_stores
from agent.host.tree import Host
from agent.injection.finisher import Finisher
from agent.injection.injector import keep_plan_installed
from agent.kube.api import Api
from agent.model import problems
from agent.model.node import Wish
from agent.node.events import EventSender
from agent.node.follow import RequestFollower, watch_into
from agent.node.status import NodeStatus
from agent.node.summary import SummaryKeeper
from agent.node.writer import NodeWriter
from agent.plugin import Context, Plugin
from agent.plugin.context import Services
from agent.runtime.probe import follow_runtime
from agent.state.plugins import Phase
from agent.state.shared import State
from agent.state.supervision import first_cause, keep_running

# The Node's labels may forbid touching the driver. But GPUs are served with the API server down too.
_NODE_SECONDS = 3

Start = Callable[[str, Callable[[], Awaitable[None]]], None]

log = Log("agent")


async def run_agent(configuration: Configuration) -> None:
    settings = configuration.loaded.settings
    state, host = State(settings), Host(settings.host)
    log.info("Starting", version=__version__, host_root=host.root, node=settings.node_name)
    try:
        async with anyio.create_task_group() as tasks:
            await tasks.start(_stop_on_signal, tasks.cancel_scope)
            tasks.start_soon(_serve_node, state, host, configuration)
            tasks.start_soon(keep_running, state, "http", partial(_serve_http, state))
    except ExceptionGroup as group:
        if isinstance(cause := first_cause(group), FatalError):
            raise cause from None
        raise
    log.info("Stopped")


async def _serve_node(state: State, host: Host, configuration: Configuration) -> None:
    api = Api(state.settings.current.kubeconfig, state.metrics)
    driver = DriverWatcher(state, host)
    state.metrics.adopt(driver.nvml.latency)
    node_lock = NodeLock(state, host)
    lock = await node_lock.take()
    try:
        uninstaller = Uninstaller(state, host)
        if not await until_readable(state, "uninstall", uninstaller.is_done):
            await _serve_gpus(state, host, api, driver, configuration, uninstaller)
        node_lock.disown()
        await uninstaller.clear_node(api)
    finally:
        node_lock.note_stop()
        with anyio.CancelScope(shield=True):
            await flush_stores(FLUSH_SECONDS)
        await api.close()
        os.close(lock)  # last, so that a successor finds our sockets and workers gone


async def _serve_gpus(
    state: State,
    host: Host,
    api: Api,
    driver: DriverWatcher,
    configuration: Configuration,
    uninstaller: Uninstaller,
) -> None:
    """Run every service and plugin, until the agent is uninstalled."""
    async with anyio.create_task_group() as tasks:

        def start(name: str, service: Callable[[], Awaitable[None]]) -> None:
            tasks.start_soon(keep_running, state, name, service)

        with driver.nvml.warmed_up():
            start("runtime", partial(follow_runtime, state, host))
            joined = await join_cluster(state, host, api, start)
            configured = anyio.Event()
            start("config", partial(configuration.run, state, configured, has_node=joined))
            await configured.wait()

            # The lock is ours, so a predecessor has written its last.
            plugins = _enabled_plugins(state)
            turned_off = await until_readable(
                state, "claims", partial(load_for_remaining_claims, host, state.plugins.current.is_off)
            )
            kinds: list[type[Change]] = [
                ExclusiveMode,
                *(kind for plugin in (*plugins, *turned_off) for kind in plugin.changes),
            ]
            services: Services = await until_readable(
                state, "gpus", partial(open_services, state, host, api, driver, kinds)
            )
            gpus = services.gpus
            mps = MpsManager(state, host, driver.nvml, gpus, services.holders)
            start("driver", driver.run)
            start("holders", services.holders.run)
            start("journal", gpus.undo_interrupted)
            start("handover", Handover(state, host, gpus, services.holders).run)
            start("mps", mps.run)
            start("mps volumes", partial(report_covered_volumes, state, host))
            limiter = MemoryLimiter(state, host, driver.nvml, gpus, services.holders)
            start("memory limits", limiter.run)
            start("takeover", services.kubelet.watch_device_plugins)
            start("dra takeover", services.kubelet.watch_dra_drivers)
            start("injection", partial(keep_plan_installed, state, host))
            finisher = Finisher(state, host, limiter.lift_stale_limits)
            start("nri", finisher.serve_nri)
            start("hook", finisher.serve_hook)
            for plugin in turned_off:
                start(f"{plugin.name} claims", partial(plugin.run, Context(plugin.name, services)))
            running_plugins = anyio.CancelScope()
            tasks.start_soon(_run_plugins, plugins, services, running_plugins)
            await driver.first_scan()
        await uninstaller.wind_down(services, running_plugins)
        tasks.cancel_scope.cancel()


async def _run_plugins(plugins: list[Plugin[Any]], services: Services, scope: anyio.CancelScope) -> None:
    with scope:
        async with anyio.create_task_group() as tasks:
            for plugin in plugins:
                tasks.start_soon(run_plugin, plugin, Context(plugin.name, services))


def _enabled_plugins(state: State) -> list[Plugin[Any]]:
    plugins = []
    for name, option in plugin_options().items():
        if option.always_runs or getattr(state.settings.current, name).enabled:
            plugins.append(plugin := load_plugin(name))
            state.plugins.update(
                name,
                serving=frozenset() if plugin.serves_devices else None,
                vetted=frozenset() if plugin.vets_devices else None,
            )
        else:
            state.plugins.update(name, phase=Phase.DISABLED)
            state.wishes.wish(name, Wish())  # what it once wrote on the Node goes
    return plugins


async def join_cluster(state: State, host: Host, api: Api, start: Start) -> bool:
    """Start to read and write the Node. Return False if there is none to follow."""
    name = state.settings.current.node_name
    if not api.configured:
        log.info("No API server is configured, so the Node is neither read nor written")
    elif not name:
        state.findings.report("kube", [problems.NODE_NAME_MISSING.found()])
    else:
        tried = anyio.Event()
        watch = watch_into(state, api, name, tried)
        start("node watch", watch.run)
        requests = await until_readable(state, "requests", partial(RequestFollower, state, host))
        start("requests", requests.run)
        start("node status", NodeStatus(state, host, api.clock).run)
        start("node summary", SummaryKeeper(state).run)
        start("node writer", NodeWriter(state, api, watch).run)
        start("events", EventSender(state, api).run)
        with anyio.move_on_after(_NODE_SECONDS):
            await tried.wait()
    return bool(api.configured and name)


async def _serve_http(state: State) -> None:
    # aiohttp takes longer to import than the driver takes to find, and the GPUs need not wait for it.
    http = await off_loop(import_module, "agent.app.http")
    await http.serve_http(state)


async def _stop_on_signal(scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP) as signals:
        task_status.started()
        async for number in signals:
            # NVIDIA's config manager sends SIGHUP to ask for a reload, never for an exit.
            if number != signal.SIGHUP:
                log.info("Stopping", signal=number.name)
                scope.cancel()
