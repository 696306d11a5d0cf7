import argparse

import anyio

from agent import log
from agent.app import run_agent
from agent.registry import plugin_options
from agent.settings.flags import add_flags
from agent.settings.load import Loader


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    loaded = Loader(arguments.flags, plugin_options()).load()
    log.configure(loaded.settings.log.level, loaded.settings.log.format)
    anyio.run(run_agent, loaded)
    return 0
