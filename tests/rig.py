"""A cluster for the integration tests, with evidence taken from Docker and the kernel and not from tfrig."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
import psutil
import pytest

from lasting import PORTS
from tfrig import Cluster
from tfrig.common.cpuset import parse_cpus
from tfrig.common.topology import read_topology
from tfrig.plan.hardware import allowed_cpus
from tfrig.runtimes.docker.compose import compose_program

REPOSITORY = Path(__file__).resolve().parent.parent
SCRIPTS = REPOSITORY / "tests" / "scripts"
RELEASED = REPOSITORY / "tests" / "released"
#: For a run that a test stops by itself.
ENDLESS = 100_000


def choose_cpus(pool):
    """One thread each of two cores, or one CPU where there is one core.

    How nodes are placed, and with that their speeds and findings, depends on the machine's cores and threads. On
    these CPUs every machine has one of two shapes. tests/unit/test_cpu_plan.py covers the plans for all others.
    """
    firsts = {cpu.core: cpu for cpu in reversed(pool)}.values()
    return sorted(cpu.id for cpu in sorted(firsts, key=lambda cpu: (cpu.numa_node, cpu.id))[:2])


#: What the integration tests run on, by way of TFRIG_CPUSET.
CPUS = choose_cpus(allowed_cpus(read_topology(), None, os.environ.get("TFRIG_CPUSET")))
needs_two_cores = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")


def eventually(condition, what, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_seconds} s for {what}"
        time.sleep(0.1)
    return value


def assert_even(amounts, tolerance=0.25):
    assert len(amounts) > 1 and sum(amounts.values()) > 0, amounts
    even = sum(amounts.values()) / len(amounts)
    assert all(abs(amount - even) <= tolerance * even for amount in amounts.values()), f"uneven: {amounts}"


def events(result):
    return [(event.kind, event.node) for event in result.events]


def kernel_cpus(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return parse_cpus(re.search(r"Cpus_allowed_list:\s*(\S+)", status)[1])


def command_line(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


class Rig:
    def __init__(self, folder, name, uses_docker):
        self.folder = folder
        self.project = f"tfrig-test-{os.getpid()}-{name}"
        self.file = folder / "compose" / "compose.yaml"
        self.runs = folder / "runs"
        self.file.parent.mkdir()
        self.original = (REPOSITORY / "compose" / "compose.yaml").read_text()
        self.edit()
        self.helper = None  # the lasting runtime's, if this rig uses that
        self.docker = docker.from_env() if uses_docker else None

    def edit(self, workers=2, ps=1, **lines):
        """Write this rig's Compose file, with further lines for the services named."""
        text = self.original
        for service, scale in (("ps", ps), ("worker", workers)):
            extra = f"\n    {lines[service]}" if service in lines else ""
            text = re.sub(rf"(\n  {service}:\n.*?scale:) \d+[^\n]*", rf"\1 {scale}{extra}", text, count=1, flags=re.S)
        self.file.write_text(text)

    def cluster(self, workers=2, ps=1, **options):
        return Cluster(self.project, file=self.file, runs=self.runs, workers=workers, ps=ps, **options)

    def command(self, *arguments):
        return [
            sys.executable,
            *([REPOSITORY / "tests/lasting"] if self.helper else ["-m", "tfrig"]),
            "-p",
            self.project,
            *map(str, arguments),
        ]

    def tfrig(self, *arguments, status=0, prefix=(), env=None):
        done = subprocess.run(
            [*prefix, *self.command(*arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr or arguments[0] == "run", done.stderr
        return done

    def json(self, command, *arguments, **options):
        return json.loads(self.tfrig(command, "--json", *arguments, **options).stdout)

    def spawn(self, *arguments, env=None):
        """Start a command, and return once it has trained for a while."""
        process = subprocess.Popen(
            self.command(*arguments),
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        seen = ""
        while "examples/s" not in seen:
            line = process.stderr.readline()  # every wait of the command has a deadline, so this one has too
            assert line, f"it ended before training:\n{seen}"
            seen += line
        return process

    def plain_compose(self, *arguments, program=None):
        command = [*(program or compose_program()), *arguments]
        return subprocess.run(command, cwd=self.file.parent, check=True, capture_output=True, text=True, timeout=300)

    def containers(self, service=None):
        labels = [f"com.docker.compose.project={self.project}"]
        labels += [f"com.docker.compose.service={service}"] if service else []
        found = self.docker.containers.list(all=True, filters={"label": labels}, ignore_removed=True)
        return sorted(found, key=lambda container: container.name)

    def nodes(self):
        return self.containers("ps") + self.containers("worker")

    def node_names(self, role):
        return [container.name for container in self.containers(role)]

    def leftovers(self):
        return self.containers() + self.networks()

    def networks(self):
        return self.docker.networks.list(filters={"label": f"com.docker.compose.project={self.project}"})

    def stats(self, service=None):
        """Docker's figures by container. It answers once a second, so all are asked together."""
        containers = self.containers(service)
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda container: container.stats(stream=False, one_shot=True), containers)
        return {container.name: answer for container, answer in zip(containers, answers, strict=True)}

    def agents(self, role):
        """Without Docker: the agents that this test's run started, in the order of their nodes."""
        config = json.loads((self.runs / "latest" / ".work" / "live.json").read_text())["result"]["config"]
        if self.helper:
            parent, prefix = psutil.Process(self.helper.pid), role
            ports = [f"--port={port}" for port in PORTS[role]][: config["ps" if role == "ps" else "workers"]]
        else:
            (parent,) = [p for p in psutil.Process().children(True) if "supervisor.py" in str(command_line(p))]
            ports = [node["command"][-1] for node in json.loads(parent.cmdline()[-1])["nodes"]]
            ports, prefix = ports[: config["ps"]] if role == "ps" else ports[config["ps"] :], f"{self.project}-{role}"
        by_port = {process.cmdline()[-1]: process for process in parent.children()}
        return {f"{prefix}-{number}": by_port[port] for number, port in enumerate(ports, start=1)}

    @contextmanager
    def pinned(self, index, cpus):
        """On the lasting runtime: a worker's agent on other CPUs, as `docker update` would put it."""
        port = f"--port={PORTS['worker'][index]}"
        (agent,) = [p for p in psutil.Process(self.helper.pid).children() if port in command_line(p)]

        def pin(cpus):
            for thread in (thread for process in [agent, *agent.children(True)] for thread in process.threads()):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cpus)

        before = agent.cpu_affinity()
        pin(cpus)
        try:
            yield
        finally:
            pin(before)

    def cpu_sets(self, role):
        """What the kernel enforces on each node of a role."""
        if not self.docker:
            return {name: kernel_cpus(agent.pid) for name, agent in self.agents(role).items()}
        status = {c.name: c.exec_run("grep Cpus_allowed_list /proc/1/status").output for c in self.containers(role)}
        return {name: parse_cpus(line.split()[-1].decode()) for name, line in status.items()}

    def cpu_seconds(self, role):
        if self.docker:
            return {name: s["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9 for name, s in self.stats(role).items()}
        trees = {name: [agent, *agent.children(recursive=True)] for name, agent in self.agents(role).items()}
        return {name: sum(sum(process.cpu_times()[:4]) for process in tree) for name, tree in trees.items()}

    def cpu_seconds_over(self, seconds, role="worker"):
        before = self.cpu_seconds(role)
        time.sleep(seconds)  # the length of the measurement, not a wait for something
        return {name: used - before[name] for name, used in self.cpu_seconds(role).items()}

    def close(self):
        if self.docker:
            self.cluster().down()
        shutil.rmtree(self.cluster()._project.state)


def await_event(run, kind, node, count=1):
    """Wait until a run that is going on has recorded this event, and return when that was."""

    def times():
        live = run._live.result
        found = [event.seconds for event in live.events if (event.kind, event.node) == (kind, node)]
        assert len(found) >= count or not run._ended.is_set(), f"the run ended: {live.error} {live.events}"
        return found[count - 1 :]

    return eventually(times, f"{kind} on {node}")[0]


def await_work(run, node):
    """Wait until this worker has got more examples into the weights."""

    def examples():
        assert not run._ended.is_set(), f"the run ended: {run._live.result.error}"
        return next((found.examples or 0 for found in run._live.result.nodes if found.name == node), 0)

    before = examples()
    eventually(lambda: examples() > before, f"{node} to do some work")
