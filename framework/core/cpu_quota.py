"""The share of the processors that Linux control groups allow this process, as in a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the tightest quota of this process's cgroups and their ancestors, or None.

    It is counted in cores, rounded up. `root` is where `proc` and the mounts are looked for.
    """
    quotas = [quota for folder in _cgroup_folders(root) if (quota := _quota_in(folder))]
    return min(quotas, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the folder of each cgroup that holds this process and may limit its CPU time."""
    # By the type of file system. Version 2 has one hierarchy, and version 1 one for `cpu`.
    own = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        options = filesystem.rpartition(" ")[2].split(",")
        if kind not in own or (kind == "cgroup" and "cpu" not in options):
            continue
        # A container's mount shows only the part of the hierarchy from `top` down.
        top, mount_point = map(_unescape, mount.split(" ")[3:5])
        if own[kind].is_relative_to(top) and ".." not in own[kind].parts:
            inside = own[kind].relative_to(top)
            for group in (inside, *inside.parents):
                yield root / mount_point.lstrip("/") / group


def _quota_in(folder: Path) -> int | None:
    version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
    match (_read(folder / "cpu.max") or version_1).split():
        # Without a limit, the quota is "max" or -1.
        case [quota, period] if quota.isdecimal():
            return -(-int(quota) // int(period))
    return None


def _read(file: Path) -> str:
    """Read a file that other systems lack, and that a sandbox may hide."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)
