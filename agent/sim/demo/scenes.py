"""What the demo shows. Every figure in it is read from the running agent or from the kubelet."""

from dataclasses import dataclass
from time import perf_counter

from agent.cli.status import show_status
from agent.cli.terminal import Terminal, text
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet
from agent.sim.node import SimNode

GPUS = 8


@dataclass(frozen=True, slots=True)
class Stage:
    node: SimNode
    kubelet: StandInKubelet
    agent: AgentProcess
    terminal: Terminal


async def no_driver_yet(stage: Stage) -> None:
    """The agent starts before the driver. It waits, and says why."""
    report = await stage.agent.status(lambda report: report["driver_state"] == "waiting")
    finding = report["findings"][0]
    stage.terminal.facts([("Finding", f"{finding['code']}: {finding['message']}"), ("Fix", finding["fix"])])


async def driver_arrives(stage: Stage) -> None:
    """A driver container comes up. Nobody tells the agent where."""
    stage.node.install_driver()
    began = perf_counter()
    await stage.kubelet.offered(GPUS)
    stage.terminal.line(f"The kubelet had {GPUS} GPUs {perf_counter() - began:.2f} s later.")
    stage.terminal.line()
    show_status(stage.terminal, await stage.agent.status(lambda report: report["ready"]))


async def pod_gets_gpus(stage: Stage) -> None:
    """A pod asks for 2 GPUs, and gets them with no NVIDIA runtime."""
    admission = await stage.kubelet.admit(2)
    grant = admission.grant
    chosen = [f"{gpu.index} (NUMA {gpu.numa_node})" for gpu in stage.node.gpus if gpu.uuid in admission.ids]
    cuda = next(mount for mount in grant.mounts if mount.container_path.endswith("/libcuda.so.1"))
    source = stage.node.path(cuda.host_path).resolve().relative_to(stage.node.root.resolve())
    stage.terminal.facts(
        [
            ("GPUs", " and ".join(chosen)),
            ("Nodes", " ".join(node.container_path.removeprefix("/dev/") for node in grant.nodes)),
            ("Mounts", f"{len(grant.mounts)}, such as {cuda.container_path}"),
            ("", f"from /{source}"),
        ]
    )


async def kubelet_restarts(stage: Stage) -> None:
    """The kubelet restarts, and deletes the agent's socket."""
    await stage.kubelet.stop()
    await stage.kubelet.start()
    healthy = await stage.kubelet.offered(GPUS)
    stage.terminal.line(f"The agent registered again, with {len(healthy)} GPUs.")


SCENES = (no_driver_yet, driver_arrives, pod_gets_gpus, kubelet_restarts)


async def play(stage: Stage) -> None:
    for number, scene in enumerate(SCENES, 1):
        stage.terminal.line()
        stage.terminal.line(text(f"{number}. {scene.__doc__}", "bold cyan"))
        await scene(stage)
