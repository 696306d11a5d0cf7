"""Offers GPUs to claims, as the DRA driver `gpu.nvidia.com`."""

from agent.plugin import Plugin
from agent.plugins.dra.serve import serve_claims
from agent.settings.dra import DraSettings

# No `paused_by`: it pauses itself, since pods cannot end unless their claims are unprepared.
plugin = Plugin("dra", DraSettings, serve_claims, serves_devices=True)
