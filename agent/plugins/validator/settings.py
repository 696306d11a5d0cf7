from pydantic import Field

from agent.plugin import PluginSettings

COMPONENT = "operator-validator"


class ValidatorSettings(PluginSettings):
    cuda: bool = Field(True, description="Run a tiny CUDA kernel on each idle GPU and MIG device.")
    cuda_timeout: float = Field(60, gt=0, description="Seconds after which that counts as hung.")
    withhold: bool = Field(True, description="Take what fails a check off offer. If off, only report it.")
    operator_files: bool = Field(
        False, description="Write the GPU Operator's files in /run/nvidia/validations, for pods that wait."
    )
