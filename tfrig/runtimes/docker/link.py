"""--link: a switch container for one run, and a short-lived one that plugs each node into it.

Only these two have NET_ADMIN. The switch holds every node's TUN device, so the links go when it ends, and it ends
when its standard input closes, as that does when the command is killed.
"""

import json
import logging
import queue
import socket
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import docker
from docker.utils.socket import STDOUT, frames_iter

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.network_link import Link, SwitchReport, format_rate
from tfrig.common.run_folder import RunFolder
from tfrig.environments.docker_api import ENGINE_ERRORS, ContainerFailed, explanation, remove_container, run_container
from tfrig.host.console import say
from tfrig.runs.folders import add_note
from tfrig.runtimes.docker.containers import container_name, project_filter
from tfrig.runtimes.docker.machine import Machine

log = logging.getLogger(__name__)

#: Not Compose's label, or Compose would take these containers for its own.
LABEL = "tfrig.link"
START_SECONDS = 60
#: How often new containers are looked for.
LOOK_SECONDS = 0.5
PLUG_TRIES = 3
#: A rate counts as reached from this share on.
REACHED = 0.9
#: The most that the engine allows. The switch then gets a CPU as soon as a packet is due.
_CPU_SHARES = 262_144


class Wiring(NamedTuple):
    """A container on its networks. It is another after each start, and after each change of its networks."""

    id: str
    name: str
    endpoints: tuple[str, ...]
    networks: tuple[tuple[str, str], ...]  # as plug() takes them


class Switch:
    """The container that forwards all traffic between a run's nodes, at the rate and delay of --link."""

    def __init__(self, machine: Machine, project: str, image: str, cpus: str, link: Link, folder: RunFolder) -> None:
        """Start the switch and plug in the nodes that are up. A thread plugs in those that come later."""
        self._client = machine.client
        self._project = project
        self._link = link
        self._folder = folder
        self._image = image
        self._settings = _settings(project) | machine.mount_settings()
        self._plugged: set[Wiring] = set()
        self._tries: Counter[Wiring] = Counter()
        self._closing = threading.Event()
        self._stream: Any = None
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        try:
            self._check_networks()
            self._start(cpus)
            if failures := self._plug_newcomers():
                raise self._refusal(next(iter(failures.values())))
        except BaseException as error:
            self.close()
            if isinstance(error, ENGINE_ERRORS):
                raise self._refusal(explanation(error)) from None
            raise
        self._watcher.start()

    def close(self) -> None:
        self._closing.set()
        if self._watcher.is_alive():
            self._watcher.join(START_SECONDS)
        if self._stream:
            with suppress(OSError):  # it is closed already
                getattr(self._stream, "_sock", self._stream).shutdown(socket.SHUT_RDWR)
            self._stream._response.close()
        try:
            remove_link_containers(self._client, self._project)
        except ENGINE_ERRORS:  # the switch ends by itself too
            log.debug("The switch could not be removed", exc_info=True)

    def _check_networks(self) -> None:
        """Refuse IPv6, and name any container of another project that the nodes will no longer reach."""
        own = self._members()
        networks = [network for entry in own for network in (entry["NetworkSettings"]["Networks"] or {}).values()]
        if any(network.get("GlobalIPv6Address") for network in networks):
            raise InputError(
                "--link shapes IPv4 only, and the nodes have IPv6 too. Turn off the network's enable_ipv6."
            )
        ids = sorted({network["NetworkID"] for network in networks})
        attached = {container_name(entry) for entry in self._client.api.containers(filters={"network": ids})}
        others = attached - {container_name(entry) for entry in own}
        if ids and others:
            say(f"Under --link the nodes cannot reach {', '.join(sorted(others))}, which is not in their project.")

    def _members(self) -> list[dict[str, Any]]:
        return list(self._client.api.containers(filters=project_filter(self._project)))

    def _start(self, cpus: str) -> None:
        self._container = self._client.containers.create(
            self._image,
            [str(self._link)],
            name=f"{self._project}-switch",
            network_mode="none",
            mounts=[docker.types.Mount("/switch", None)],
            cpuset_cpus=cpus,
            cpu_shares=_CPU_SHARES,
            stdin_open=True,
            auto_remove=True,
            **self._settings,
        )
        self._stream = self._container.attach_socket(params=dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1))
        self._container.start()
        first: queue.Queue[float | str] = queue.Queue()
        threading.Thread(target=self._listen, args=(first,), daemon=True).start()
        try:
            reached = first.get(timeout=START_SECONDS)
        except queue.Empty:
            reached = f"it was not ready within {START_SECONDS} s"
        if isinstance(reached, str):
            raise self._refusal(reached)
        say(f"Each node has a link of {self._link.describe()}.")
        if reached < REACHED * self._link.bits_per_second:
            self._note(
                "link-limited",
                f"This machine carries at most about {format_rate(reached)} through a link, so the run is slower than "
                f"{format_rate(self._link.bits_per_second)} would make it. For such rates, see the report's forecast "
                "of a run without --link.",
            )

    def _listen(self, first: "queue.Queue[float | str]") -> None:
        """Read the switch's reports until it ends. ``first`` gets the rate that it reached, or why it has none."""
        partial_line = b""
        errors = b""
        is_ready = False
        try:
            for stream, data in frames_iter(self._stream, tty=False):
                if stream != STDOUT:
                    errors += data
                    continue
                *lines, partial_line = (partial_line + data).split(b"\n")
                for line in lines:
                    report = SwitchReport(*json.loads(line))
                    if report.kind == "ready":
                        is_ready = True
                        first.put(report.value)
                    else:
                        self._note(*_trouble(report))
        except (OSError, ValueError, *ENGINE_ERRORS):
            log.debug("The switch's output broke off", exc_info=True)
        reason = _last_line(errors) or "it was stopped"
        first.put(reason)
        if is_ready and not self._closing.is_set():
            self._closing.set()
            self._note(
                "link-lost", f"The network emulator of --link has stopped ({reason}). The run continues without it."
            )

    def _watch(self) -> None:
        while not self._closing.wait(LOOK_SECONDS):
            try:
                for wiring, reason in self._plug_newcomers().items():
                    if self._tries[wiring] == PLUG_TRIES and not self._closing.is_set():
                        detail = f"{wiring.name} could not be given its link, and so reaches no other node: {reason}."
                        add_note(self._folder, "link-failed", wiring.name, detail)
            except ENGINE_ERRORS:  # the run says so if the engine stays away
                log.debug("New containers could not be looked for", exc_info=True)

    def _plug_newcomers(self) -> dict[Wiring, str]:
        """Plug in each container that has no link yet, and return the reason for each failure."""
        wirings = [wiring for wiring in map(_wiring, self._members()) if wiring not in self._plugged]
        wirings = [wiring for wiring in wirings if wiring.networks and self._tries[wiring] < PLUG_TRIES]
        self._tries.update(wirings)
        with ThreadPoolExecutor(4) as pool:
            reasons = dict(zip(wirings, pool.map(self._plug, wirings), strict=True))
        self._plugged |= {wiring for wiring, reason in reasons.items() if not reason}
        return {wiring: reason for wiring, reason in reasons.items() if reason}

    def _plug(self, wiring: Wiring) -> str | None:
        """Give one container its link. Return None, or why that failed."""
        try:
            run_container(
                self._client,
                self._image,
                [str(self._link), wiring.name, json.dumps(wiring.networks)],
                network_mode=f"container:{wiring.id}",
                volumes_from=[self._container.id],
                **self._settings,
            )
        except ContainerFailed as error:
            return _last_line(error.output)
        except ENGINE_ERRORS as error:
            return explanation(error)
        return None

    def _note(self, kind: str, detail: str) -> None:
        add_note(self._folder, kind, None, detail)

    def _refusal(self, reason: str) -> TfrigError:
        return TfrigError(
            f"--link could not be set up: {reason}. It needs an engine that can give a container /dev/net/tun and "
            "NET_ADMIN. On Linux, try `modprobe tun`. Without --link, the report still has a forecast."
        )


def remove_link_containers(client: docker.DockerClient, project: str) -> None:
    """Remove the switch, and any container that was plugging a node into it."""
    for entry in client.api.containers(all=True, filters={"label": f"{LABEL}={project}"}):
        remove_container(client, entry["Id"])


def _settings(project: str) -> dict[str, Any]:
    return {
        "entrypoint": ["python", "-m", "tfrig_ps.shaper"],
        "user": "0:0",  # a capability reaches no other user
        "cap_drop": ["ALL"],
        "cap_add": ["NET_ADMIN"],
        "devices": ["/dev/net/tun"],
        "labels": {LABEL: project},
    }


def _wiring(entry: Mapping[str, Any]) -> Wiring:
    networks = [own for _, own in sorted((entry["NetworkSettings"]["Networks"] or {}).items()) if own["IPAddress"]]
    return Wiring(
        entry["Id"],
        container_name(entry),
        tuple(own["EndpointID"] for own in networks),
        tuple((f"{own['IPAddress']}/{own['IPPrefixLen']}", own["Gateway"]) for own in networks),
    )


def _trouble(report: SwitchReport) -> tuple[str, str]:
    """Return the kind and the text of the event for a report that the switch falls behind."""
    if report.kind == "saturated":
        return "link-limited", (
            f"This machine cannot keep up with all the links at once. Together they carry {format_rate(report.value)}, "
            "so the run is slower than its links would make it. Use a lower rate or fewer nodes."
        )
    return "link-late", (
        f"Packets arrive {1000 * report.value:.1f} ms later than --link asks, since the emulator waits for a CPU. "
        "To free one, use fewer workers, or a wider --cpuset-cpus."
    )


def _last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2].rstrip(".")
