"""How much memory and how many cores this process may really use."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

from obsbuf._core import native
from obsbuf._errors import printable

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_TOO_SMALL_TO_CHECK = 1 << 24  # reading the limits would cost more than allocating

# The system counts a page only once it is written, so blocks that will fill up are counted here.
_counted: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def count_as_used(mapping: mmap.mmap, size: int) -> None:
    """Count the start of a mapping as used for as long as it exists."""
    _counted[mapping] = size


def require_memory(what: str, sizes: Mapping[str, int], fix: str) -> None:
    """Raise a `MemoryError` that lists `sizes` unless their sum is available."""
    needed = sum(sizes.values())
    if needed >= _TOO_SMALL_TO_CHECK and needed > (available := available_memory()):
        raise shortage(what, sizes, available, fix)


def shortage(what: str, sizes: Mapping[str, int], available: float | None, fix: str) -> MemoryError:
    room = "less" if available is None else in_units(available)
    largest_first = sorted(sizes.items(), key=lambda item: -item[1])
    lines = [
        f"{what} needs {in_units(sum(sizes.values()))}, but {room} is available:",
        *(f"  {printable(name)}: {in_units(size)}" for name, size in largest_first),
        fix,
    ]
    return MemoryError("\n".join(lines))


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def available_memory() -> float:
    """Bytes left on the machine and in every enclosing cgroup, less those counted as used."""
    room = _table(_PROC / "meminfo").get("MemAvailable:", _installed_memory() / 1024) * 1024
    for group in _cgroups("memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            # Cached files can be dropped. Shared memory cannot, and is on neither of these lists.
            stat = _table(group / "memory.stat")
            cached = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            room = min(room, limit[0] - used[0] + cached)
    counted = [memoryview(mapping)[:size] for mapping, size in list(_counted.items())]
    return max(0, room - sum(map(native.untouched_bytes, counted)))


def available_cores() -> int:
    """The least of the CPU affinity and the quota of every enclosing cgroup."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups("cpu"):
        share = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(share) == 2:
            limits.append(share[0] // share[1])
    return max(1, min(limits))


def _installed_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf  # Windows commits memory when it is mapped, and refuses by itself
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, in version 1 and version 2."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The numbers in a file; none if it is missing or says "max" or -1, which mean no limit."""
    words = _text(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _table(path: Path) -> dict[str, float]:
    return {row[0]: int(row[1]) for row in map(str.split, _text(path).splitlines())}
