"""Paths and file objects, and writing that is all or nothing."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeGuard

PathLike: TypeAlias = str | os.PathLike[str]
File: TypeAlias = PathLike | IO[bytes]


def is_path(file: object) -> TypeGuard[PathLike]:
    return isinstance(file, str | bytes | os.PathLike)


def with_suffix(file: File, suffix: str) -> File:
    """Add the suffix to a path that lacks it. A stream is returned as it is."""
    if not is_path(file):
        return file
    path = os.fsdecode(file)
    if not os.path.basename(path):
        raise ValueError(f"{path!r} names no file; add a name after the directory.")
    return path if path.endswith(suffix) else path + suffix


@contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    """Open a path for reading. A stream is used as it is, and left open."""
    if is_path(file):
        with open(file, "rb") as stream:
            yield stream
    else:
        yield _require_binary(file, "read")


def write_atomically(file: File, *pieces: bytes | memoryview) -> None:
    """Write the pieces. If this is interrupted, a path holds all of the old or all of the new."""
    if not is_path(file):
        stream = _require_binary(file, "write")
        for piece in pieces:
            remaining = memoryview(piece)
            # A raw stream may take only part of what it is given.
            while remaining and (written := stream.write(remaining)) is not None:
                remaining = remaining[written:]
        return
    if not os.path.basename(os.fsdecode(file)):
        raise ValueError(f"{file!r} names no file; add a name after the directory.")
    path = Path(os.path.realpath(os.fsdecode(file)))
    if path.exists() and not path.is_file():
        # A pipe or a device must not be replaced, and a directory is an error.
        with open(path, "wb") as stream:
            stream.writelines(pieces)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as stream:
            if path.exists():
                shutil.copymode(path, temporary)
            stream.writelines(pieces)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _require_binary(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(
            f"Expected a path or a file opened in binary mode, but got a {type(file).__name__}."
        )
    return file
