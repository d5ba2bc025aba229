"""A container's own counters, from cgroup v1 or v2."""

import os
import time
from collections.abc import Collection
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


class KernelFiles:
    """Reads the kernel's small files again and again. They stay open, as opening costs more than reading."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    def read(self, path: str) -> str:
        """The file's text, or nothing where this kernel does not have it."""
        try:
            if path not in self._descriptors:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
            return os.pread(self._descriptors[path], 16_384, 0).decode()
        except OSError:
            return ""

    def keep_only(self, paths: Collection[str]) -> None:
        for path in self._descriptors.keys() - paths:
            os.close(self._descriptors.pop(path))


class Cgroup:
    """Each reading is None where the kernel does not keep it."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root = str(root)
        self._files = KernelFiles()
        self._v2 = (root / "cgroup.controllers").exists()

    def cpu_seconds(self) -> float | None:
        if self._v2:
            used = self._field("cpu.stat", "usage_usec", 1e-6)
        else:
            nanoseconds = self._read("cpuacct/cpuacct.usage").strip()
            used = int(nanoseconds) * 1e-9 if nanoseconds else None
        return used or None  # this very process has used some, so 0 means that nothing is counted

    def throttled_seconds(self) -> float | None:
        if self._v2:
            return self._field("cpu.stat", "throttled_usec", 1e-6)
        return self._field("cpu/cpu.stat", "throttled_time", 1e-9)

    def memory_bytes(self) -> int | None:
        """Memory that the processes hold, without the page cache, which falls to whoever read a file first."""
        held = self._field("memory.stat", "anon") if self._v2 else self._field("memory/memory.stat", "total_rss")
        return int(held) if held else None

    def quota_cpus(self) -> float | None:
        if self._v2:
            words = self._read("cpu.max").split()
        else:
            words = (self._read("cpu/cpu.cfs_quota_us") + " " + self._read("cpu/cpu.cfs_period_us")).split()
        return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None

    def out_of_memory_kills(self) -> int:
        return int(self._field("memory.events" if self._v2 else "memory/memory.oom_control", "oom_kill") or 0)

    def _read(self, name: str) -> str:
        return self._files.read(f"{self._root}/{name}")

    def _field(self, name: str, key: str, unit: float = 1) -> float | None:
        _, found, rest = ("\n" + self._read(name)).partition(f"\n{key} ")
        return int(rest.split(maxsplit=1)[0]) * unit if found else None


def own_cgroup(root: Path = ROOT, membership: Path = Path("/proc/self/cgroup")) -> Cgroup | None:
    """None where the container has no cgroup to itself, as on a rootless engine to which nothing is delegated."""
    members = root / "cpuacct" / "cgroup.procs"
    try:
        if (root / "cgroup.controllers").exists():
            # Without a cgroup namespace, the root is the whole machine's.
            root /= next(line[4:] for line in membership.read_text().splitlines() if line.startswith("0::/"))
            members = root / "cgroup.procs"
        for _ in range(10):
            # Version 2 lists the processes of other containers as 0. One that `docker exec` starts is so for a moment.
            if "0" not in (pids := members.read_text().split()):
                if str(os.getpid()) in pids:
                    return Cgroup(root)
                break
            time.sleep(0.1)
    except (OSError, StopIteration):
        pass
    print("This container has no cgroup of its own, so only its processes' CPU time and memory are measured.")
    return None
