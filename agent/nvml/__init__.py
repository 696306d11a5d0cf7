"""NVML, behind a disposable child process. Only that child imports pynvml."""
