"""Why a file is refused."""


class StorageError(ValueError):
    """A file cannot be loaded."""


class TruncatedFileError(StorageError):
    """The file ends before its header says that it does."""


class CorruptFileError(StorageError):
    """The file is complete, but its contents are not what was written, or make no sense."""


class ForeignFileError(StorageError):
    """The file is of another format, or holds another kind of thing."""


class NewerFormatError(StorageError):
    """The file needs a later release, or an op that is not registered."""
