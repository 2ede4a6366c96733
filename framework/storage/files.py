"""Paths and file objects, and writing that is all or nothing."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
File: TypeAlias = PathLike | IO[bytes]


def is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def with_suffix(prefix: PathLike, suffix: str) -> str:
    """The prefix with the suffix added, unless it ends in it already."""
    path = os.fsdecode(prefix)
    if not os.path.basename(path):
        raise ValueError(f"{path!r} names no file; add a name after the directory.")
    return path if path.endswith(suffix) else path + suffix


@contextmanager
def opened(file: Any) -> Iterator[IO[bytes]]:
    """A binary stream to read. One that the caller opened is left open."""
    if is_path(file):
        with open(file, "rb") as stream:
            yield stream
    else:
        yield _binary(file, "read")


def write_atomically(file: Any, content: bytes) -> None:
    """Whenever this stops, a path holds either all of its old content or all of the new."""
    if not is_path(file):
        stream, left = _binary(file, "write"), memoryview(content)
        # A raw stream may take only part of what it is given.
        while left and (taken := stream.write(left)) is not None:
            left = left[taken:]
        return
    if not os.path.basename(os.fsdecode(file)):
        raise ValueError(f"{file!r} names no file; add a name after the directory.")
    path = Path(os.path.realpath(os.fsdecode(file)))
    if path.exists() and not path.is_file():
        path.write_bytes(
            content
        )  # A pipe or a device must not be replaced, and a directory is an error.
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as stream:
            if path.exists():
                shutil.copymode(path, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _binary(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(
            f"Expected a path or a file opened in binary mode, but got a {type(file).__name__}."
        )
    return file
