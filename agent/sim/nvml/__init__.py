"""NVML's behaviour. To add a function, write its handler in one of these modules: the library exports it."""

from agent.sim.nvml import (
    devices,
    events,
    fields,
    gpm,
    health,
    instances,
    links,
    partitioning,
    profiles,
    sensors,
    system,
    workloads,
)
from agent.sim.nvml.calls import HANDLERS

__all__ = [
    "HANDLERS",
    "RELAYED",
    "devices",
    "events",
    "fields",
    "gpm",
    "health",
    "instances",
    "links",
    "partitioning",
    "profiles",
    "sensors",
    "system",
    "workloads",
]

# The functions that the C side has no code of its own for.
RELAYED = sorted(HANDLERS.keys() - {"nvmlInit", "nvmlInit_v2", "nvmlInitWithFlags", "nvmlShutdown"})
