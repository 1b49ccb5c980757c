"""Measures the peak memory of a process on Linux."""


def get_peak_memory():
    """Return this process's peak resident memory in bytes."""
    with open("/proc/self/status") as file:
        return next(1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM"))
