"""A run's trainer pod: starting it, following it, and removing it without losing files or ending someone else's run.

The pod lasts for one run, so that an idle cluster pays for none, and its fixed name keeps a second run out. It may
hold the only copy of the run's last files, so it is deleted only once they are fetched: by the run's command, by that
command's guardian process if it is killed, or else by a later `up`, `down` or run.
"""

import fcntl
import getpass
import logging
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from pydantic import BaseModel

from tfrig.common.errors import TfrigError
from tfrig.common.job import Job, Message
from tfrig.common.run_folder import RunFolder, replacing
from tfrig.common.service_api import CONTACT_SECONDS, KEEP_DAYS, ServiceStatus, Start
from tfrig.environments.cluster_image import ClusterImage
from tfrig.host.console import PROGRESS_SECONDS, say
from tfrig.host.project import Project
from tfrig.runtimes.kubernetes.kubectl import Kubectl, KubectlFailed
from tfrig.runtimes.kubernetes.manifests import POD_RUNS, Manifests, selector
from tfrig.runtimes.kubernetes.pod_connection import NoRoom, PodConnection, PodGone, TrainerLocation, pod_endpoint
from tfrig.runtimes.kubernetes.pod_status import Pod, list_pods
from tfrig.runtimes.kubernetes.pod_watch import END_SECONDS, NodeWatch, await_gone, await_pods, list_pods_with_retries
from tfrig.runtimes.trainer import Trainer
from tfrig.runtimes.transfer import Upload, put_back
from tfrig.runtimes.tunnel import read_status, send_order

log = logging.getLogger(__name__)

#: The pause between fetches of a run's changed files.
FETCH_SECONDS = 1.0
#: How long a run that is stopping has to save and be fetched.
SAVE_SECONDS = 120
KEEP_ALIVE_SECONDS = CONTACT_SECONDS / 3
#: A dying process may close its pipes a moment before it lets go of its file locks.
UNLOCK_SECONDS = 0.5


class TrainerPod(Trainer):
    """A run's trainer in a pod of its own. Creating this creates the pod, and waits until it is ready."""

    def __init__(
        self,
        kubectl: Kubectl,
        project: Project,
        manifests: Manifests,
        cluster_image: ClusterImage,
        upload: Upload,
        job: Job,
        folder: RunFolder,
    ) -> None:
        image = manifests.state.image
        assert image
        self._kubectl = kubectl
        self._project = project
        self._upload = upload
        location = TrainerLocation(kubectl=kubectl, project=project.name, folder=folder.path, python=image.python)
        self._connection = PodConnection(location, report=lambda message: say(message.text))
        start = Start(job=job, folder=self._connection.folder_in_pod, host_is_remote=True)
        super().__init__(self._connection.polls, start, folder)
        archive = cluster_image.python_archive() if image.is_own else None
        self._watch = NodeWatch(kubectl, project.name, folder, archive)
        self._is_over = threading.Event()
        self._fetch_failure: TfrigError | None = None
        self._end: Message | None = None  # the trainer's last message, which waits for its last files
        self._record = PodRecord(project, folder.path.name)
        self._record.write(location.model_dump_json())
        with ExitStack() as held:
            held.enter_context(self._record.lock())
            held.callback(_end_guardian, self._start_guardian(location))
            self._create_pod(manifests, cluster_image)
            self._held = held.pop_all()

    def follow(self, handle: Callable[[Message], None]) -> None:
        """Upload the run's folder, run it, and fetch the folder as it changes. A pod with unfetched files stays."""

        def hold_back_the_end(message: Message) -> None:
            if message.kind == "end":
                self._end = message
            else:
                handle(message)

        self._connection.report = handle
        threading.Thread(target=self._watch.follow, args=(self._is_over,), daemon=True).start()
        has_only_copy = False  # whether the pod may have files that this machine lacks
        try:
            self._connection.send_folder(lambda: self._is_stopping)
            has_only_copy = True
            self._post("/start", self._start)
            self._poll_and_fetch(hold_back_the_end)
            has_only_copy = False
        except TfrigError as error:
            is_being_deleted = self._news is not None and self._news.stop_reason == "terminated"
            if isinstance(error, PodGone) or is_being_deleted:
                has_only_copy = False
            if not (self._end and self._end.live):
                raise
            result = self._end.live.result
            lost = f"The run ended, but its last files could not be fetched from {self._name}. {error}"
            result.status = "failed"
            result.error = f"{result.error}\n{lost}" if result.error else lost
            self._end.exit_status = 1
        finally:
            self._is_over.set()
            self._connection.close()
            if has_only_copy:
                self._order("/abandon")
            else:
                self._order("/release")
                _discard_pod(self._kubectl, self._project, self._folder.path.name)
        if self._end:
            handle(self._end)

    def kill(self) -> None:
        """Kill the trainer. The pod stays, since it may hold files that were not fetched."""
        self._connection.cut()
        if not self._has_exited:
            self._order("/kill")

    def finish(self) -> None:
        self._held.close()
        if self._record.exists():
            say(_describe_kept(self._name, self._folder.path.name))
        put_back(self._folder, self._upload)

    def _post(self, path: str, body: BaseModel) -> bytes:
        return self._connection.with_retries(self._tunnel, lambda: self._tunnel.post(path, body))

    def _poll_and_fetch(self, handle: Callable[[Message], None]) -> None:
        fetching = threading.Thread(target=self._keep_fetching, daemon=True)
        fetching.start()
        while not self._has_exited:
            self._poll(handle)
            if self._fetch_failure:
                raise self._fetch_failure
        self._is_over.set()
        fetching.join()
        self._connection.fetch("/changes", is_final=True)

    def _keep_fetching(self) -> None:
        pause_seconds = FETCH_SECONDS
        while not self._is_over.wait(pause_seconds):
            try:
                self._connection.fetch("/changes", is_final=False)
                pause_seconds = FETCH_SECONDS
            except NoRoom as error:
                if pause_seconds == FETCH_SECONDS:
                    say(f"{error} The run goes on, and its pod keeps them until it ends.")
                pause_seconds = PROGRESS_SECONDS
            except TfrigError as error:
                self._fetch_failure = error
                return

    def _create_pod(self, manifests: Manifests, cluster_image: ClusterImage) -> None:
        job = self._start.job
        run_id = self._folder.path.name
        has_gpu = job.nodes.gpus and bool(job.script and job.script.on == "single")
        try:
            self._kubectl.create(manifests.trainer(run_id, _owner(), has_gpu))
            self._upload.pack()
            await_pods(self._kubectl, self._project.name, {self._name: None}, cluster_image)
        except BaseException as error:
            _discard_pod(self._kubectl, self._project, run_id)
            if isinstance(error, KubectlFailed) and "AlreadyExists" in error.reason:
                raise TfrigError(
                    f"The pod {self._name} exists, so another run is using the cluster. Wait, or use another with -p."
                ) from None
            raise

    def _start_guardian(self, location: TrainerLocation) -> subprocess.Popen[bytes]:
        """Start guard_run() in a session of its own, which no signal from the terminal reaches."""
        code = f"from {__name__} import guard_run; guard_run()"
        return subprocess.Popen(
            [sys.executable, "-P", "-c", code, location.project, location.folder.name, location.model_dump_json()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _end_guardian(guardian: subprocess.Popen[bytes]) -> None:
    with guardian:
        guardian.kill()


def _owner() -> str:
    """Return user@machine, by which others can tell whose run this is."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a uid with no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"


class PodRecord:
    """The file in the user's cache that marks a run's pod as this user's, for as long as that pod may exist.

    It holds a TrainerLocation. That is not kept on the pod, where others could change the folder that is fetched into.
    """

    def __init__(self, project: Project, run_id: str) -> None:
        self._path: Path = project.state / f"pod-{run_id}.json"

    def exists(self) -> bool:
        return self._path.exists()

    def write(self, location: str) -> None:
        with replacing(self._path) as file:
            file.write(location.encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    @contextmanager
    def lock(self) -> Iterator[str | None]:
        """Lock the record, to be the only one who fetches. Yield its text, or None if it is locked or gone."""
        try:
            file = self._path.open("r+")
        except FileNotFoundError:
            yield None
            return
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                location = None
            else:
                location = file.read()
            yield location


def clear_trainer(kubectl: Kubectl, project: Project, stop_run: bool = False) -> bool:
    """Remove the trainer's pod once its files are fetched, and return whether there was one.

    With ``stop_run``, this user's run is first asked to save and stop. Raises TfrigError, and leaves the pod, if the
    run is someone else's, is still going on, or cannot be fetched.
    """
    deadline = time.monotonic() + SAVE_SECONDS
    had_pod = False
    while pod := find_trainer(kubectl, project):
        had_pod = True
        if pod.has_ended or pod.is_deleted:
            problem = pod.problem()
            if problem and not pod.is_deleted:
                say(f"Removing the pod of run {pod.run_id}, whose files ended with it. {problem.text}")
            _delete_and_wait(kubectl, project, pod)
            break
        require_own_run(kubectl, project, pod)
        if not pod.is_running and (stop_run or not is_followed(project, pod)):  # it has no files yet
            _delete_and_wait(kubectl, project, pod)
            break
        if not is_followed(project, pod) and _fetch_abandoned(kubectl, project, pod):
            continue
        if stop_run:
            send_order(pod_endpoint(kubectl, project.name, pod.python), "/shut-down")
        if time.monotonic() > deadline:
            raise TfrigError(
                f"Run {pod.run_id} has not saved and stopped within {SAVE_SECONDS} s. Try again later, or end it "
                "without saving by `tfrig fault kill trainer`."
            )
        time.sleep(1)
    return had_pod


def guard_run() -> None:
    """Look after the run that the command line names by project and id, in a process that outlives the run's command.

    Standard input is a pipe from that command. While it is open, the pod is told so, and a suspended command keeps
    its run. Once it closes, the command was killed: the run is stopped and fetched, and its pod is removed.
    """
    project = Project(sys.argv[1])
    run_id = sys.argv[2]
    location = TrainerLocation.model_validate_json(sys.argv[3])
    while not select.select([sys.stdin], [], [], KEEP_ALIVE_SECONDS)[0]:
        send_order(pod_endpoint(location.kubectl, location.project, location.python), "/keep-alive")
    time.sleep(UNLOCK_SECONDS)
    with PodRecord(project, run_id).lock() as saved:
        if saved is None:
            return
    for pod in list_pods_with_retries(location.kubectl, project.name):
        if pod.role != "trainer" or pod.run_id != run_id:
            continue
        if pod.is_running:
            _fetch_abandoned(location.kubectl, project, pod)
        else:
            _delete_and_wait(location.kubectl, project, pod)


def _discard_pod(kubectl: Kubectl, project: Project, run_id: str) -> None:
    """Delete a run's pod, which holds nothing to fetch. If that fails, the record stays for a later command."""
    try:
        kubectl.delete("pods", selector(project.name, run_id), "--grace-period=1")
    except KubectlFailed:
        log.debug("The pod of run %s could not be deleted", run_id, exc_info=True)
    else:
        PodRecord(project, run_id).remove()


def is_followed(project: Project, pod: Pod) -> bool:
    """Return whether the command that started this pod's run is still running on this machine."""
    run = project.active_run()
    return run is not None and run.path.name == pod.run_id


def require_own_run(kubectl: Kubectl, project: Project, pod: Pod) -> None:
    """Raise TfrigError if this trainer's pod was started by another user, or on another machine."""
    if PodRecord(project, pod.run_id).exists():
        return
    now = find_trainer(kubectl, project)  # our own run may have ended, and removed its record, since the listing
    if not now or now.uid != pod.uid or now.is_deleted or now.has_ended:
        return
    whose = f"run {pod.run_id} of {pod.owner}"
    status = read_status(pod_endpoint(kubectl, project.name, pod.python))
    if status and status.is_abandoned:
        raise TfrigError(
            f"The pod {pod.name} keeps the last files of {whose}, which has stopped. `tfrig down` on that machine "
            f"fetches them. {_manual_advice(pod)} Or use another cluster with -p."
        )
    raise TfrigError(
        f"The cluster {project.name} is in use by {whose}. Wait for it, ask them to stop it, or use another cluster "
        f"with -p. If you must end it, `kubectl delete pod {pod.name}` does."
    )


def _describe_kept(pod_name: str, run_id: str) -> str:
    """Say how to get the files of a pod that was left in place."""
    return (
        f"The pod {pod_name} is not removed, and keeps the files of run {run_id} for {KEEP_DAYS} days. "
        "`tfrig up` or `tfrig down` on this machine fetches them."
    )


def _manual_advice(pod: Pod) -> str:
    return (
        f"`kubectl cp {pod.name}:{POD_RUNS}/{pod.run_id} DIR` copies them, and `kubectl delete pod {pod.name}` "
        "discards them."
    )


def find_trainer(kubectl: Kubectl, project: Project) -> Pod | None:
    for pod in list_pods(kubectl, project.name):
        if pod.role == "trainer":
            return pod
    return None


def _delete_and_wait(kubectl: Kubectl, project: Project, pod: Pod) -> None:
    kubectl.delete("pods", selector(project.name, pod.run_id))
    await_gone(kubectl, project.name, {pod.uid}, END_SECONDS)
    PodRecord(project, pod.run_id).remove()


def _fetch_abandoned(kubectl: Kubectl, project: Project, pod: Pod) -> bool:
    """Fetch the pod's last files and delete it. Return False if another process is doing that."""
    with PodRecord(project, pod.run_id).lock() as saved:
        if saved is None:
            return False
        location = TrainerLocation.model_validate_json(saved)
        location.kubectl = kubectl  # the context may have been renamed
        say(f"Fetching the last files of run {pod.run_id} from {pod.name} into {os.path.relpath(location.folder)}.")
        try:
            with closing(PodConnection(location, report=lambda message: say(message.text))) as connection:
                _stop_and_fetch(connection)
        except PodGone as error:
            say(str(error))
        except TfrigError as error:
            raise TfrigError(
                f"The pod {pod.name} still has files of run {pod.run_id}, so it stays. {error} {_manual_advice(pod)}"
            ) from None
        shutil.rmtree(RunFolder(location.folder).work, ignore_errors=True)
        _delete_and_wait(kubectl, project, pod)
    return True


def _stop_and_fetch(connection: PodConnection) -> None:
    """Stop a run whose command is gone. All its files are fetched again, as the user may have removed some for room."""

    def abandon() -> ServiceStatus:
        connection.polls.post("/abandon")
        return ServiceStatus.model_validate_json(connection.polls.get("/status"))

    deadline = time.monotonic() + SAVE_SECONDS
    while (status := connection.with_retries(connection.polls, abandon)).is_running:
        if time.monotonic() > deadline:
            raise TfrigError(
                f"Its trainer has not saved within {SAVE_SECONDS} s. Try again later, or after "
                "`tfrig fault kill trainer`."
            )
        time.sleep(0.5)
    if status.run_id:
        connection.fetch("/all-files", is_final=True)
    send_order(connection.polls.endpoint, "/release")
