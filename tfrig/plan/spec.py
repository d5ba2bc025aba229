"""A cluster spec as the user gives it, and which of its tasks `tfrig server` is to be."""

import codecs
import os

from tfrig.common.errors import InputError
from tfrig.common.protocol import AGENT_PORT_OFFSET, Launch
from tfrig.common.spec import LIMIT_CHARACTERS, ClusterSpec, as_strings, parse_spec
from tfrig.host.paths import user_path


def read_spec(argument: str) -> ClusterSpec:
    """A spec, or the path of a file that holds one."""
    if "|" in argument or "{" in argument or not argument.strip():
        return parse_spec(argument)
    path = user_path(argument)
    if not path.is_file():
        raise InputError(f"{argument!r} is no file and no spec. Give JSON, or the form 'worker|a:2500,ps|b:2222'.")
    with path.open("rb") as file:
        content = file.read(2 * LIMIT_CHARACTERS + 4)
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    return parse_spec(content.decode("utf-16" if utf16 else "utf-8", errors="replace"))


def plan_server(spec_argument: str | None, job: str | None, index: str | None) -> tuple[Launch, int]:
    tf_config = os.environ.get("TF_CONFIG")
    if spec_argument is None and not tf_config:
        raise InputError("There is no cluster spec. Give --cluster_spec, or set TF_CONFIG.")
    spec = parse_spec(tf_config or "") if spec_argument is None else read_spec(spec_argument)
    job = job or spec.job
    if job is None:
        raise InputError(f"Which task is this? Give --job_name ({' or '.join(spec.jobs)}) and --task_id.")
    job, number = spec.locate(job, index if index is not None else (spec.index if job == spec.job else None) or 0)
    own = spec.jobs[job][number]
    agent = own._replace(port=own.port + AGENT_PORT_OFFSET)
    if agent.port > 65535 or any(agent in tasks.values() for tasks in spec.jobs.values()):
        raise InputError(
            f"{job} {number} at {own} also needs port {agent.port}, {AGENT_PORT_OFFSET} higher, for its agent, "
            "and cannot have it. Give the task another port."
        )
    return Launch(cluster=as_strings(spec.jobs), job=job, index=number, all_gpus=True), own.port
