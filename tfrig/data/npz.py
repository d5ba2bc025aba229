"""Reads a NumPy .npz archive with Keras's key names. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from tfrig.common.errors import InputError
from tfrig.data.dataset import Array, Splits
from tfrig.data.files import check_size

_SAVE = "Save a CSV file, or use numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."


def read_npz(path: Path) -> Splits:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.lower().removesuffix(".npy"): member for member in archive.infolist()}
            keys = ["x_train", "y_train"]
            if members.keys() & {"x_test", "y_test"}:
                keys += ["x_test", "y_test"]
            elif members.keys() == {"x", "y"}:
                keys = ["x", "y"]
            if missing := [key for key in keys if key not in members]:
                held = ", ".join(list(members)[:8]) or "nothing"
                raise InputError(f"{path} has no {' or '.join(missing)}; it holds {held}. {_SAVE}")
            check_size(sum(members[key].file_size for key in keys), f"{path} unpacks to")
            arrays = [_read(path, archive, members[key]) for key in keys]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Fetch or save it again.") from None
    except RuntimeError as error:  # encrypted, or packed by a method that Python lacks
        raise InputError(f"{path} cannot be unpacked ({error}). {_SAVE}") from None
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def _read(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as stream:
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        if dtype.hasobject:
            raise InputError(
                f"{path}: {member.filename} holds pickled Python objects, which are never loaded. "
                "Save plain numeric arrays, with sequences padded to one length."
            )
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} claims shape {shape} in {member.file_size:,} bytes")
        stream.seek(0)
        array: Array = npy.read_array(stream, allow_pickle=False)
        return array
