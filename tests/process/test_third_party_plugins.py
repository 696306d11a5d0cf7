"""Plugins that another distribution installs, through a real entry point."""

import re
import tomllib
from pathlib import Path

import pytest

from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet

ROOT = Path(__file__).parents[2]
CRASHING = """
from agent.plugin import Plugin, PluginSettings

async def run(context):
    raise RuntimeError("out of ideas")

plugin = Plugin("crashing", PluginSettings, run)
"""


def documented(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def install(tmp_path_factory):
    """Lays out a distribution as pip would, and gives the variable with which Python finds it."""
    site = tmp_path_factory.mktemp("site")

    def lay_out(entry_points, **modules):
        [(group, entries)] = tomllib.loads(documented("toml"))["project"]["entry-points"].items()
        info = site / "extras-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extras\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in (entry_points or entries).items()]
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
        for name, source in modules.items():
            (site / f"{name}.py").write_text(source)
        return {"PYTHONPATH": f"{site}:{ROOT}"}

    return lay_out


async def test_the_documented_plugin_withholds_gpus_by_its_own_setting(make_node, install, gpu_agent):
    node = make_node(model=["t4", "l4", "a100"], gpus=3)
    env = install(None, my_package=documented("python")) | {"GPU_AGENT_SIZE__MIN_GIB": "30"}
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        assert await kubelet.offered(1) == [node.gpus[2].uuid]
        assert [finding["code"] for finding in (await agent.status())["findings"]] == ["too-small"] * 2

    done = gpu_agent("run", env=env | {"GPU_AGENT_SIZE__MIN_GIB": "many"})
    assert done.returncode == 2
    assert "GPU_AGENT_SIZE__MIN_GIB: 'many' should be a whole number." in done.stderr


async def test_the_documented_plugin_follows_the_config_file(make_node, install, tmp_path):
    node, config = make_node(model=["t4", "l4", "a100"], gpus=3), tmp_path / "config.yaml"
    config.write_text("agent: {size: {minGib: 30}}")
    env = install(None, my_package=documented("python"))
    async with (
        StandInKubelet(node.root) as kubelet,
        AgentProcess(node.root, f"--config-file={config}", env=env),
    ):
        assert await kubelet.offered(1) == [node.gpus[2].uuid]
        config.write_text("agent: {size: {minGib: 10}}")
        await kubelet.offered(3)


async def test_a_plugin_that_crashes_or_cannot_be_imported_takes_down_only_itself(node, install, tmp_path):
    trace = tmp_path / "imported"
    env = install(
        {name: f"{name}:plugin" for name in ("crashing", "broken", "dormant")},
        crashing=CRASHING,
        broken="import no_such_module",
        dormant=f"open({str(trace)!r}, 'w').close()",
    ) | {"GPU_AGENT_DORMANT__ENABLED": "false", "GPU_AGENT_DORMANT__COLOUR": "red"}
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        await kubelet.offered(4)
        report = await agent.status(lambda report: report["plugins"]["crashing"]["restarts"] >= 2)
    assert report["ready"]
    assert report["plugins"]["device_plugin"] == {"state": "running", "restarts": 0}
    assert report["plugins"]["dormant"]["state"] == "disabled"
    assert not trace.exists()
    broken, crashing = sorted(finding["message"] for finding in report["findings"])
    assert "no_such_module" in broken
    assert "GPU_AGENT_BROKEN__ENABLED=false" in broken
    assert crashing == "crashing failed: RuntimeError: out of ideas"
    [traceback] = agent.events(task="crashing")
    assert "out of ideas" in traceback["traceback"]
