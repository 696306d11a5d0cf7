"""Changing MIG layouts: from a config, through a plan and a handover, to NVML and back on failure."""
