"""Chooses the reader for a path, by content, or the built-in data when there is no path."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tfrig.common.errors import InputError
from tfrig.data import mnist
from tfrig.data.csv_table import read_csv
from tfrig.data.csv_text import FORMS
from tfrig.data.dataset import Dataset, build_dataset
from tfrig.data.files import unpacked
from tfrig.data.idx import is_idx, read_idx_folder
from tfrig.data.npz import read_npz
from tfrig.host.console import say


def load_dataset(path: Path | None) -> Dataset:
    """Reads an IDX folder, a .npz or a CSV file. With no path: MNIST, or its sample if no mirror answers."""
    if path is None:
        return load_default(mnist.MIRRORS, mnist.FILES)
    try:
        return _load(path.expanduser())
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}. {FORMS}") from None


def load_default(mirrors: Sequence[str], files: Mapping[str, str]) -> Dataset:
    try:
        return load_dataset(mnist.mnist_folder(mirrors, files))
    except mnist.NoMirrorError as error:
        say(
            f"No mirror gave MNIST ({error}).\nUsing mnist-5k instead: 5,000 of its 70,000 digits, "
            "so expect lower accuracy. For the full set, point TFRIG_DATA at a folder with its four files."
        )
        return load_sample()


def load_sample() -> Dataset:
    """mnist-5k: 4,000 real digits to train on and 1,000 to test on. No mirror is tried."""
    path = mnist.sample_file()
    return build_dataset(path, read_csv(path)[0])


def _load(path: Path) -> Dataset:
    if path.is_dir():
        return build_dataset(path, read_idx_folder(path))
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its contents to a file, and name that.")
    with unpacked(path) as stream:
        head = stream.read(8)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return build_dataset(path, read_npz(path))
    if is_idx(head):
        raise InputError(f"{path} is one IDX file. Name the folder that holds the images and the labels.")
    splits, note = read_csv(path)
    dataset = build_dataset(path, splits)
    say(note)
    return dataset
