"""Arguments that several actions take."""

import argparse
from collections.abc import Callable


def subcommands(parser: argparse.ArgumentParser, dest: str) -> Callable[[str, str], argparse.ArgumentParser]:
    """A function that adds one, given its name and summary."""
    children = parser.add_subparsers(dest=dest, metavar=dest.upper(), required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return children.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)

    return add


def add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("gpu", type=int, metavar="GPU", help="its index")
