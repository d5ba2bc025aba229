"""A run in the trainer's container, and the care of the nodes while it lasts."""

import logging
import os
import time
from collections import Counter
from typing import Any

import docker

from tfrig.common.errors import TfrigError
from tfrig.common.job import Job
from tfrig.common.run_folder import RunFolder
from tfrig.common.service_api import Start
from tfrig.environments.docker_api import ENGINE_ERRORS
from tfrig.host.dataset_caches import kept_caches
from tfrig.plan.request import RUNS, RunRequest
from tfrig.runs.folders import add_note
from tfrig.runs.leftovers import keep_downloads
from tfrig.runtimes.docker.containers import Container, last_log_lines, out_of_memory
from tfrig.runtimes.docker.link import Switch
from tfrig.runtimes.docker.networks import close_online_network, open_online_network
from tfrig.runtimes.docker.run_setup import RunSetup, hand_over
from tfrig.runtimes.docker.stack import Stack
from tfrig.runtimes.polling import attempts
from tfrig.runtimes.trainer import KILLED, Trainer
from tfrig.runtimes.tunnel import Tunnel

log = logging.getLogger(__name__)

#: A node's container is started again at most this often in a run.
MAX_NODE_RESTARTS = 20
#: How long the engine may take to notice a container's end.
END_SECONDS = 5.0


class TrainerContainer(Trainer):
    """A run in the trainer's container. Its folder is mounted, and changes owner meanwhile if the caller is root."""

    def __init__(self, stack: Stack, setup: RunSetup, job: Job, folder: RunFolder) -> None:
        request = setup.request
        container = stack.trainer()
        if not container:
            raise TfrigError("The trainer's container was removed just now. Start the run again.")
        start = Start(job=job, folder=f"{RUNS}/{folder.path.name}", preload=not request.runs_script)
        super().__init__(Tunnel(container.endpoint, timeout_seconds=None), start, folder)  # Run has the deadline
        self._stack = stack
        self._container = container
        self._is_online = request.online
        self._restarted_roles = ("ps", "worker") if request.restarts_workers else ("ps",)
        self._restarts: Counter[str] = Counter()
        self._deaths_seen: set[str] = set()
        self._switch: Switch | None = None
        try:
            self._set_up_network(request)
            hand_over(folder.path, setup.user)
            stack.run_marker.touch()
        except BaseException:
            self._restore_network()
            raise

    def tend(self) -> None:
        """Record the deaths that only Docker can explain, and start a dead node again where the run needs it."""
        try:
            for node in self._stack.nodes():
                if node.state == "exited":
                    self._handle_exit(node)
        except (TfrigError, *ENGINE_ERRORS):  # the trainer reports whatever stays wrong
            log.debug("The nodes could not be looked after", exc_info=True)

    def kill(self) -> None:
        """Remove the container, unless the trainer has ended in order. The next command creates a new one."""
        if self._was_refused:
            return
        if self._news and self._news.exit_code is not None and self._news.exit_code >= 0:
            return
        self._tunnel.cut()
        try:
            self._stack.remove(self._container)
        except (TfrigError, *ENGINE_ERRORS):
            log.debug("The trainer's container could not be removed", exc_info=True)

    def explain_end(self) -> str:
        try:
            details = self._inspect_after_end()
        except ENGINE_ERRORS:
            return "The trainer was lost with the Docker engine, which no longer answers. Check `docker info`."
        if not details or details["State"]["Status"] in ("removing", "dead"):
            return "The trainer's container was removed, as by `docker rm -f`, during the run."
        details["State"]["OOMKilled"] |= bool(self._news and self._news.out_of_memory)
        if cause := out_of_memory(details, "trainer"):
            return f"The trainer was killed: {cause}."
        if details["State"]["ExitCode"] == 137:
            return KILLED
        if self._news:
            return super().explain_end()
        said = last_log_lines(self._stack.client, self._container)
        return f"The trainer service could not be reached:\n{said or self._tunnel.relay_errors()}\nTry again."

    def finish(self) -> None:
        self.kill()
        self._stack.run_marker.unlink(missing_ok=True)
        hand_over(self._folder.path, f"0:{os.getgid()}")
        self._restore_network()
        keep_downloads(self._folder, kept_caches())

    def _handle_exit(self, node: Container) -> None:
        api = self._stack.client.api
        details = api.inspect_container(node.id)
        death = node.id + details["State"]["FinishedAt"]
        if death not in self._deaths_seen and (cause := out_of_memory(details, node.role)):
            add_note(self._folder, "out-of-memory", node.name, f"{node.name} was killed: {cause}.")
        self._deaths_seen.add(death)
        if node.role in self._restarted_roles and self._restarts[node.name] < MAX_NODE_RESTARTS:
            self._restarts[node.name] += 1
            api.start(node.id)
            detail = f"{node.name} had stopped, and was started again."
            add_note(self._folder, f"{node.role}-restarted", node.name, detail)

    def _inspect_after_end(self) -> dict[str, Any] | None:
        """Return the container's details, or None if it is gone. The engine learns of its end after we do."""
        time.sleep(0.2)  # long enough for `docker rm -f` to go from killing to removing
        for _ in attempts(0 if self._has_exited else END_SECONDS):
            try:
                details: dict[str, Any] = self._stack.client.api.inspect_container(self._container.id)
            except docker.errors.NotFound:
                return None
            if not details["State"]["Running"]:
                break
        return details

    def _set_up_network(self, request: RunRequest) -> None:
        stack = self._stack
        project = stack.project.name
        if request.online:
            members = [self._container] if request.single else stack.containers()
            open_online_network(stack.client, project, [member.id for member in members])
        if request.link:
            state = stack.state()
            image = state.variables["TFRIG_NODE_IMAGE"]
            self._switch = Switch(stack.machine, project, image, state.trainer_cpus, request.link, self._folder)

    def _restore_network(self) -> None:
        if self._switch:
            self._switch.close()
        if self._is_online:
            try:
                close_online_network(self._stack.client, self._stack.project.name)
            except ENGINE_ERRORS:  # the next command closes it
                log.debug("The network of --online could not be removed", exc_info=True)
