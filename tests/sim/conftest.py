from contextlib import ExitStack, closing
from itertools import count

import pytest

from agent.sim.node import SimNode
from tests.sim.client import Client


@pytest.fixture
def make_node(tmp_path):
    numbers = count()
    with ExitStack() as nodes:
        yield lambda **options: nodes.enter_context(
            SimNode.create(tmp_path / f"node{next(numbers)}", **options)
        )


@pytest.fixture
def connect():
    """Start a process with a node's libraries loaded, and NVML initialised unless told otherwise."""
    with ExitStack() as clients:

        def connect(node, *, initialise=True, suffix="1"):
            libraries = (
                node.path(node.library_dir / f"lib{name}.so.{suffix}") for name in ("cuda", "nvidia-ml")
            )
            client = clients.enter_context(closing(Client(*libraries)))
            if initialise:
                client("nvmlInit()")
            return client

        yield connect
