import json
import os
import subprocess
import sys

import pytest

from tfrig.common.topology import Cpu, read_topology


@pytest.fixture
def sysfs(tmp_path):
    """2 sockets of 2 cores with SMT, and a third NUMA node that has only memory."""
    files = {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    files |= {"node/node0/cpulist": "0-1,4-5", "node/node1/cpulist": "2-3,6-7", "node/node2/cpulist": ""}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path


def allow(monkeypatch, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)


def test_siblings_share_a_core_and_sockets_do_not(sysfs, monkeypatch):
    allow(monkeypatch, range(8))
    assert read_topology(sysfs) == [Cpu(n, core=n % 4, numa_node=n % 4 // 2) for n in range(8)]


def test_only_cpus_that_the_process_may_use_are_listed(sysfs, monkeypatch):
    allow(monkeypatch, [7, 1])
    assert read_topology(sysfs) == [Cpu(1, 1, 0), Cpu(7, 3, 1)]


def test_without_sysfs_each_cpu_is_a_core(tmp_path, monkeypatch):
    allow(monkeypatch, [2, 3])
    assert read_topology(tmp_path / "absent") == [Cpu(2, 2, 0), Cpu(3, 3, 0)]


def test_without_affinity_every_cpu_is_listed(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert read_topology(tmp_path) == [Cpu(n, n, 0) for n in range(3)]


def test_the_module_prints_this_machines_cpus_as_json():
    output = subprocess.check_output([sys.executable, "-m", "tfrig.common.topology"], timeout=30)
    assert [Cpu(**fields) for fields in json.loads(output)] == read_topology() != []
