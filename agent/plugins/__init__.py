"""The built-in plugins. None imports another, and a disabled one is not imported."""
