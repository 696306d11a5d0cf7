"""Runs the doctor's checks and a CUDA kernel, at the start and after each change, and says how that went."""

from agent.plugin import Plugin
from agent.plugins.validator.settings import COMPONENT, ValidatorSettings
from agent.plugins.validator.validate import validate

plugin = Plugin("validator", ValidatorSettings, validate, paused_by=COMPONENT)
