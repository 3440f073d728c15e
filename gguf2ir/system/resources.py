"""Cores and bytes."""

import os


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """For ggml, whose threads wait for each other after every node, so that more than one a core slow it down."""
    import psutil

    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def format_bytes(size: int) -> str:
    """In decimal units, as the Hub shows them."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size} bytes"
