import argparse
import json
import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import anyio
import yaml

from agent.cli.mig_drawing import draw
from agent.cli.terminal import Terminal, print_json, text
from agent.errors import AgentError, UsageError
from agent.host.tree import Host
from agent.host.writer import HostWriter
from agent.model.mig.layout import MigState
from agent.model.paths import AGENT_LOCK
from agent.model.text import counted
from agent.registry import plugin_options
from agent.services.config.reload import Configuration
from agent.services.mig.alone import workshop
from agent.services.mig.configs import configs_for
from agent.services.mig.control import SOCKET, call_agent
from agent.services.mig.journal import GpuChange, Order
from agent.services.mig.plan import Reading, plan_node, read_node
from agent.services.mig.procedure import Audience, Outcome, Procedure, Stage
from agent.settings.core import Settings
from agent.settings.document import ConfigText
from agent.settings.flags import Flags
from agent.settings.load import Loader
from agent.settings.mig import MigSettings
from agent.settings.upstream import Alias


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    for name, action, summary in (
        ("list", _list, "show each GPU's layout, and the configs that can be applied"),
        ("plan", _plan, "show what applying a config would do, changing nothing"),
        ("apply", _apply, "apply a config, through the running agent if there is one"),
        ("export", _export, "print the present layout as a mig-parted config"),
    ):
        command = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.set_defaults(action=action, config=None, file=None)
        if name in ("plan", "apply"):
            command.add_argument(
                "config", nargs="?", metavar="CONFIG", help="its name; not needed if there is one"
            )
        if name != "export":
            command.add_argument(
                "-f", "--file", type=Path, help="a mig-parted file (default: mig.configFile)"
            )
        command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        command.add_argument("--host-root", metavar="DIR", help="where the node's / is")


def run(arguments: argparse.Namespace) -> int:
    logging.disable()  # the services log for the agent; here the command does the telling
    flags: Flags = [(Alias("host_root"), "--host-root", arguments.host_root)] if arguments.host_root else ()
    settings = Configuration(Loader(flags, plugin_options(), load_all=True)).loaded.settings
    path = arguments.file or _own(settings).config_file
    return int(anyio.run(arguments.action, arguments, settings, ConfigText.read(path) if path else None))


def _own(settings: Settings) -> MigSettings:
    own: MigSettings = getattr(settings, "mig")  # noqa: B009
    return own


async def _read(settings: Settings) -> Reading:
    async with workshop(settings, may_change=False) as shop:
        return await read_node(
            shop.driver.nvml, shop.state.inventory.current.gpus, await shop.ledger.refresh()
        )


async def _list(arguments: argparse.Namespace, settings: Settings, file: ConfigText | None) -> int:
    reading = await _read(settings)
    names = list(configs_for(file, reading.states))
    if arguments.json:
        print_json(
            {"gpus": list(map(asdict, reading.states)), "configs": names, "unreadable": reading.unreadable}
        )
        return 0
    terminal = Terminal()
    for state in reading.states:
        pending = " (a change of mode awaits a reset)" if state.pending != state.layout.enabled else ""
        terminal.line(
            text(f"GPU {state.index}", "bold"),
            f"{state.name}:",
            f"{state.layout if state.capable else 'no MIG'}{pending}",
        )
        if state.layout.enabled:
            terminal.line("       ", draw(state, state.layout))
    for line in (*reading.unreadable, "", f"Configs: {', '.join(names)}"):
        terminal.line(line)
    return 0


async def _planned(
    arguments: argparse.Namespace, settings: Settings, file: ConfigText | None
) -> tuple[Order, dict[str, Any]]:
    reading = await _read(settings)
    names = list(configs_for(file, reading.states))
    if arguments.config is None and len(names) > 1:
        raise UsageError(f"Name a config: {', '.join(names)}.")
    order = Order(arguments.config or names[0], file)
    try:
        plan = plan_node(order, reading.states)
    except UsageError as error:
        raise AgentError(str(error)) from None
    if not arguments.json:
        show_plan(Terminal(), reading, plan)
    return order, {"config": order.name, "gpus": {uuid: asdict(change) for uuid, change in plan.items()}}


def show_plan(terminal: Terminal, reading: Reading, plan: dict[str, GpuChange]) -> None:
    """GPUs that change alike are drawn once."""
    alike: dict[object, list[MigState]] = {}
    for state in reading.states:
        change = plan.get(state.uuid)
        alike.setdefault(change and (state.name, change.before, change.after), []).append(state)
    for states in alike.values():
        title, first = text(f"GPU {', '.join(str(state.index) for state in states)}", "bold"), states[0]
        if (change := plan.get(first.uuid)) is None:
            terminal.line(title, "no change")
            continue
        terminal.line(title, f"{change.after}, in {counted(len(change.steps), 'step')}")
        terminal.line("  before", draw(first, change.before, beside=change.after, style="red"))
        terminal.line("  after ", draw(first, change.after, beside=change.before, style="green"))
    for line in reading.unreadable:
        terminal.line(line)


async def _plan(arguments: argparse.Namespace, settings: Settings, file: ConfigText | None) -> int:
    _, report = await _planned(arguments, settings, file)
    if arguments.json:
        print_json(report)
    return 0


class _AtTheTerminal(Audience):
    def __init__(self, *, quiet: bool) -> None:
        self._terminal = None if quiet else Terminal()
        self._last = ""

    def tell(self, stage: Stage, reason: str) -> None:
        self.progress(reason)

    def progress(self, step: str) -> None:
        if self._terminal and step != self._last:
            self._last = step
            self._terminal.line(text(f"  {step}", "dim"))


async def _apply(arguments: argparse.Namespace, settings: Settings, file: ConfigText | None) -> int:
    order, report = await _planned(arguments, settings, file)
    audience, host = _AtTheTerminal(quiet=arguments.json), Host(settings.host)
    try:
        lock = HostWriter(host).try_lock(AGENT_LOCK)
        outcome = await (
            call_agent(host, order, audience.progress)
            if lock is None
            else _apply_alone(settings, order, audience, lock)
        )
    except PermissionError:
        raise AgentError("Only the user that the agent runs as, usually root, may change MIG.") from None
    except (FileNotFoundError, ConnectionError):
        raise AgentError(
            f"An agent runs here, but not at {SOCKET}. Is its MIG plugin off, or paused?"
        ) from None
    except OSError as error:
        raise AgentError(f"Cannot take {AGENT_LOCK}: {error.strerror}.") from None
    if arguments.json:
        print_json(report | {"state": outcome.stage, "reason": outcome.reason, "seconds": outcome.seconds})
        return int(outcome.stage is Stage.FAILED)
    if outcome.stage is Stage.FAILED:
        raise AgentError(outcome.reason)
    Terminal().line(
        text(outcome.reason, "green"), *([f"It took {outcome.seconds:.1f} s."] if outcome.seconds else [])
    )
    return 0


async def _apply_alone(settings: Settings, order: Order, audience: Audience, lock: int) -> Outcome:
    try:
        async with workshop(settings, may_change=True) as shop:
            procedure = Procedure(*shop)
            if procedure.journal.change:
                audience.progress(f"Finishing the interrupted change to {procedure.journal.change.name}.")
                if (outcome := await procedure.finish(_own(settings), audience)) and procedure.journal.change:
                    return outcome
            await shop.ledger.refresh()
            ended = await procedure.pursue(order, _own(settings), audience)
            if ended and ended.stage is not Stage.FAILED:
                procedure.remember(by_hand=order, by_hand_boot=procedure.boot_id)
            return ended or Outcome(Stage.FAILED, "The driver went away. Nothing was changed.")
    finally:
        os.close(lock)


async def _export(arguments: argparse.Namespace, settings: Settings, _: ConfigText | None) -> int:
    reading = await _read(settings)
    if reading.unreadable:
        raise AgentError("\n".join(reading.unreadable))
    indices: dict[str, list[int]] = {}
    for state in reading.states:
        counts = {str(kind): count for kind, count in sorted(state.layout.counts().items())}
        entry = {
            "mig-enabled": state.layout.enabled,
            **({"mig-devices": counts} if state.layout.enabled else {}),
        }
        indices.setdefault(json.dumps(entry), []).append(state.index)
    entries = [
        {"devices": gpus if len(indices) > 1 else "all", **json.loads(entry)}
        for entry, gpus in indices.items()
    ]
    document = {"version": "v1", "mig-configs": {"current": entries}}
    if arguments.json:
        print_json(document)
    else:
        print(yaml.safe_dump(document, sort_keys=False, default_flow_style=None), end="")
    return 0
