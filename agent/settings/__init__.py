"""Settings come from flags, then the environment, then the config file, then defaults."""
