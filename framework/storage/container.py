"""The container of every stored file: safetensors, with a version, a manifest and a checksum."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

import prim
from framework.storage.errors import (
    CorruptFileError,
    ForeignFileError,
    NewerFormatError,
    StorageError,
    TruncatedFileError,
)
from framework.storage.files import File, is_path, opened, write_atomically
from prim.dtypes import is_complex

VERSION = 1
# The safetensors format allows no more.
MAX_HEADER_BYTES = 100_000_000

_VERSION_KEY = "primgrad.version"
_KIND_KEY = "primgrad.kind"
_MANIFEST_KEY = "primgrad.manifest"
_CHECKSUM_KEY = "primgrad.sha256"
# Names the complex arrays, which are stored as pairs of reals along one more axis.
_COMPLEX_KEY = "primgrad.complex"
# Any of them marks a file as ours, so one damaged byte cannot pass it off as another library's.
_KEYS = (_VERSION_KEY, _KIND_KEY, _MANIFEST_KEY, _CHECKSUM_KEY)
_READERS = {"state": "fw.load", "model": "fw.jit.load or fw.static.load_inference_model"}
_DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind in "iuf"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}
_DTYPES["BOOL"] = np.dtype(bool)
_DTYPES["C64"] = np.dtype("<c8")
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_OTHER_FORMATS = {
    _PICKLES: "a pickle, as Paddle writes, and loading one can run any code",
    (b"PK\x03\x04",): "a zip archive, as torch.save and numpy.savez write",
    (b"\x93NUMPY",): "a NumPy array; use numpy.load",
}


class Contents(NamedTuple):
    """A file's arrays, and its manifest, which is absent from another library's file."""

    arrays: dict[str, np.ndarray]
    manifest: str | None


def is_storable(dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "c":
        dtype = np.finfo(dtype).dtype
    return dtype.newbyteorder("<") in _DTYPES.values()


def write(file: File, kind: str, manifest: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """Store a manifest of JSON values and the arrays that it names."""
    import safetensors.numpy

    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    # safetensors copies memory as it lies, whatever the strides say.
    packed = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        for name, array in arrays.items()
    }
    metadata = {
        _VERSION_KEY: str(VERSION),
        _KIND_KEY: kind,
        _MANIFEST_KEY: text,
        _CHECKSUM_KEY: _checksum(kind, text, packed),
    }
    if pairs := {name: prim.as_real.kernel(x) for name, x in packed.items() if is_complex(x)}:
        metadata[_COMPLEX_KEY] = json.dumps(list(pairs))
        packed |= pairs
    if _header_size_bound(metadata, packed) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The structure is over the limit of {MAX_HEADER_BYTES:,} bytes. "
            "Store long lists as arrays."
        )
    content = memoryview(safetensors.numpy.save(packed))
    end = 8 + int.from_bytes(content[:8], "little")
    # safetensors would write the metadata in another order each time.
    header = {"__metadata__": metadata, **json.loads(bytes(content[8:end]))}
    write_atomically(file, _encode_header(header), content[end:])


def _encode_header(header: Mapping[str, Any]) -> bytes:
    """Write the header after its length, padded so that the arrays are aligned."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _header_size_bound(metadata: Mapping[str, str], arrays: Mapping[str, np.ndarray]) -> int:
    """Bound the header's length from above. It counts each array's entry beside the manifest."""
    end = sum(array.nbytes for array in arrays.values())
    entries = {
        name: {"dtype": "BOOL", "shape": x.shape, "data_offsets": [end, end]}
        for name, x in arrays.items()
    }
    padding = 7
    return len(json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":"))) + padding


def read(file: File, kind: str) -> Contents:
    """Read and check a file of this `kind`. A stream is left where another object may begin."""
    name = describe(file)
    with opened(file) as stream, errors_as_corruption(name):
        head = _read_header(stream, name)
        header = json.loads(head[8:])
        metadata = header.pop("__metadata__", None) or {}
        ours = any(key in metadata for key in _KEYS)
        if ours:
            _check_version(int(metadata[_VERSION_KEY]), name)
        length = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        content = _read_more(stream, head, length, name)
        if is_path(file) and stream.read(1):
            raise CorruptFileError(f"{name} is corrupt: it goes on after its last tensor.")
        arrays = _decode_arrays(content, list(header), name, ours)
        if not ours:
            return Contents(arrays, None)
        for key in json.loads(metadata.get(_COMPLEX_KEY, "[]")):
            arrays[key] = prim.as_complex.kernel(arrays[key])
        stored_kind = metadata[_KIND_KEY]
        manifest = metadata[_MANIFEST_KEY]
        if _checksum(stored_kind, manifest, arrays) != metadata[_CHECKSUM_KEY]:
            raise CorruptFileError(f"{name} is corrupt: its contents do not match its checksum.")
        if stored_kind != kind:
            raise ForeignFileError(
                f"{name} holds a {stored_kind}; open it with {_READERS[stored_kind]}."
            )
        return Contents(arrays, manifest)


def describe(file: File) -> str:
    """Name a file for an error message."""
    path = file if is_path(file) else getattr(file, "name", None)
    return repr(os.fsdecode(path)) if is_path(path) else "The file"


@contextmanager
def errors_as_corruption(name: str) -> Iterator[None]:
    """Report any error in decoding a file's contents as a `CorruptFileError`."""
    try:
        yield
    except (StorageError, OSError, MemoryError):
        raise
    except Exception as error:
        raise CorruptFileError(f"{name} is corrupt: {type(error).__name__}: {error}") from error


def _read_header(stream: IO[bytes], name: str) -> bytes:
    start = _read_up_to(stream, 9)
    length = int.from_bytes(start[:8], "little")
    if start[8:] == b"{" and 2 <= length <= MAX_HEADER_BYTES:
        return _read_more(stream, start, length - 1, name)
    if len(start) < 9 and not any(start[4:]):
        raise TruncatedFileError(f"{name} is truncated: it has only {len(start)} bytes.")
    for signatures, what in _OTHER_FORMATS.items():
        if start.startswith(signatures):
            raise ForeignFileError(
                f"{name} is not a primgrad or safetensors file. It looks like {what}."
            )
    # Text has no zero bytes, and a length that is merely damaged still has some.
    if start[8:] == b"{" and not all(start):
        raise CorruptFileError(
            f"{name} is corrupt: its header claims {length:,} bytes; "
            f"the limit is {MAX_HEADER_BYTES:,}."
        )
    raise ForeignFileError(f"{name} is not a primgrad or safetensors file.")


def _read_more(stream: IO[bytes], so_far: bytes, count: int, name: str) -> bytes:
    """Return `so_far` and the next `count` bytes, which the file must have."""
    content = so_far + _read_up_to(stream, count)
    needed = len(so_far) + count
    if len(content) < needed:
        raise TruncatedFileError(
            f"{name} is truncated: it has {len(content):,} of at least {needed:,} bytes."
        )
    return content


def _read_up_to(stream: IO[bytes], count: int) -> bytes:
    # In pieces, so that a damaged length cannot ask for more memory than the file has bytes.
    pieces = []
    while count > 0 and (piece := stream.read(min(count, 1 << 26))):
        pieces.append(piece)
        count -= len(piece)
    return b"".join(pieces)


def _check_version(version: int, name: str) -> None:
    if version > VERSION:
        raise NewerFormatError(
            f"{name} has format version {version}, newer than this release reads ({VERSION}). "
            "Upgrade primgrad."
        )
    if version < 1:
        raise CorruptFileError(f"{name} is corrupt: there is no format version {version}.")


def _decode_arrays(content: bytes, keys: list[str], name: str, ours: bool) -> dict[str, np.ndarray]:
    import safetensors

    entries = dict(safetensors.deserialize(content))
    arrays = {}
    for key in keys:
        dtype = entries[key]["dtype"]
        data = entries[key]["data"]
        if dtype == "BF16":
            # bfloat16 is the upper half of float32, so nothing is lost.
            flat = (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        elif dtype in _DTYPES or ours:
            flat = np.frombuffer(data, _DTYPES[dtype])
        else:
            raise ForeignFileError(
                f"{name} holds {key!r} as {dtype}, a dtype that primgrad does not have."
            )
        arrays[key] = flat.reshape(entries[key]["shape"])
    return arrays


def _checksum(kind: str, manifest: str, arrays: Mapping[str, np.ndarray]) -> str:
    names = sorted(arrays)
    layout = [[name, arrays[name].dtype.name, list(arrays[name].shape)] for name in names]
    digest = hashlib.sha256(json.dumps([kind, manifest, layout], separators=(",", ":")).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
