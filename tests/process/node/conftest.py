import pytest

from agent.sim.apiserver import StandInApiServer
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet


@pytest.fixture
async def api(tmp_path_factory):
    async with StandInApiServer(tmp_path_factory.mktemp("api")) as server:
        yield server


@pytest.fixture
async def kubelet(node):
    async with StandInKubelet(node.root) as server:
        yield server


@pytest.fixture
def run_agent(api):
    """`async with run_agent(node, PAUSE__IGNORE_FALSE="true") as agent`"""

    def run(node, **settings):
        return AgentProcess(node.root, env=api.env | {f"GPU_AGENT_{k}": v for k, v in settings.items()})

    return run
