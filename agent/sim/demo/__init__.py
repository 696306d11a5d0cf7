"""A guided run of the real agent on a simulated node."""
