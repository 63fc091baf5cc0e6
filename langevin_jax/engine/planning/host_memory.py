"""How much host memory this process may use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def get_host_memory_bytes(root: Path = Path("/")) -> float:
    """The least of the physical memory, the container's limit and the process's `ulimit`."""
    limits = [math.inf, *_iterate_cgroup_limits(root), *_iterate_resource_limits(root)]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits)


def _iterate_cgroup_limits(root: Path) -> Iterator[int]:
    """The limits of the process's cgroup and of its ancestors, in cgroup v2 and v1."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        relative_path = Path(group.lstrip("/"))
        for directory in (relative_path, *relative_path.parents):
            if (text := _read_text(mount / directory / file_name).strip()).isdigit():
                yield int(text)


def _iterate_resource_limits(root: Path) -> Iterator[int]:
    """`ulimit -v` and `ulimit -d`, less the address space that is already mapped."""
    if sys.platform == "win32":
        return
    import resource

    page_counts = _read_text(root / "proc/self/statm").split()
    for kind, index in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used_bytes = int(page_counts[index]) * resource.getpagesize() if page_counts else 0
            yield max(limit - used_bytes, 0)


def _read_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
