"""The file formats. Each is safetensors with a JSON manifest, and reading never runs code."""

from framework.storage.errors import (
    CorruptFileError,
    ForeignFileError,
    NewerFormatError,
    StorageError,
    TruncatedFileError,
)
from framework.storage.state import load, save

__all__ = [
    "CorruptFileError",
    "ForeignFileError",
    "NewerFormatError",
    "StorageError",
    "TruncatedFileError",
    "load",
    "save",
]
