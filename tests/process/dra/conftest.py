from contextlib import AsyncExitStack

import pytest

from agent.sim.demo.capabilities import stand_in_for_capability_nodes
from tests.process.dra.rig import Rig


@pytest.fixture
async def make_rig(make_node, api):
    async with AsyncExitStack() as stack:

        async def make(*, minor=34, gates=(), **options):
            api.dra.act_as(minor, gates=list(gates))
            rig = Rig(make_node(**{"gpus": 2, **options}), api)
            stand_in_for_capability_nodes(rig.node)
            await stack.enter_async_context(rig.kubelet)
            await stack.enter_async_context(rig.stack)
            return rig

        yield make


@pytest.fixture
async def rig(make_rig):
    """Two A100s, in a cluster with the default gates. The agent is not started."""
    return await make_rig()
