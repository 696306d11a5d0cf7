"""Logic that acts on the node, and that several plugins or commands need."""
