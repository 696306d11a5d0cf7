"""Choosing the config file in force, and changing it while the agent runs."""
