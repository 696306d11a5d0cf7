"""`make bench`, or `make bench ARGS=admission` for some of it.

A measure is a module here with one async generator, `measure()`, that yields Results.
"""

import argparse
import compileall
import os
import platform
from importlib import import_module

import anyio

import agent

MEASURES = (
    "startup",
    "driver_arrival",
    "memory",
    "idle_cpu",
    "admission",
    "replicas",
    "reload",
    "scrape",
    "node",
    "health",
    "mig_plan",
    "mig_change",
    "doctor",
)
ROW = "{:<52} {:>10} {:>10} {:>10}  {}"


async def main(names):
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
    print(ROW.format("MEASURE", "MEDIAN", "P95", "TARGET", "").rstrip())
    for name in names:
        async for result in import_module(f"{__package__}.{name}").measure():
            print(ROW.format(*result.cells()).rstrip(), flush=True)


parser = argparse.ArgumentParser(prog="python -m tests.bench")
parser.add_argument("names", nargs="*", metavar="MEASURE", help=f"any of {', '.join(MEASURES)}")
chosen = parser.parse_args().names or MEASURES
if unknown := [name for name in chosen if name not in MEASURES]:
    parser.error(f"there is no measure {unknown[0]}. Choose from {', '.join(MEASURES)}.")
compileall.compile_dir(agent.__path__[0], quiet=2)  # as the image does when it is built
anyio.run(main, chosen)
