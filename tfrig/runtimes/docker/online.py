"""A way out for the nodes of one run: a second network, which goes when the run ends. It publishes no port."""

import ipaddress
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import docker

from tfrig.host.console import say

#: Not Compose's label, or Compose would take the network for one that its file has lost.
LABEL = "tfrig.online"
#: The second has the real servers where the first names systemd's stub.
_RESOLVER_FILES = ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def open_network(client: docker.DockerClient, project: str, containers: list[str]) -> str:
    """Returns its name."""
    network = client.networks.create(f"{project}_online", labels={LABEL: project}, check_duplicate=True)
    for container in containers:
        network.connect(container)
    return str(network.name)


def close_network(client: docker.DockerClient, project: str) -> None:
    """If there is one, as there also is after a command that was killed."""
    for entry in client.api.networks(filters={"label": f"{LABEL}={project}"}):
        with suppress(docker.errors.NotFound):
            # Stopped containers too, which could not start again on a network that is gone.
            for container in client.api.containers(all=True, filters={"network": entry["Name"]}):
                with suppress(docker.errors.APIError):
                    client.api.disconnect_container_from_network(container["Id"], entry["Id"], force=True)
            client.api.remove_network(entry["Id"])


def name_servers() -> list[str]:
    """This machine's, as far as a container can reach them. The Compose file names none that answers."""
    for file in _RESOLVER_FILES:
        with suppress(OSError):
            named = re.findall(r"^nameserver\s+([\d.]+)\s*$", Path(file).read_text(errors="replace"), re.MULTILINE)
            if reachable := [server for server in named if not _is_loopback(server)]:
                return reachable[:2]  # Docker uses three, and the Compose file has one
    say("Containers can reach no name server of this machine. To look up names, put one in the Compose file's dns.")
    return []


def proxy_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.lower() in (*_PROXIES, "no_proxy") and value}
    for name, value in list(variables.items()):
        with suppress(ValueError):
            if name.lower() in _PROXIES and _is_loopback(urlsplit(value if "//" in value else f"//{value}").hostname):
                say(f"{name} is on this machine's loopback, which nodes cannot reach. They go without it.")
                del variables[name]
    if proxies := sorted(name for name in variables if name.lower() in _PROXIES):
        say(f"The script is given this shell's {', '.join(proxies)}.")
    return variables if proxies else {}


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"
