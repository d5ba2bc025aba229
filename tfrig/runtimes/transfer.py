"""File transfer for nodes that share no folder with this machine.

``Upload`` packs the user's code and volumes into archives, which the trainer hands to the nodes. After the run,
``put_back`` moves the files that the script wrote to where a shared folder would have them.
"""

import filecmp
import logging
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.filesync import Stamp, Writer
from tfrig.common.protocol import Delivery
from tfrig.common.result import Role, name_order
from tfrig.common.run_folder import RunFolder
from tfrig.common.text import format_bytes, listed
from tfrig.host.console import say
from tfrig.plan.request import CODE, RUNS, Mount, NodePaths, RunRequest
from tfrig.plan.user_folders import CodeSelection, holds_home, refuse_home, stays_in_place, volume_links

log = logging.getLogger(__name__)

LIMIT_BYTES = 4 << 30
LIMIT_FILES = 200_000


class Listing:
    """The files in some mounts, by their paths on the nodes. Listing stops with an error at the size limit."""

    def __init__(self, mounts: Sequence[Mount], request: RunRequest, runs: Path) -> None:
        self.mounts = list({mount.target: mount for mount in mounts}.values())  # the later wins, as with Docker
        self.sources: dict[str, Path] = {}
        self.stamps: dict[Path, Stamp] = {}
        #: Links to make on the nodes, and what each leads to.
        self.links: dict[str, str] = {}
        self.left_out: list[Path] = []
        self.ignored: list[Path] = []  # by git
        self.bytes = 0
        self._request = request
        self._runs = runs
        for mount in self.mounts:
            try:
                self._add_mount(mount)
            except OSError as error:
                raise InputError(
                    f"{error.filename} cannot be sent to the nodes: {error.strerror}. Check its permissions."
                ) from None

    def _add_mount(self, mount: Mount) -> None:
        inner = [Path(other.target) for other in self.mounts if other.target.startswith(f"{mount.target}/")]
        skipped = {mount.source / target.relative_to(mount.target) for target in inner}
        self._add_path(mount, mount.source)
        if mount.is_whole:
            for path in _walk(mount.source, {self._runs, *skipped}):
                self._add_path(mount, path)
            return
        links = volume_links(mount.source, self.mounts)
        links = {name: target for name, target in links.items() if mount.source / name not in skipped}
        skipped.update(mount.source / name for name in links)
        selection = CodeSelection(mount.source, self._request, self._runs, skipped, follows_git=True)
        for path in selection:
            self._add_path(mount, path)
        for name, target in links.items():
            if not any(parent in links for parent in name.parents):
                self.links[f"{mount.target}/{name}"] = target
        if not holds_home(mount.source):
            self.left_out += selection.clutter
            self.ignored += selection.private

    def _add_path(self, mount: Mount, source: Path) -> None:
        status = source.lstat()
        target = str(mount.target / source.relative_to(mount.source))
        if stat.S_ISDIR(status.st_mode):
            self.sources[target] = source
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            self.sources[target] = source
            self.stamps[source] = Stamp(status.st_size, status.st_mtime_ns)
            self.bytes += status.st_size
        else:  # a socket or a device
            self.left_out.append(source)
        if self.bytes > LIMIT_BYTES or len(self.sources) > LIMIT_FILES:
            raise InputError(
                f"With {mount.source}, there is more to send to the nodes than the limit of {LIMIT_BYTES >> 30} GiB "
                f"in {LIMIT_FILES:,} files. Move large data out of it, to a volume that the nodes mount, and "
                "read it there in the script or in build_dataset()."
            )


class Upload:
    """The archives that one run sends to its nodes. With a ``prefix``, every path on the nodes lies below that."""

    def __init__(self, request: RunRequest, folder: RunFolder, prefix: str = "") -> None:
        refuse_home(request.volumes)
        self.prefix = prefix
        self._request = request
        self._folder = folder
        self._archives: list[tuple[Delivery, Listing]] = []
        self.run_folder = f"{prefix}{RUNS}/{folder.path.name}" if request.runs_script else None
        in_place = request.code and request.runs_script and stays_in_place(request.volumes, request.code)
        self._code = prefix + (str(request.code) if in_place else CODE)
        code = [Mount(request.code, self._code)] if request.code and not in_place else []
        volumes = [replace(mount, target=prefix + mount.target) for mount in request.volumes]
        if self.run_folder:
            self.listing = self._add([*code, *volumes], ["trainer", "ps", "worker"], run_folder=self.run_folder)
        else:  # of a model file, the workers get only the graphs
            self._add(code, ["trainer"])
            self.listing = self._add(volumes, ["trainer", "worker"])
        #: The user's own files, without the packages that ``add_packages`` adds.
        self._user_listings = [listing for _, listing in self._archives]

    @property
    def node_paths(self) -> NodePaths:
        return NodePaths(code=self._code, prefix=self.prefix, run_folder=self.run_folder)

    @property
    def deliveries(self) -> list[Delivery]:
        return [delivery for delivery, _ in self._archives]

    @property
    def mounts(self) -> list[Mount]:
        return [mount for _, listing in self._archives for mount in listing.mounts]

    def add_packages(self, mounts: Sequence[Mount]) -> None:
        self._add(mounts, ["trainer", "ps", "worker"])

    def pack(self) -> None:
        """Write the archives into the run's folder, from where the trainer hands them to the nodes."""
        self._describe()
        for delivery, listing in self._archives:
            try:
                with (self._folder.work / delivery.archive).open("wb") as file:
                    self._write(Writer(file), listing, has_run_folder=self.run_folder in delivery.paths)
            except OSError as error:
                raise TfrigError(
                    f"{error.filename or 'The files'} could not be packed for the nodes: {error.strerror}. "
                    f"Check its permissions, and the free space in {self._folder.path.parent}."
                ) from None

    def _add(self, mounts: Sequence[Mount], roles: list[Role], run_folder: str | None = None) -> Listing:
        """Add an archive for the nodes with these roles.

        Only a script's archive has a ``run_folder``, and only in its paths do the nodes watch for written files.
        """
        listing = Listing(mounts, self._request, self._folder.path.parent)
        targets = [mount.target for mount in mounts]
        if run_folder:
            targets.append(run_folder)
        if paths := outermost(targets):
            name = f"files-{len(self._archives)}.tar"
            delivery = Delivery(archive=name, roles=roles, paths=paths, unwatched=[] if run_folder else paths)
            self._archives.append((delivery, listing))
        return listing

    def _write(self, writer: Writer, listing: Listing, has_run_folder: bool) -> None:
        for target, source in listing.sources.items():
            if source.is_symlink() and (link := source.readlink()).is_absolute():
                writer.add_link(target, f"{self.prefix}{link}")
            else:
                writer.add(target, source)
        for name, target in listing.links.items():
            writer.add_link(name, target)
        if has_run_folder:
            # The script starts in a folder of its own, with a link to each top-level entry of the code.
            cwd = str(RunFolder(Path(self.run_folder or "")).script_cwd)
            writer.add_folder(cwd)
            in_code = [Path(path) for path in (*listing.sources, *listing.links) if path.startswith(f"{self._code}/")]
            for name in dict.fromkeys(path.relative_to(self._code).parts[0] for path in in_code):
                writer.add_link(f"{cwd}/{name}", f"{self._code}/{name}")
        writer.close()

    def _describe(self) -> None:
        """Tell the user what is sent and what is left out."""
        listings = [listing for _, listing in self._archives]
        names = [name for listing in self._user_listings for name in _top_names(listing)]
        if len(listings) > len(self._user_listings):
            names.insert(0, "your requirements")
        if count := sum(len(listing.stamps) for listing in listings):
            size = format_bytes(sum(listing.bytes for listing in listings))
            noun = "file" if count == 1 else "files"
            say(f"Sending {count:,} {noun} ({size}) to the nodes: {listed(names, 12)}.")
        advice = " Use -v to send a whole path." if self.run_folder else ""
        if self._request.code and holds_home(self._request.code):
            say(f"Of your home folder, only the program and the modules that it imports are sent.{advice}")
        if ignored := [os.path.relpath(path) for listing in self._user_listings for path in listing.ignored]:
            say(f"Left out, since git ignores them: {listed(ignored, 6)}.{advice}")
        if left_out := [os.path.relpath(path) for listing in self._user_listings for path in listing.left_out]:
            say(f"Left out: {listed(left_out, 6)}.{advice}")
        if self._request.restarts_workers:
            say("After a restart, each task sees only its own node's files. BackupAndRestore needs a shared volume.")
        sent = {source for listing in self._user_listings for source in listing.sources.values()}
        links = [path for path in sorted(sent) if path.is_symlink()]
        dangling = [os.path.relpath(link) for link in links if Path(os.path.realpath(link)) not in sent]
        if dangling:
            say(f"These symlinks point to files that the nodes do not get: {listed(dangling)}.")


def outermost(paths: Sequence[str]) -> list[str]:
    """Return the paths that lie inside no other one, each once."""
    return [path for path in dict.fromkeys(paths) if not any(path.startswith(f"{other}/") for other in paths)]


def _walk(folder: Path, skipped: Collection[Path]) -> Iterator[Path]:
    """Yield all that lies below a folder, without following links."""
    if folder.is_dir() and not folder.is_symlink():
        for entry in sorted(folder.iterdir()):
            if entry not in skipped:
                yield entry
                yield from _walk(entry, skipped)


def _top_names(listing: Listing) -> list[str]:
    """Return the name of each volume, and of what lies directly in each folder of code."""
    whole = [mount.source for mount in listing.mounts if mount.is_whole]
    code = {mount.source for mount in listing.mounts if not mount.is_whole}
    paths = dict.fromkeys([*(path for path in listing.sources.values() if path.parent in code), *whole])
    return [os.path.relpath(path) + ("/" if path.is_dir() else "") for path in paths]


def put_back(folder: RunFolder, upload: Upload) -> None:
    """Move the files that were fetched from the nodes to the user's folders and the run's folder.

    Nothing is lost: a file that cannot be moved stays in its node's folder, and the user is told why.
    """
    if not upload.run_folder:
        return
    mounts = [*upload.listing.mounts, Mount(folder.path, upload.run_folder, read_only=False)]
    reserved_names = {entry.name for entry in folder.path.iterdir()} | {folder.result.name, folder.report.name}
    placed: set[Path] = set()
    left_by_reason: dict[str, list[str]] = {}
    for path, path_on_node in _fetched_files(folder):
        containing = [mount for mount in mounts if path_on_node.is_relative_to(mount.target)]
        if not containing:
            _set_aside(path, folder, upload.prefix)
            continue
        mount = max(containing, key=lambda mount: len(mount.target))
        if mount.read_only:
            reason: str | None = "they were written to a read-only path"
        else:
            relative = path_on_node.relative_to(mount.target)
            if mount.source == folder.path and str(relative) in reserved_names:
                relative = Path(f"script-{relative}")
            reason = _move_into_place(path, mount, mount.source / relative, placed, upload.listing.stamps)
        if reason:
            left_by_reason.setdefault(reason, []).append(path_on_node.name)
    for parent, _, _ in os.walk(folder.nodes, topdown=False):
        with suppress(OSError):  # it is not empty
            Path(parent).rmdir()
    for reason, names in left_by_reason.items():
        say(f"Left in {os.path.relpath(folder.nodes)}, as {reason}: {listed(list(dict.fromkeys(names)))}.")


def _set_aside(path: Path, folder: RunFolder, prefix: str) -> None:
    """Keep a file that was written outside every folder of the user's, by its node and the path that it stands for."""
    node, *parts = path.relative_to(folder.nodes).parts
    target = folder.script_files / node / Path("/", *parts).relative_to(prefix or "/")
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def _fetched_files(folder: RunFolder) -> list[tuple[Path, Path]]:
    """Return each fetched file with the path that it had on its node.

    The chief's files come first. Symbolic links come last, so that no file is written through one.
    """
    nodes = sorted(folder.nodes.glob("*/"), key=lambda node: (not node.name.endswith("trainer"), name_order(node.name)))
    entries = []
    for node in nodes:
        for parent, folders, files in os.walk(node):
            for name in sorted(folders + files):
                path = Path(parent, name)
                if path.is_symlink() or not path.is_dir():
                    entries.append((path, "/" / path.relative_to(node)))
    return sorted(entries, key=lambda entry: entry[0].is_symlink())


def _move_into_place(path: Path, mount: Mount, place: Path, placed: set[Path], sent: dict[Path, Stamp]) -> str | None:
    """Move a fetched file to ``place`` and add that to ``placed``. Return None, or the reason for leaving it."""
    try:
        if place != mount.source and not place.parent.resolve().is_relative_to(mount.source.resolve()):
            return "they were written through a symlink that leads out of its folder"
        if os.path.lexists(place):
            status = place.lstat()
            if _are_equal(path, place):
                path.unlink()
                placed.add(place)
                return None
            if place in placed:
                return "several nodes wrote the same file, and you got the first node's"
            if sent.get(place) != (status.st_size, status.st_mtime_ns):
                return "your own copy was not sent or has changed since"
            if not status.st_mode & stat.S_IWUSR or os.getuid() not in (0, status.st_uid):
                return "your own copy is write-protected or another user's"
        place.parent.mkdir(parents=True, exist_ok=True)
        partial = place.with_name(f".{os.urandom(8).hex()}.partial")  # a move between disks may be cut short
        try:
            shutil.move(path, partial)
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        _keep_access(place, partial)
        partial.replace(place)
    except OSError as error:
        return f"they could not be moved ({error.strerror})"
    placed.add(place)
    return None


def _keep_access(old: Path, new: Path) -> None:
    """Give a file the mode and the owner of the one that it replaces, as writing to that one would have kept them."""
    if old.is_symlink() or new.is_symlink() or not old.exists():
        return
    status = old.stat()
    try:
        os.chown(new, status.st_uid, status.st_gid)
    except PermissionError:  # only root may choose any owner, and others only a group that they are in
        log.debug("The owner of %s could not be kept", old, exc_info=True)
    shutil.copymode(old, new)


def _are_equal(first: Path, second: Path) -> bool:
    if first.is_symlink() or second.is_symlink():
        return first.is_symlink() and second.is_symlink() and first.readlink() == second.readlink()
    return filecmp.cmp(first, second, shallow=False)
