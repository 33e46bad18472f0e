"""The CPU quota of a container or service, under either version of Linux's control groups."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

_PROCESS = Path("/proc/self")
_QUOTA_FILES = {"cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cgroup2": ("cpu.max",)}


def quota_in_cores() -> float:
    """The tightest quota of this process's group and the groups above it; infinite if none."""
    tightest = float("inf")
    for folder, kind in _groups():
        with contextlib.suppress(OSError):  # A group may lack the CPU controller.
            quota, period = " ".join((folder / n).read_text() for n in _QUOTA_FILES[kind]).split()
            if quota.isdecimal():  # No limit is "max" or -1.
                tightest = min(tightest, int(quota) / int(period))
    return tightest


def _groups() -> Iterator[tuple[Path, str]]:
    """The folder and the file system type of each visible group that contains this process."""
    own = {}
    for line in _lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePath(path)
    for line in _lines("mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split()
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container mounts only its own part of the tree, which `root` names.
            root, mount_point = map(_unescaped, mount.split()[3:5])
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePath()
            yield from ((Path(mount_point, group), kind) for group in (inside, *inside.parents))


def _lines(name: str) -> list[str]:
    try:
        return (_PROCESS / name).read_text(errors="surrogateescape").split("\n")[:-1]
    except OSError:  # A kernel may be built without control groups.
        return []


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
