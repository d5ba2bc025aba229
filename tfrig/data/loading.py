"""Picks the reader for a path by its content, or takes the built-in data when there is no path.

The readers of tables and images are imported where they are used, since Arrow and Pillow are slow to import.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrig.common.errors import InputError
from tfrig.common.text import listed
from tfrig.data import mnist_download
from tfrig.data.array_files import has_idx_files, is_idx, read_idx_folder, read_npz
from tfrig.data.dataset import Dataset, build_dataset
from tfrig.data.file_formats import (
    SUPPORTED_FORMATS,
    open_unpacked,
    parquet_parts,
    refuse_unsupported_archive,
    refuse_unsupported_file,
    zip_members,
)
from tfrig.data.raw_data import RawData
from tfrig.data.read_options import DataOptions, candidate_options
from tfrig.host.console import say
from tfrig.host.paths import escape_bytes, real_path, user_path

log = logging.getLogger(__name__)

#: Enough bytes to get past the comments with which some formats start.
_HEAD_BYTES = 1 << 14


class DataChangedError(InputError):
    """The data no longer gives the arrays that a stored run trained on."""

    def __init__(self, source: str) -> None:
        super().__init__(f"{source} is not the data that the run trained on. Start a new run.")
        #: The data's absolute path, or its name if it has no path.
        self.source = source


def load_dataset(path: Path | None, label: str | None = None, **options: Any) -> Dataset:
    """Read a file or a folder, and print how it was read. The keywords are the fields of ``DataOptions``."""
    dataset = read_dataset(path, DataOptions(label, **options))
    if dataset.note:
        say(dataset.note)
    return dataset


def read_dataset(path: Path | None, options: DataOptions) -> Dataset:
    """Read a file or a folder. With no path, read MNIST, or its sample if no mirror answers."""
    if path is None:
        if flags := options.table_flags():
            raise InputError(
                f"{listed(flags)} can only be used with a table, and there is no --data. Name a CSV or Parquet file."
            )
        path = default_path(mnist_download.MIRRORS, mnist_download.FILES)
    path = user_path(str(path))
    try:
        return build_dataset(path, _read_raw(path, options), options)
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}. {SUPPORTED_FORMATS}") from None


def reread_dataset(path: Path | None, options: DataOptions, rules_version: int, sha256: str) -> Dataset:
    """Read data as a stored run did, given the version of the rules and the data's hash from its checkpoint.

    Raise DataChangedError if the data can be read but has another hash, and InputError if it cannot be read.
    """
    name = None
    refusals = []
    for candidate in candidate_options(options, rules_version):
        try:
            dataset = read_dataset(path, candidate)
        except InputError as error:
            # Only the message is kept, since the traceback would hold the arrays in memory.
            refusals.append(str(error))
            log.debug("The data cannot be read with %s: %s", candidate, refusals[-1])
            continue
        if dataset.sha256 == sha256:
            return dataset
        name = dataset.name
        del dataset  # free its arrays before the next attempt
    if name is None:
        raise InputError(refusals[0])
    raise DataChangedError(escape_bytes(str(real_path(path))) if path else name)


def default_path(mirrors: Sequence[str], files: Mapping[str, str]) -> Path:
    """Return the cached MNIST folder, or the sample's file if no mirror answers."""
    try:
        return mnist_download.mnist_folder(mirrors, files)
    except mnist_download.NoMirrorError as error:
        say(
            f"MNIST could not be downloaded ({error}).\nUsing mnist-5k instead: 5,000 of its 70,000 digits, "
            "so expect lower accuracy. For the full set, point TFRIG_DATA at a folder with its four files."
        )
        return mnist_download.sample_file()


def _read_raw(path: Path, options: DataOptions) -> RawData:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device. Save its contents to a file, and name that.")
    if parts := parquet_parts(path):
        from tfrig.data.parquet import read_parquet

        return read_parquet(path, parts, options)
    if path.is_dir():
        return _read_folder(path, options)
    return _read_file(path, options)


def _read_folder(folder: Path, options: DataOptions) -> RawData:
    _refuse_table_flags(folder, options)
    if has_idx_files(folder):
        return read_idx_folder(folder)
    from tfrig.data.image_folders import read_images

    return read_images(folder, options.rules)


def _read_file(path: Path, options: DataOptions) -> RawData:
    members = zip_members(path)
    if any(name.lower().endswith(".npy") for name in members):
        _refuse_table_flags(path, options)
        return read_npz(path, options)
    refuse_unsupported_archive(path, members)
    with open_unpacked(path) as stream:
        head = stream.read(_HEAD_BYTES)
    if is_idx(head):
        raise InputError(f"{path} is one IDX file. Name the folder that holds the images and the labels.")
    refuse_unsupported_file(path, head)
    from tfrig.data.csv_file import read_csv

    return read_csv(path, options)


def _refuse_table_flags(path: Path, options: DataOptions) -> None:
    if flags := options.table_flags():
        raise InputError(
            f"{listed(flags)} can only be used with a table, and {path} is not one. Leave out {listed(flags)}."
        )
