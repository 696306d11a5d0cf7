from typing import Literal

from pydantic import Field

from agent.plugin import PluginSettings


class DevicePluginSettings(PluginSettings):
    allocation_policy: Literal["distributed", "packed"] = Field(
        "distributed", description="Whether replicas and MIG devices go to the least or the most loaded GPU."
    )
