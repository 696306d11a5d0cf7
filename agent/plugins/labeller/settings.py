from pydantic import Field

from agent.plugin import PluginSettings


class LabellerSettings(PluginSettings):
    node_labels: bool = Field(True, description="Write the labels straight to the Node.")
    node_feature: bool = Field(False, description="Also keep them in a NodeFeature object, for NFD.")
    feature_file: str = Field(
        "",
        pattern=r"^(/.*/features\.d/[^/.][^/]*)?$",
        description="Also keep them in this file on the host, in NFD's features.d directory.",
    )
    no_timestamp: bool = Field(False, description="Leave out nvidia.com/gfd.timestamp.")
    machine_type_file: str = Field(
        "/sys/class/dmi/id/product_name", description="The host file that gives nvidia.com/gpu.machine."
    )
