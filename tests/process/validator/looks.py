"""These helpers start the agent, and read its validator's results."""

from agent.sim.demo.process import AgentProcess

CONDITION = "GPUValidated"


def start(node, api=None, *flags, **settings):
    env = {f"GPU_AGENT_VALIDATOR__{name.upper()}": str(value) for name, value in settings.items()}
    return AgentProcess(node.root, *flags, env=env | (api.env if api else {}))


def kernels(report):
    return [check for check in report["checks"] if check["check"] == "cuda"]


async def outcomes(agent, *wanted):
    """Wait until the devices' CUDA checks have these outcomes, and return their reasons."""
    report = await agent.status(lambda seen: tuple(check["outcome"] for check in kernels(seen)) == wanted)
    return [check["reason"] for check in kernels(report)]


def child_of(node, program="agent.cuda.child"):
    """Return the pid of this program, by default the CUDA check, or None if it does not hold the driver."""
    for pid in node.clients():
        try:
            with open(f"/proc/{pid}/cmdline") as command:
                if program in command.read():
                    return pid
        except OSError:
            pass
    return None


def ever_healthy(kubelet):
    lists = [each for resource in kubelet.resources.values() for each in resource.lists]
    return {device.id for each in lists for device in each.devices if device.health == "Healthy"}
