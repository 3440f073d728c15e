"""Cores and bytes."""

import os
import re
import sys
from pathlib import Path

SPARE_BYTES = 2**29  # of memory, which a check must leave free beyond what it needs


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """For ggml, whose threads wait for each other after every node, so that more than one a core slow it down."""
    import psutil

    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def peak_memory() -> int:
    """The most that this process has had resident, in bytes. The pages of mapped files count."""
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There, getrusage would count the parent's peak too.
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def private_memory(process_id: int | None = None) -> int:
    """What a process holds now, without mapped files: the system drops their pages when it needs the room."""
    import psutil

    memory = psutil.Process(process_id).memory_info()
    # On Windows, `vms` is the commit charge.
    return memory.vms if psutil.WINDOWS else memory.rss - getattr(memory, "shared", 0)


def address_space_limit() -> int | None:
    """In bytes, if `ulimit -v` has set one."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def format_bytes(size: int) -> str:
    """In decimal units, as the Hub shows them."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size} bytes"
