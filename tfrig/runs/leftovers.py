"""What a script leaves behind: downloads to keep for the next run, and new files to tell the user of."""

import json
import logging
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tfrig.common.known_caches import is_cache
from tfrig.common.run_folder import RunFolder
from tfrig.common.text import format_bytes, listed
from tfrig.host.console import say
from tfrig.host.dataset_caches import KERAS, TFDS, cached_files

log = logging.getLogger(__name__)

#: Less than this in a home folder is only the settings and caches of libraries.
NOTICEABLE_BYTES = 1 << 20


def keep_downloads(folder: RunFolder, caches: dict[str, Path]) -> None:
    """Move finished downloads from each task's home folder to ``caches``. One that is already there is not replaced."""
    finished_files = _finished_files(folder)
    kept: dict[Path, list[str]] = {}
    for home in sorted(folder.homes.resolve().glob("*/")):
        for name, path in cached_files({cache: home / cache for cache in caches}).items():
            if path != home / name:  # a link to an earlier download
                continue
            cache, _, inside = name.partition("/")
            # TFDS names a dataset's folder only once it is complete, but Keras downloads to the final name.
            if cache == KERAS and not _files(path) <= finished_files:
                continue
            target = caches[cache] / inside
            try:
                if not target.exists():
                    _move_atomically(path, target)
                    kept.setdefault(caches[cache], []).append(inside)
            except OSError as error:
                say(f"The download {inside} could not be kept in {caches[cache]}: {error.strerror}.")
    for place, names in kept.items():
        say(f"Kept for later runs, in {place}: {listed(names)}.")


def _finished_files(folder: RunFolder) -> set[Path]:
    """Return the files in the home folders that were written to their end. Only an online run lists them."""
    try:
        names = json.loads(folder.complete_files.read_bytes())
    except FileNotFoundError:
        return set()
    except (OSError, ValueError):
        log.debug("The list of finished downloads is unreadable", exc_info=True)
        return set()
    return {folder.homes.resolve() / name for name in names}


def clear_homes(folder: RunFolder, *, was_online: bool) -> None:
    """Keep what the script saved in its home folders with the run, and remove links and libraries' caches."""
    saved = set()
    removed_bytes = Counter[str]()
    for home in sorted(folder.homes.glob("*/")):
        for file in sorted(_files(home)):
            name = file.relative_to(home)
            top = name.parts[0]
            # keep_downloads() has taken those that finished.
            is_download = was_online and top == KERAS and len(name.parts) > 2
            if is_download or any(is_cache(str(path)) for path in (name, *name.parents)):
                if top not in (KERAS, TFDS):
                    removed_bytes[top] += file.stat().st_size
                continue
            target = folder.script_homes / home.name / name
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
            saved.add(f"~/{top}")
    if saved:
        say(f"The script wrote {listed(sorted(saved))}. Each node's is in {os.path.relpath(folder.script_homes)}.")
    large = [f"~/{name} ({format_bytes(size)})" for name, size in removed_bytes.items() if size >= NOTICEABLE_BYTES]
    if large:
        say(f"The script's home folder is removed, with {listed(large)}. To keep a cache, move it with -e and -v.")
    shutil.rmtree(folder.homes, ignore_errors=True)


def name_new_files(folder: RunFolder) -> None:
    """Say what the script wrote in its working folder."""
    names = []
    for entry in sorted(folder.script_cwd.glob("*")):
        if not entry.is_symlink() and entry.name != "__pycache__":
            names.append(f"{entry.name}/" if entry.is_dir() else entry.name)
    if names:
        say(f"The script wrote {listed(names, 8)} in {os.path.relpath(folder.script_cwd)}. -w DIR changes that folder.")


def name_stray_files(folder: RunFolder) -> None:
    """Say what the run wrote outside its folders. Several files in one folder are named by that folder."""
    nodes = sorted(folder.script_files.glob("*/"))
    files = {"/" / file.relative_to(node) for node in nodes for file in _files(node)}
    counts = Counter(file.parent for file in files)
    names = {f"{file.parent}/*" if counts[file.parent] > 2 else str(file) for file in files}
    if names:
        place = os.path.relpath(nodes[0] if len(nodes) == 1 else folder.script_files)
        say(f"Kept in {place}, since the nodes' own files do not last: {listed(sorted(names), 6)}.")


def _files(path: Path) -> set[Path]:
    """Return the regular files at or below the path, without following links."""
    if path.is_symlink():
        return set()
    below = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    return {file for file in (path, *below) if file.is_file() and not file.is_symlink()}


def _move_atomically(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".incomplete-", dir=target.parent) as scratch:
        moved = Path(shutil.move(path, scratch))
        if not target.exists():  # another run may have been quicker
            moved.rename(target)
