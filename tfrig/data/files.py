"""Opening data files by their content, and the size limit that every form shares."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tfrig.common.errors import InputError

#: Every worker holds the whole training set, and TensorFlow cannot send a larger tensor.
MAX_BYTES = 2 << 30
BLOCK_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b"


def check_size(size_bytes: int, claim: str) -> None:
    if size_bytes > MAX_BYTES:
        raise InputError(
            f"{claim} {size_bytes:,} bytes, and the limit is {MAX_BYTES:,} ({MAX_BYTES / 2**30:g} GiB). "
            "Train on a part of the data."
        )


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """The file's bytes, unpacked if they are gzipped, whatever the file is called."""
    with path.open("rb") as stored:
        if not stored.peek(2).startswith(GZIP_MAGIC):
            yield stored
            return
        try:
            with gzip.GzipFile(fileobj=stored) as stream:
                yield stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is truncated or damaged ({error}). Fetch or save it again.") from None
