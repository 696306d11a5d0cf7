"""CUDA's driver API, as far as it takes to run one kernel. The agent's own process never loads it."""
