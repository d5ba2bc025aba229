"""Setting up a run's containers: their mounts, their user, the copy of the user's code, and the user's own image."""

import os
import shutil
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tfrig.common.errors import InputError
from tfrig.common.text import listed
from tfrig.environments.docker_api import has_image, pull_image
from tfrig.environments.image_build import Images
from tfrig.environments.interpreter import PACKED, Interpreter, image_interpreter, packed_folder, tensorflow_in
from tfrig.host.console import say
from tfrig.host.dataset_caches import kept_caches, own_caches
from tfrig.plan.request import CODE, PACKAGES, RUNS, Mount, NodePaths, RunRequest
from tfrig.plan.user_folders import (
    CodeSelection,
    holds_home,
    is_dependency,
    is_mounted_in_place,
    is_readable_by_all,
    plan_home,
    refuse_home,
    volume_links,
)
from tfrig.runs.folders import make_folder_in
from tfrig.runtimes.docker.machine import Machine
from tfrig.runtimes.docker.networks import name_servers, proxy_variables
from tfrig.runtimes.docker.overrides import ComposeOverride
from tfrig.runtimes.script_python import provide_python

#: Where the trainer has the copy of a model's folder.
MODEL = "/model"
COPY_LIMIT_BYTES = 256 << 20
#: A model's folder up to this size is copied, which is quicker than recreating the trainer with a new mount.
SMALL_BYTES = 32 << 20
SMALL_FILES = 2000


class RunSetup:
    """Turns what a run needs into Compose overrides, and into the paths at which the run finds its files."""

    def __init__(self, machine: Machine, request: RunRequest, state: Path, runs: Path) -> None:
        """Settle all that needs no image of tfrig's, so that a mistake is reported before one is built."""
        refuse_home(request.volumes)
        self._machine = machine
        self.request = request
        self.node_paths = NodePaths(code=CODE if request.code else None)
        #: What both the nodes and the trainer get.
        self._shared = ComposeOverride(mounts=list(request.volumes))
        if request.runs_script:
            links, mounts = plan_home(own_caches(), kept_caches(), request.volumes)
            self._shared.mounts += mounts
            self.node_paths = replace(self.node_paths, home=links)
        self._shared.user = user_for_mounts(self._shared.mounts)
        self._trainers_user = user_for_runs(runs, self._shared.user)
        # All the runs, not this one, so that the next run needs no new containers.
        self._runs = Mount(runs, RUNS, read_only=False)
        self._model = Mount(empty_copy(state, "model"), MODEL)
        self._code = self._provide_code(state, runs)
        if request.online:
            self._shared.name_servers = name_servers()
            self.node_paths.environment.update(proxy_variables())
        if request.image:
            self._shared.image = find_image(machine, request.image)
        for volume in request.volumes:
            if volume.target == RUNS or (volume.target == PACKAGES and request.requirements):
                say(f"tfrig's own {volume.target} hides {volume.source} on the nodes. Give that -v another target.")

    @property
    def user(self) -> str:
        """The ``uid:gid`` that the trainer runs as."""
        return self._trainers_user or self._machine.container_user(os.getuid(), os.getgid())

    def overrides(
        self, nodes: ComposeOverride, trainer: ComposeOverride, images: Images, cuda: bool
    ) -> tuple[ComposeOverride, ComposeOverride]:
        """Return the overrides of the nodes and of the trainer, given those that they have now.

        A script gets exactly what it needs. For training, an override that suffices stays, to avoid recreation.
        """
        request = self.request
        if request.image or request.requirements:
            self._provide_python(images, cuda)
        mounts = [*self._code, *self._shared.mounts, self._runs]
        wanted = self._shared.model_copy(update={"mounts": mounts, "user": self._trainers_user})
        if request.runs_script and not request.single:
            nodes = wanted
        elif request.volumes and not request.runs_script:
            nodes = self._shared
        wanted = wanted.model_copy(update={"mounts": [self._model, *mounts], "has_gpus": request.single and cuda})
        if request.runs_script or not trainer.covers(wanted):
            trainer = wanted
        return nodes, trainer

    def _provide_code(self, state: Path, runs: Path) -> list[Mount]:
        """Return the mount of the folder of code, unless it needs none."""
        request = self.request
        code = request.code
        if not code:
            return []
        if not request.runs_script and not holds_home(code) and copy_if_small(code, self._model.source, runs):
            self.node_paths = replace(self.node_paths, code=MODEL)
            return []
        return [
            Mount(
                code if is_mounted_in_place(request.volumes, code) else folder_to_mount(code, request, state, runs),
                CODE,
            )
        ]

    def _provide_python(self, images: Images, cuda: bool) -> None:
        request = self.request
        mounts = self._shared.mounts
        if request.image:
            base, variables = describe_image(self._machine, request.image, self.user)
            mounts.append(packed_python(self._machine, images))
            self.node_paths.environment.update(variables)
        else:
            base = image_interpreter(self._machine.client, images.tensorflow)
        self.node_paths, packages = provide_python(self.node_paths, request, base, cuda)
        mounts += packages


def find_image(machine: Machine, name: str) -> str:
    """Pull the user's image if need be, and return its id, which unlike its name changes when it is rebuilt."""
    client = machine.client
    if not has_image(client, name) and (reason := pull_image(client, name)):
        raise InputError(
            f"The engine has no image {name}, and could not pull it ({reason}). Check its name, or build it."
        )
    details = client.api.inspect_image(name)
    engine = client.version()["Arch"]
    if details["Architecture"] != engine:
        raise InputError(
            f"{name} is for {details['Architecture']}, but the engine runs on {engine}. Build it for that."
        )
    if entrypoint := (details["Config"] or {}).get("Entrypoint"):
        say(f"The ENTRYPOINT of {name} is not run: {' '.join(entrypoint)}. Pass any variable that it sets with -e.")
    return str(details["Id"])


def describe_image(machine: Machine, name: str, user: str) -> tuple[Interpreter, dict[str, str]]:
    """Return the image's Python as ``user`` sees it, and the variables that find the packages of the image's user."""
    as_built = image_interpreter(machine.client, name, user=None)
    variables = {"PYTHONUSERBASE": as_built.user_base} if as_built.user_base else {}
    try:
        python = image_interpreter(machine.client, name, user=user, environment=variables, cap_drop=["ALL"])
        unreadable = [folder for folder in as_built.folders if folder not in python.folders]
    except InputError:
        python = None
        unreadable = [as_built.executable]
    if unreadable:
        text = f"Nodes run as uid {user.partition(':')[0]}, which cannot read {unreadable[0]} in {name}."
        advice = "Make it and its parent folders world-readable, with `chmod a+rX` in the Dockerfile."
        if not python or tensorflow_in(python.packages) != tensorflow_in(as_built.packages):
            raise InputError(f"{text} {advice}")
        say(f"{text} If the script needs a package from there: {advice}")
    assert python
    return python, variables


def packed_python(machine: Machine, images: Images) -> Mount:
    """Return the mount of tfrig's own Python, which runs the agent and the trainer in the user's image."""
    user = machine.container_user(os.getuid(), os.getgid()) if os.getuid() else "0:0"
    return Mount(packed_folder(machine.client, images.trainer, **machine.mount_settings(), user=user), PACKED)


def user_for_mounts(mounts: Sequence[Mount]) -> str | None:
    """Return the owner of a mount that the containers' usual user could not use, or None.

    This matters only if the caller is root: other callers' containers run as the caller. No file is changed.
    """
    if os.getuid() != 0:
        return None
    for mount in sorted(mounts, key=lambda mount: (not Path(mount.target).is_relative_to("/root"), mount.read_only)):
        owner = mount.source.stat()
        if Path(mount.target).is_relative_to("/root"):  # which is closed in the image too
            user = "0:0"
            verb = "reach"
        elif not mount.read_only and not owner.st_mode & stat.S_IWOTH:
            user = f"{owner.st_uid}:{owner.st_gid}"
            verb = "write to"
        elif not is_readable_by_all(mount.source):
            user = f"{owner.st_uid}:{owner.st_gid}"
            verb = "read"
        else:
            continue
        say(f"To {verb} {mount.source}, the nodes run as uid {user.partition(':')[0]}, without any capabilities.")
        return user
    return None


def user_for_runs(runs: Path, user: str | None) -> str | None:
    """Return whom the nodes run as so that they can enter the folder of runs, given the user that other mounts need.

    The folder is created if it is missing. The mode of one that exists is not changed.
    """
    if not runs.exists():
        make_folder_in(runs, runs)
        if os.getuid() == 0:
            runs.chmod(runs.stat().st_mode | 0o011)
    status = runs.stat()
    if os.getuid() != 0 or status.st_mode & stat.S_IXOTH:
        return user
    if user is None:
        say(f"To enter {runs}, the nodes run as uid {status.st_uid}, without any capabilities.")
        return f"{status.st_uid}:{status.st_gid}"
    if user.partition(":")[0] != str(status.st_uid):
        raise InputError(f"The nodes run as another user, who cannot enter {runs}. Allow that with `chmod o+x`.")
    return user


def hand_over(folder: Path, user: str) -> None:
    """Give a folder and its contents to ``uid:gid``, if the caller is root."""
    uid, gid = map(int, user.split(":"))
    if os.getuid() == 0:
        os.chown(folder, uid, gid)
        for _, folders, files, descriptor in os.fwalk(folder):
            for name in folders + files:
                os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)


def folder_to_mount(code: Path, request: RunRequest, state: Path, runs: Path) -> Path:
    """Return the folder of code itself, or a copy if it is the home folder or if only root may read it."""
    if holds_home(code):
        advice = "Move the project into a folder of its own."
    elif _is_closed_to_containers(code):
        advice = "Containers do not run as root, so make it readable with `chmod -R o+rX`."
    else:
        return code
    links = volume_links(code, request.volumes)
    selection = CodeSelection(code, request, runs, {code / name for name in links}, follows_git=False)
    copy = empty_copy(state, "code")
    names = []
    size = 0
    try:
        for path in selection:
            if path.is_file():
                size += path.stat().st_size
                names.append(str(path.relative_to(code)))
            if size > COPY_LIMIT_BYTES:
                raise InputError(
                    f"The nodes need a copy of {code}, and it is over {COPY_LIMIT_BYTES >> 20} MiB. {advice}"
                )
            _copy_for_all(path, copy / path.relative_to(code))
    except OSError as error:
        raise InputError(f"{error.filename} cannot be copied for the nodes: {error.strerror}. Check it.") from None
    for name, target in links.items():
        if not any(parent in links for parent in name.parents):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).symlink_to(target)
    if holds_home(code):
        advice = "Name other files with -v." if request.runs_script else "For others, move it into a folder of its own."
        say(f"Of your home folder, the nodes get only {listed(names, 8)}. {advice}")
    return copy


def copy_if_small(code: Path, copy: Path, runs: Path) -> bool:
    """Copy a folder without its repository, virtual environments and runs. Return False if it is too large for that."""
    paths = []
    size = 0
    for parent, folders, files in os.walk(code):
        kept = [Path(parent, name) for name in folders if name != ".git" and not is_dependency(Path(parent, name))]
        folders[:] = [folder.name for folder in kept if folder != runs]
        paths += [Path(parent, name) for name in (*folders, *files)]
        size += sum(path.stat().st_size for name in files if (path := Path(parent, name)).is_file())
        if size > SMALL_BYTES or len(paths) > SMALL_FILES:
            return False
    for path in paths:
        if os.access(path, os.R_OK) or path.is_symlink():  # the trainer could not read any other in a mount either
            _copy_for_all(path, copy / path.relative_to(code))
    return True


def _is_closed_to_containers(code: Path) -> bool:
    """Return whether the caller is root and the code is not world-readable. Root's containers are not root."""
    sources = [path for path in (code, *code.glob("*.py")) if path.exists()]
    return os.getuid() == 0 and not all(path.stat().st_mode & stat.S_IROTH for path in sources)


def empty_copy(state: Path, name: str) -> Path:
    """Return a folder for a copy. It is emptied and not replaced, since running containers have it mounted."""
    private = state / "private"
    private.mkdir(mode=0o700, exist_ok=True)  # the copy itself is open to all
    copy = private / name
    copy.mkdir(exist_ok=True)
    copy.chmod(0o755)
    for entry in copy.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    return copy


def _copy_for_all(source: Path, target: Path) -> None:
    """Copy a file, or a folder without its contents, so that every user may read it. A link to a folder stays one."""
    if source.is_file():
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644)
    elif source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
        target.chmod(0o755)
