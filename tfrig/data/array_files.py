"""Reads stored arrays: a folder of IDX files, as MNIST is published, or a .npz file with Keras's key names."""

import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from tfrig.common.errors import InputError
from tfrig.common.text import itemized
from tfrig.data.file_formats import BLOCK_BYTES, check_size, damaged_file_error, open_unpacked
from tfrig.data.raw_data import Array, RawData, Split, Splits
from tfrig.data.read_options import DataOptions

#: An IDX file starts with two zero bytes, one of these type codes and its rank. Each dimension follows as a uint32.
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_IDX_RANK = 32
_IDX_NAME = re.compile(
    r"(?:^|[-._])(?P<split>train|t10k|test)[-._](?P<part>images|labels)[-._]idx\d(?:[-._][a-z]+)?(?:\.gz)?$"
)

#: The word for each split in the keys of a .npz file, as in x_val.
_NPZ_SPLITS = {"train": "train", "test": "test", "validation": "val"}
_NPZ_ADVICE = "Save a CSV file, or use numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."


def is_idx(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _IDX_DTYPES and head[3] > 0


def has_idx_files(folder: Path) -> bool:
    return any(_IDX_NAME.search(path.name.lower()) for path in folder.iterdir())


def read_idx_folder(folder: Path) -> RawData:
    files: dict[tuple[str, str], list[Path]] = {}
    for path in sorted(folder.iterdir()):
        match = _IDX_NAME.search(path.name.lower())
        if match and not path.is_dir() and not path.name.startswith("."):
            split = "train" if match["split"] == "train" else "test"
            files.setdefault((split, match["part"]), []).append(path)

    prefixes = {"train": "train"}
    if any(split == "test" for split, _ in files):
        prefixes["test"] = "t10k"
    for split, prefix in prefixes.items():
        for part, rank in (("images", 3), ("labels", 1)):
            if (split, part) not in files:
                raise InputError(
                    f"{folder} has no {prefix}-{part}-idx{rank}-ubyte, plain or gzipped. "
                    "Add that file, or name a .npz or CSV file in place of the folder."
                )

    splits = {}
    for split in prefixes:
        images = _read_idx_copies(files[split, "images"])
        labels = _read_idx_copies(files[split, "labels"])
        splits[split] = Split([images], labels)
    return RawData(splits)


def _read_idx_copies(paths: list[Path]) -> Array:
    """Return the array that all these files hold. Some downloaders leave each archive beside its unpacked copy."""
    array = _read_idx(paths[0])
    for other in paths[1:]:
        if not np.array_equal(array, _read_idx(other)):
            raise InputError(f"{paths[0]} and {other.name} hold different data. Keep one in the folder.")
    return array


def _read_idx(path: Path) -> Array:
    with open_unpacked(path) as stream:
        head = stream.read(4)
        if not is_idx(head):
            raise InputError(f"{path} is not an IDX file: it starts with {head + stream.read(20)!r}. Fetch it again.")
        dtype = np.dtype(_IDX_DTYPES[head[2]])
        rank = head[3]
        dimensions = stream.read(4 * rank)
        if len(dimensions) < 4 * rank or rank > _MAX_IDX_RANK:
            raise InputError(f"{path} is truncated or damaged within its header. Fetch it again.")
        shape = tuple(np.frombuffer(dimensions, ">u4").tolist())
        size_bytes = math.prod(max(size, 1) for size in shape) * dtype.itemsize
        check_size(size_bytes, f"The header of {path} claims shape {shape}:")

        # Pages are taken only as they are filled, so a header that claims too much costs no memory.
        array = np.empty(shape, dtype)
        filled = _read_into(array, stream)
        if filled < array.nbytes:
            raise InputError(
                f"{path} is truncated: shape {shape} takes {array.nbytes:,} bytes and it has {filled:,}. "
                "Fetch it again."
            )
        if stream.read(1):
            raise InputError(f"{path} holds more than the shape {shape} in its header. Fetch it again.")
    return array


def _read_into(array: Array, stream: IO[bytes]) -> int:
    """Fill an array from a stream, and return the number of bytes read. Blocks keep gzip from making a whole copy."""
    buffer = array.reshape(-1).view(np.uint8).data
    filled = 0
    while count := stream.readinto(buffer[filled : filled + BLOCK_BYTES]):  # type: ignore[attr-defined]
        filled += count
    return filled


def read_npz(path: Path, options: DataOptions) -> RawData:
    """Read a .npz file. Nothing is ever unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(path, archive, options)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise damaged_file_error(path, error) from None
    except RuntimeError as error:  # encrypted, or packed by a method that Python lacks
        raise InputError(f"{path} cannot be unpacked ({error}). {_NPZ_ADVICE}") from None


def _read_archive(path: Path, archive: zipfile.ZipFile, options: DataOptions) -> RawData:
    members = {_npz_key(member.filename): member for member in archive.infolist()}
    if "x" in members and not any(key.startswith("x_train") for key in members):
        members = _as_training_split(path, members)
    if not options.rules.reads_weights_and_validation:
        members = {key: member for key, member in members.items() if not re.match("w_|._val", key)}

    input_names = []
    if "x_train" not in members:
        input_names = [key.removeprefix("x_train_") for key in members if key.startswith("x_train_")]
    # Any other key may be the labels under an unknown name, and that must not pass for no labels.
    is_unlabelled = bool(members) and all(key.startswith(("x_", "w_")) for key in members)
    if is_unlabelled and options.is_for_built_in:
        raise InputError(
            f"{path} holds no labels, which a built-in model needs. "
            "Add y_train beside x_train, or y beside x, or use a model file that has its own train_step."
        )

    keys = _keys_by_split(path, list(members), input_names, is_unlabelled)
    used = [key for split_keys in keys.values() for key in split_keys]
    check_size(sum(members[key].file_size for key in used), f"{path} unpacks to")
    splits: Splits = {}
    for split, split_keys in keys.items():
        arrays = {key: _read_npy(path, archive, members[key]) for key in split_keys}
        xs = [array for key, array in arrays.items() if key.startswith("x_")]
        word = _NPZ_SPLITS[split]
        splits[split] = Split(xs, arrays.get(f"y_{word}"), arrays.get(f"w_{word}"))

    raw = RawData(splits, input_names)
    if unused := [repr(key) for key in members if key not in used]:
        raw.left_out.append(itemized(unused, 6))
    return raw


def _npz_key(filename: str) -> str:
    """Return a member's key in lower case, but for an input's name: X_Train_Age.npy gives x_train_Age."""
    parts = re.sub(r"(?i)\.npy$", "", filename).split("_", 2)
    return "_".join([*map(str.lower, parts[:2]), *parts[2:]])


def _as_training_split(path: Path, members: dict[str, zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Rename x, y and w to x_train, y_train and w_train."""
    if "y" not in members and not all(key == "w" or key.startswith(("x", "w_")) for key in members):
        raise InputError(f"{path} has no y; it holds {itemized(list(members), 8)}. {_NPZ_ADVICE}")
    return {f"{key}_train" if key in ("x", "y", "w") else key: member for key, member in members.items()}


def _keys_by_split(path: Path, held: list[str], input_names: list[str], is_unlabelled: bool) -> dict[str, list[str]]:
    """Return the keys of the inputs, the labels and any weights, for each split that the file holds whole."""
    keys = {}
    for split, word in _NPZ_SPLITS.items():
        needed = [f"x_{word}_{name}" for name in input_names] or [f"x_{word}"]
        if not is_unlabelled:
            needed.append(f"y_{word}")
        absent = [key for key in needed if key not in held]
        if not absent:
            keys[split] = needed
            if f"w_{word}" in held:
                keys[split].append(f"w_{word}")
        elif split == "train" or (split == "test" and absent != needed):
            raise InputError(
                f"{path} has no {' or '.join(absent)}; it holds {itemized(held, 8) or 'nothing'}. {_NPZ_ADVICE}"
            )
    return keys


def _read_npy(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        version = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise InputError(
                f"{path}: {member.filename} holds pickled Python objects, which are never loaded. "
                "Save plain arrays: text with .astype(str), and sequences padded to one length."
            )
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims shape {shape} in {member.file_size:,} bytes")
        stream.seek(0)
        array: Array = npy.read_array(stream, allow_pickle=False)
        return array
