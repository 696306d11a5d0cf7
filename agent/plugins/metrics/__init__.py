"""GPU telemetry under dcgm-exporter's names, and what each pod uses."""

from agent.plugin import Plugin
from agent.plugins.metrics.sampler import keep_sampling
from agent.plugins.metrics.settings import MetricsSettings

plugin = Plugin("metrics", MetricsSettings, keep_sampling, paused_by="dcgm-exporter")
