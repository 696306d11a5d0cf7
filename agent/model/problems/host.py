"""What `doctor` and the validator find on the host, beyond what the agent's core reports."""

from agent.model.findings import Problem
from agent.model.problems import WARNING

GPUS_LEAK = Problem(
    "gpus-leak",
    WARNING,
    "Pods that ask for no GPU get all of them if their image sets NVIDIA_VISIBLE_DEVICES=all.",
    "Make runc or crun the default runtime. The agent needs no NVIDIA runtime.",
)
