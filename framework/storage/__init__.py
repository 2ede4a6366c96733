"""The file formats. Every file is safetensors with a JSON manifest, and reading one never runs code."""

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
