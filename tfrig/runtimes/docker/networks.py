"""The cluster's Docker networks: the private one, and a second that --online adds for one run.

The host must stay out of the private network, since any of its users could run code on a node that they reach.
`internal` does not do that: the host has an address on the network's bridge. With inhibit_ipv4 it has none.
See https://github.com/moby/moby/pull/49262.
"""

import ipaddress
import logging
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import docker
import psutil
import yaml

from tfrig.common.errors import TfrigError
from tfrig.host.console import say
from tfrig.runtimes.docker.containers import project_filter

log = logging.getLogger(__name__)

NO_HOST_ADDRESS = "com.docker.network.bridge.inhibit_ipv4"
_BRIDGE_NAME = "com.docker.network.bridge.name"
#: Marks the network of --online. With Compose's own label, Compose would take it for one that its file has lost.
ONLINE_LABEL = "tfrig.online"
#: The second has the real servers where the first names systemd's stub.
_RESOLVER_FILES = ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def write_network_override(folder: Path, file: Path) -> tuple[Path, ...]:
    """Return an override that adds the option to the Compose file's internal networks, or none if they have it."""
    networks = yaml.safe_load(file.read_bytes()).get("networks")
    if not isinstance(networks, dict):
        return ()
    # Each network is repeated whole, since Compose 1 does not merge its definitions and would lose `internal`.
    # See load_mapping in https://github.com/docker/compose/blob/1.29.2/compose/config/config.py.
    closed = {name: _with_option(network) for name, network in networks.items() if _lacks_option(network)}
    if not closed:
        return ()
    override = folder / "networks.yaml"
    override.write_text(yaml.safe_dump({"services": {}, "networks": closed}))
    return (override,)


def has_host_reachable_network(client: docker.DockerClient, project: str) -> bool:
    """Return whether a network of the project was created without the option, which cannot be added later."""
    return any((network["Options"] or {}).get(NO_HOST_ADDRESS) != "true" for network in _bridges(client, project))


def check_host_is_outside(client: docker.DockerClient, project: str) -> None:
    """Raise if the kernel shows a host address on a bridge of the project, whatever the engine says of its options."""
    interfaces = psutil.net_if_addrs()
    for network in _bridges(client, project):
        bridge = (network["Options"] or {}).get(_BRIDGE_NAME) or f"br-{network['Id'][:12]}"
        for entry in interfaces.get(bridge, ()):
            if entry.family == socket.AF_INET:
                advice = f"The engine ignored {NO_HOST_ADDRESS}. Upgrade it to 20.10 or later."
            elif entry.family == socket.AF_INET6 and network.get("EnableIPv6"):  # without it, nodes have no IPv6
                advice = "Set the network's enable_ipv6 to false in the Compose file, and run `tfrig down`."
            else:
                continue
            raise TfrigError(
                f"This machine has the address {entry.address} in the network {network['Name']}, "
                "so any of its users could run code on the nodes.",
                advice=advice,
            )


def _with_option(network: dict[str, Any]) -> dict[str, Any]:
    return network | {"driver_opts": _options(network) | {NO_HOST_ADDRESS: "true"}}


def _options(network: dict[str, Any]) -> dict[str, Any]:
    options = network.get("driver_opts")
    return options if isinstance(options, dict) else {}


def _lacks_option(network: Any) -> bool:
    if not isinstance(network, dict) or not network.get("internal") or network.get("driver", "bridge") != "bridge":
        return False
    return _options(network).get(NO_HOST_ADDRESS) != "true"


def _bridges(client: docker.DockerClient, project: str) -> list[dict[str, Any]]:
    networks = client.api.networks(filters=project_filter(project))
    return [network for network in networks if network["Internal"] and network["Driver"] == "bridge"]


def open_online_network(client: docker.DockerClient, project: str, containers: list[str]) -> None:
    """Connect containers to a new network that reaches the outside. It publishes no port."""
    network = client.networks.create(f"{project}_online", labels={ONLINE_LABEL: project}, check_duplicate=True)
    for container in containers:
        network.connect(container)


def online_networks(client: docker.DockerClient, project: str) -> list[dict[str, Any]]:
    return list(client.api.networks(filters={"label": f"{ONLINE_LABEL}={project}"}))


def close_online_network(client: docker.DockerClient, project: str) -> None:
    """Remove the network of --online if there is one. A killed command leaves it behind."""
    for network in online_networks(client, project):
        with suppress(docker.errors.NotFound):  # it is gone already
            # Stopped containers too, which could not start again on a network that is gone.
            for container in client.api.containers(all=True, filters={"network": network["Name"]}):
                try:
                    client.api.disconnect_container_from_network(container["Id"], network["Id"], force=True)
                except docker.errors.APIError:
                    log.debug("%s could not be disconnected", container["Id"], exc_info=True)
            client.api.remove_network(network["Id"])


def name_servers() -> list[str]:
    """Return this machine's DNS servers that a container can reach. The Compose file names none that answers."""
    for file in _RESOLVER_FILES:
        try:
            text = Path(file).read_text(errors="replace")
        except OSError:
            log.debug("%s could not be read", file, exc_info=True)
            continue
        servers = re.findall(r"^nameserver\s+([\d.]+)\s*$", text, re.MULTILINE)
        if reachable := [server for server in servers if not _is_loopback(server)]:
            return reachable[:2]  # Docker uses three, and the Compose file has one
    say("Containers can reach no name server of this machine. To look up names, put one in the Compose file's dns.")
    return []


def proxy_variables() -> dict[str, str]:
    """Return this shell's proxy variables, without proxies on loopback, which a container cannot reach."""
    variables = {name: value for name, value in os.environ.items() if name.lower() in (*_PROXIES, "no_proxy") and value}
    for name, value in list(variables.items()):
        with suppress(ValueError):  # it is no URL, and is passed on as it is
            if name.lower() in _PROXIES and _is_loopback(urlsplit(value if "//" in value else f"//{value}").hostname):
                say(f"{name} is on this machine's loopback, which nodes cannot reach. It is not passed to them.")
                del variables[name]
    if proxies := sorted(name for name in variables if name.lower() in _PROXIES):
        say(f"The script is given this shell's {', '.join(proxies)}.")
    return variables if proxies else {}


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"
