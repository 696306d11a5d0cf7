"""What the demo's scenes are played on."""

from dataclasses import dataclass
from pathlib import Path

from agent.cli.terminal import Terminal
from agent.sim.apiserver import StandInApiServer
from agent.sim.demo.process import AgentProcess
from agent.sim.kubelet import StandInKubelet
from agent.sim.node import SimNode

GPUS = 8


@dataclass(frozen=True, slots=True)
class Stage:
    node: SimNode
    kubelet: StandInKubelet
    api: StandInApiServer
    agent: AgentProcess
    terminal: Terminal
    config: Path
