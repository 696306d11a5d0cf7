"""The node: its files, its kernel, and the few places where the agent writes."""
