"""How many threads this process can keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that it may run on, or fewer if a container's quota would throttle them.

    Two threads on one core share its vector units, so the second would only add hand-overs.
    """
    cores = {_core_of(root, cpu) for cpu in os.sched_getaffinity(0)}
    return max(1, min([len(cores), *_quotas(root)]))


def _core_of(root: Path, cpu: int) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return f"only {cpu}"


def _quotas(root: Path) -> list[int]:
    """In whole cores, for its control groups and all above them, of either version."""
    groups, quotas = {Path()}, []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            groups.add(own := Path(line.split(":", 2)[-1].lstrip("/")))
            groups.update(own.parents)
    for group in groups:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            folder = root / "sys/fs/cgroup" / ("cpu" if len(files) > 1 else "") / group
            with suppress(OSError, ValueError):  # No limit is written as "max", or as -1.
                quota, period = map(int, " ".join((folder / each).read_text() for each in files).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas
