"""Cores and bytes."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of Linux's control groups, by controller: the limit's file, and the counter of private memory.
_CONTROLLERS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def usable_cores() -> int:
    """The logical cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_cores() -> int:
    """For ggml, whose threads wait for each other after every node, so that more than one a core slow it down."""
    return min(psutil.cpu_count(logical=False) or usable_cores(), usable_cores())


def free_memory() -> int:
    """In bytes: the machine's, or less in a container with a limit."""
    free = psutil.virtual_memory().available
    for folder, limit, counter in _control_groups():
        with suppress(OSError, ValueError, KeyError):  # There is no such group, or its limit is "max".
            counts = dict(map(str.split, (folder / "memory.stat").read_text("ascii").splitlines()))
            free = min(free, int((folder / limit).read_text("ascii")) - int(counts[counter]))
    return max(free, 0)


def total_memory() -> int:
    """In bytes: the machine's, or less in a container with a limit."""
    total = psutil.virtual_memory().total
    for folder, limit, _ in _control_groups():
        with suppress(OSError, ValueError):
            total = min(total, int((folder / limit).read_text("ascii")))
    return total


def _control_groups() -> Iterator[tuple[Path, str, str]]:
    """This process's own, and those above it. A container may see its own at the root, under another name."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text("utf-8", "surrogateescape").splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _CONTROLLERS:
                own = Path(name.lstrip("/"))
                yield from ((_GROUPS / controller / each, *_CONTROLLERS[controller]) for each in (own, *own.parents))


def peak_memory() -> int:
    """The most that this process has had resident, in bytes. The pages of mapped files count."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There, getrusage would count the parent's peak too.
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def private_memory(process_id: int | None = None) -> int:
    """What a process holds now, without mapped files: the system drops their pages when it needs the room."""
    memory = psutil.Process(process_id).memory_info()
    # On Windows, `vms` is the commit charge.
    return memory.vms if psutil.WINDOWS else memory.rss - getattr(memory, "shared", 0)


def address_space_limit() -> int | None:
    """In bytes, if `ulimit -v` has set one."""
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def format_bytes(size: int) -> str:
    """In decimal units, as the Hub shows them."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size} bytes"
