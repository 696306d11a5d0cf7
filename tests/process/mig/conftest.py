from contextlib import AsyncExitStack

import pytest

from tests.process.mig.rig import BIG, MID, NEW, OLD, Rig


@pytest.fixture
async def make_rig(make_node, api, tmp_path_factory):
    async with AsyncExitStack() as stack:

        async def make(**options):
            rig = Rig(make_node(**options), api, tmp_path_factory.mktemp("mig") / "config.yaml")
            await stack.enter_async_context(rig.kubelet)
            await stack.enter_async_context(rig.stack)
            return rig

        yield make


@pytest.fixture
async def rig(make_rig):
    """Three H100s that have the config `old`. The agent is not started."""
    rig = await make_rig(model="h100", gpus=3, mig={1: [BIG, MID]})
    rig.write(old=OLD, new=NEW)
    return rig
