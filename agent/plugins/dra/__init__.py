"""Offers GPUs to claims, as the DRA driver `gpu.nvidia.com`."""

import anyio

from agent.plugin import Plugin
from agent.settings.dra import DraSettings

plugin = Plugin("dra", DraSettings, lambda _: anyio.sleep_forever(), serves_devices=True)
