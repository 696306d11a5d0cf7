from typing import Annotated, Literal

from pydantic import Field

from agent.plugin import PluginSettings
from agent.settings.types import CommaSeparated


class DevicePluginSettings(PluginSettings):
    allocation_policy: Literal["distributed", "packed"] = Field(
        "distributed", description="Whether replicas and MIG devices go to the least or the most loaded GPU."
    )
    rival_sockets: Annotated[tuple[str, ...], CommaSeparated] = Field(
        ("nvidia-*.sock", "nvidia.sock", "nvidiaGPU*.sock"),
        description="Sockets of other plugins for the same GPUs. While one is served, the agent waits.",
    )
    takeover_delay: float = Field(
        10,
        ge=0,
        description="Seconds for which such a plugin must be gone, so that it is not just restarting.",
    )
