"""Withdraws faulty GPUs, remembers them, brings them back on evidence, and says why."""

from agent.plugin import Plugin
from agent.plugins.health.settings import HealthSettings
from agent.plugins.health.watch import watch_health

plugin = Plugin("health", HealthSettings, watch_health, vets_devices=True)
