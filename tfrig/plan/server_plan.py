"""A cluster spec as the user gives it, and which of its tasks `tfrig server` is to be."""

import ipaddress
import os
from collections.abc import Sequence

from tfrig.common.cluster_spec import LIMIT_CHARACTERS, ClusterSpec, as_strings, parse_spec
from tfrig.common.errors import InputError
from tfrig.common.protocol import AGENT_PORT_OFFSET, SECRET, Launch
from tfrig.host.paths import user_path
from tfrig.plan.requirements_file import decode_text_file


def read_spec(argument: str) -> ClusterSpec:
    """Parse an argument that is either a spec or the path of a file that holds one."""
    if "|" in argument or "{" in argument or not argument.strip():
        return parse_spec(argument)
    path = user_path(argument)
    if not path.is_file():
        raise InputError(
            f"{argument!r} is neither a file nor a cluster spec. Give JSON, or the form 'worker|a:2500,ps|b:2222'."
        )
    with path.open("rb") as file:
        content = file.read(2 * LIMIT_CHARACTERS + 4)
    return parse_spec(decode_text_file(content, "utf-8"))


def plan_server(
    spec_argument: str | None, job: str | None, index: str | None, allow: Sequence[str] = ()
) -> tuple[Launch, int]:
    """Return the server to start and its port. ``allow`` has the networks that it admits besides the spec's hosts."""
    tf_config = os.environ.get("TF_CONFIG")
    if spec_argument is None and not tf_config:
        raise InputError("There is no cluster spec. Give --cluster_spec, or set TF_CONFIG.")
    spec = parse_spec(tf_config or "") if spec_argument is None else read_spec(spec_argument)
    job = job or spec.job
    if job is None:
        raise InputError(f"Which task is this? Give --job_name ({' or '.join(spec.jobs)}) and --task_id.")
    default_index = (spec.index or 0) if job == spec.job else 0
    job, number = spec.locate(job, default_index if index is None else index)
    own = spec.jobs[job][number]
    agent = own._replace(port=own.port + AGENT_PORT_OFFSET)
    if agent.port > 65535 or any(agent in tasks.values() for tasks in spec.jobs.values()):
        raise InputError(
            f"{job} {number} at {own} also needs port {agent.port}, {AGENT_PORT_OFFSET} higher, for its agent, "
            "but that is not available. Give the task another port."
        )
    networks = [_parse_network(text) for text in allow]
    _require_secret(spec)
    launch = Launch(cluster=as_strings(spec.jobs), job=job, index=number, all_gpus=True, allowed_networks=networks)
    return launch, own.port


def _parse_network(text: str) -> str:
    try:
        interface = ipaddress.ip_interface(text.strip())
    except ValueError:
        raise InputError(
            f"--allow {text!r} is not an IP address or network. Write it as 10.0.0.7 or 10.0.0.0/24."
        ) from None
    if interface.ip != interface.network.network_address:
        raise InputError(
            f"--allow {text} could mean one address or its network. Write {interface.ip} or {interface.network}."
        )
    return str(interface.network)


def _require_secret(spec: ClusterSpec) -> None:
    """Raise InputError if the spec reaches beyond loopback and no shared secret is set."""
    remote = [where.host for tasks in spec.jobs.values() for where in tasks.values() if not _is_loopback(where.host)]
    if remote and not os.environ.get(SECRET):
        raise InputError(
            f"The spec has {remote[0]}, which is not loopback, so a trainer must identify itself. Set {SECRET} to the "
            "same random value for every `tfrig server` and for the run. `openssl rand -hex 16` makes one."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
