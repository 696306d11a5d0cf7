"""Plugins that another distribution installs, through a real entry point."""

import re
import signal
import tomllib
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet
from tests.process.sharing.support import eventually, finds

ROOT = Path(__file__).parents[2]
CRASHING = """
from agent.plugin import Plugin, PluginSettings

async def run(context):
    raise RuntimeError("out of ideas")

plugin = Plugin("crashing", PluginSettings, run)
"""
MISTAKEN = """
from agent.plugin import Plugin, PluginSettings, Snapshot

async def run(context):
    with context.bus.subscribe(Snapshot) as changes:
        async for _ in changes:
            for gpu in context.inventory.gpus:
                for query in ("temperature", "telemetry"):  # an unknown name, and missing arguments
                    try:
                        await context.nvml.ask(gpu, query)
                    except Exception as error:
                        context.log.info("The query failed", asked=f"{query} {gpu.index}", reason=str(error))

plugin = Plugin("mistaken", PluginSettings, run)
"""


def documented(language, number=0):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[number]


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


async def test_the_documented_change_waits_for_its_gpu_and_is_undone_after_a_kill(node, api, install):
    def modes():
        return [gpu.compute_mode for gpu in node.gpus]

    source, uuid = documented("python", 1), node.gpus[1].uuid
    assert len(source.splitlines()) < 80
    async with StandInKubelet(node.root) as kubelet:
        env = install({"fence": "fence:plugin"}, fence=source) | api.env
        async with AgentProcess(node.root, env=env) as agent:
            await kubelet.offered(4)
            pod = await kubelet.admit(1, pod="holder", ids=[uuid])
            api.set_annotations({"example.com/fence": uuid})
            await agent.status(lambda report: "fenced" in [each["code"] for each in report["findings"]])
            assert modes() == [0, 0, 0, 0]
            kubelet.end(pod)
            await eventually(lambda: modes() == [0, 2, 0, 0])
            assert uuid not in await kubelet.offered(3)
            await agent.stop(signal.SIGKILL)

        api.set_annotations({"example.com/fence": None})
        assert modes() == [0, 2, 0, 0]
        async with AgentProcess(node.root, env=env):
            await kubelet.offered(4)
            assert modes() == [0, 0, 0, 0]
            api.set_annotations({"example.com/fence": uuid})
            await eventually(lambda: modes() == [0, 2, 0, 0])
            api.set_annotations({"example.com/fence": None})
            await eventually(lambda: modes() == [0, 0, 0, 0])
            await kubelet.offered(4)


async def test_a_gpu_stays_withheld_while_no_plugin_can_undo_its_change(node, api, install):
    uuid = node.gpus[1].uuid
    async with StandInKubelet(node.root) as kubelet:
        env = install({"fence": "fence:plugin"}, fence=documented("python", 1)) | api.env
        api.set_annotations({"example.com/fence": uuid})
        async with AgentProcess(node.root, env=env) as agent:
            await eventually(lambda: node.gpus[1].compute_mode == 2)
            await agent.stop(signal.SIGKILL)
        async with AgentProcess(node.root, env=env | {"GPU_AGENT_FENCE__ENABLED": "false"}) as agent:
            await agent.status(
                lambda report: "change-not-undone" in [each["code"] for each in report["findings"]]
            )
            assert uuid not in await kubelet.offered(3)


async def test_a_paused_plugin_withholds_nothing_and_pauses_no_other(make_node, api, install):
    node = make_node(model="a100", gpus=2)
    source = documented("python").replace("run)", 'run, paused_by="mine", serves_devices=True)')
    async with StandInKubelet(node.root) as kubelet:
        env = install(None, my_package=source) | api.env | {"GPU_AGENT_SIZE__MIN_GIB": "500"}
        async with AgentProcess(node.root, env=env) as agent:
            await agent.status(
                lambda report: [each["code"] for each in report["findings"]] == ["too-small"] * 2
            )
            api.set_labels({"nvidia.com/gpu.deploy.mine": "false"})
            await kubelet.offered(2)
            assert (await agent.status())["plugins"]["size"]["state"] == "paused"
            api.set_labels({"nvidia.com/gpu.deploy.mine": None})
            await kubelet.offered(0)


@pytest.mark.parametrize("error", ["__import__('asyncio').CancelledError()", "SystemExit(3)"])
async def test_a_plugin_that_raises_what_would_end_a_task_is_restarted_with_a_back_off(node, install, error):
    env = install(
        {"crashing": "crashing:plugin"}, crashing=CRASHING.replace('RuntimeError("out of ideas")', error)
    )
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        await kubelet.offered(4)
        report = await agent.status(lambda report: report["plugins"]["crashing"]["restarts"] >= 2)
    assert [finding["code"] for finding in report["findings"]] == ["plugin-failed"]


async def test_a_mistake_in_a_plugins_query_costs_no_gpu(make_node, install):
    node = make_node(gpus=2)
    env = install({"mistaken": "mistaken:plugin"}, mistaken=MISTAKEN)
    async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, env=env) as agent:
        for query in ("temperature", "telemetry"):
            assert query in (await agent.logged(asked=f"{query} 1"))["reason"]
        await kubelet.offered(2)
        assert (await agent.status())["findings"] == []


@pytest.fixture
def fence(node, api, install):
    """Starts the documented plugin after some edits, and asks it for GPU 1."""

    @asynccontextmanager
    async def start(edits=(), *flags):
        source = documented("python", 1)
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        env = install({"fence": "fence:plugin"}, fence=source) | api.env
        async with StandInKubelet(node.root) as kubelet, AgentProcess(node.root, *flags, env=env) as agent:
            await kubelet.until(lambda: len(kubelet.healthy()) >= 4)
            yield (
                kubelet,
                agent,
                lambda uuid=node.gpus[1].uuid: api.set_annotations({"example.com/fence": uuid}),
            )

    return start


PROHIBIT = 'await control.ask("set_compute_mode", PROHIBITED)'


async def test_a_reservation_that_still_waits_can_be_withdrawn(node, fence):
    async with fence() as (kubelet, agent, ask):
        await kubelet.admit(1, pod="holder", ids=[node.gpus[1].uuid])
        ask()
        await finds(agent, "fenced")
        ask(None)
        await agent.status(lambda report: not report["findings"])
        assert node.gpus[1].compute_mode == 0


async def test_a_lasting_change_that_alters_the_inventory_leaves_its_gpu_on_offer(node, fence):
    edits = [
        ('lost_at = "reload"', 'lost_at = "reload"\n    alters_inventory = True'),
        ("PROHIBITED = 2", "PROHIBITED = 3"),
        ("Prohibit(before))\n            await anyio.sleep_forever()", 'Prohibit(before), owner="fence")'),
    ]
    async with fence(edits) as (kubelet, agent, ask):
        ask()
        await eventually(lambda: node.gpus[1].compute_mode == 3)
        await agent.status(lambda report: not report["findings"])
        await kubelet.offered(4)


async def test_a_reservation_stops_an_idle_mps_daemon_and_gives_it_back(node, fence, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("version: v1\nsharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}")
    async with fence((), f"--config-file={config}") as (kubelet, _, ask):
        await kubelet.offered(8)
        ask()
        await eventually(lambda: [gpu.compute_mode for gpu in node.gpus] == [3, 2, 3, 3])
        assert len(node.mps_daemons()) == 3
        ask(None)
        await kubelet.offered(8)
        config.write_text("version: v1")
        await eventually(lambda: [gpu.compute_mode for gpu in node.gpus] == [0, 0, 0, 0])


async def test_a_cancelled_change_is_undone_only_after_its_program_has_ended(node, fence):
    smi = 'await control.run_smi("compute-policy", "-i", control.gpu.uuid, "--set-timeslice", "{}")'
    undo = 'await control.ask("set_compute_mode", self.before)'
    async with fence([(PROHIBIT, f"{PROHIBIT}; {smi.format(3)}"), (undo, f"{undo}; {smi.format(0)}")]) as rig:
        kubelet, agent, ask = rig
        node.hang(call="gpuSimSetTimeSlice")
        others = set(node.clients())
        ask()
        await eventually(lambda: node.gpus[1].compute_mode == 2 and set(node.clients()) - others)
        ask(node.gpus[0].uuid)  # its reservation begins only once the first has been cancelled
        await eventually(lambda: node.gpus[0].compute_mode == 2)
        assert node.gpus[1].compute_mode == 2
        node.clear_faults()
        ask(None)
        await kubelet.offered(4)
        await agent.status(lambda report: not report["findings"])
        assert [(gpu.compute_mode, gpu.time_slice) for gpu in node.gpus] == [(0, 0)] * 4


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('    kind = "example.com/prohibit"\n', "", "kind"),
        ('"reload"', '"sometimes"', "lost_at"),
        ('"example.com/prohibit"', '"compute-mode"', "its kind is taken"),
        (", changes=(Prohibit,)", "", "not in its plugin's `changes`"),
        ("Prohibit(before)", "Prohibit(object())", "cannot be stored"),
        ("apply(gpu.uuid,", "apply(context.inventory.gpus[0].uuid,", "has not locked"),
        (PROHIBIT, "await control.reset()", "alters_inventory"),
    ],
)
async def test_a_mistake_in_a_change_fails_only_its_plugin(node, fence, old, new, said):
    async with fence([(old, new)]) as (kubelet, agent, ask):
        ask()
        await finds(agent, "plugin-failed", "fence", said)
        ask(None)
        await kubelet.offered(4)
        assert [(gpu.compute_mode, gpu.resets) for gpu in node.gpus] == [(0, 0)] * 4


async def test_a_mig_config_that_waits_for_another_plugins_gpu_can_be_withdrawn(node, api, fence):
    async with fence() as (kubelet, _, ask):
        ask()
        await eventually(lambda: node.gpus[1].compute_mode == 2)
        api.set_labels({"nvidia.com/mig.config": "all-enabled"})
        await api.until(lambda: "another change" in api.annotations.get("gpu-node-agent/mig-reason", ""))
        api.set_labels({"nvidia.com/mig.config": None})
        await kubelet.offered(3)
        ask(None)
        await kubelet.offered(4)
        assert [gpu.mig for gpu in node.gpus] == [None] * 4
