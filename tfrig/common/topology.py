"""Which physical core and NUMA node each CPU belongs to.

Run as a program, this prints the answer as JSON. The host does that in a container, because the engine may be in
a virtual machine with CPUs of its own. That container is of the base image, so this file imports nothing of tfrig's.
"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cpu:
    id: int
    core: int
    """The lowest CPU number on the same physical core. The kernel's core_id repeats on every socket."""
    numa_node: int


def read_topology(root: Path = Path("/sys/devices/system")) -> list[Cpu]:
    """The CPUs that this process may run on. Where sysfs is silent, each is a core of its own on node 0."""
    ids = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    numa_nodes = {
        cpu: int(path.parent.name.removeprefix("node"))
        for path in root.glob("node/node[0-9]*/cpulist")
        for cpu in _read_cpus(path)
    }
    return [
        Cpu(
            id=cpu,
            core=min(_read_cpus(root / f"cpu/cpu{cpu}/topology/thread_siblings_list"), default=cpu),
            numa_node=numa_nodes.get(cpu, 0),
        )
        for cpu in sorted(ids)
    ]


def _read_cpus(path: Path) -> list[int]:
    try:
        text = path.read_text().strip()
    except OSError:
        return []
    ranges = [part.split("-") for part in text.split(",") if part]  # A node with memory only lists no CPU.
    return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]


if __name__ == "__main__":
    print(json.dumps([asdict(cpu) for cpu in read_topology()]))
