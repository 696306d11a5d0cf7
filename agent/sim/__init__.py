"""A simulated GPU node: a host tree, a real NVML library, and a daemon that answers for it."""
