"""`save` and `load`, for checkpoints and other nested state."""

import json
from typing import Any

from framework.core.placement import on_place
from framework.core.places import default_place
from framework.core.tensor import wrap
from framework.storage import container
from framework.storage.errors import ForeignFileError
from framework.storage.files import File
from framework.storage.values import Decoder, Encoder
from prim.dtypes import SUPPORTED, as_dtype
from prim.operand import recording
from prim.shapes import MAX_RANK


def save(obj: Any, path: File) -> None:
    """Store tensors, arrays and plain values, nested in dicts, lists and tuples.

    `path` is a path or a binary file. A path keeps its old content until the new one is complete.
    """
    encoder = Encoder()
    with recording(None):
        manifest = encoder.encode(obj)
    container.write(path, "state", manifest, encoder.arrays)


def load(path: File, return_numpy: bool = False) -> Any:
    """Load what `save` stored, or another library's safetensors file as a dict.

    Tensors come back in the place that `set_device` chose or, with `return_numpy`, as arrays.
    Loading never runs code. A file that is refused raises a `StorageError`.
    """
    (arrays, manifest) = container.read(path, "state")
    name = container.describe(path)
    if manifest is not None:
        with container.errors_as_corruption(name), recording(None):
            return Decoder(arrays, return_numpy).decode(json.loads(manifest))
    if return_numpy:
        return arrays
    for key, array in arrays.items():
        if array.dtype not in SUPPORTED or array.ndim > MAX_RANK:
            raise ForeignFileError(
                f"{name} holds {key!r} as {array.dtype} in {array.ndim} dimensions, "
                "which no tensor can. Pass return_numpy=True."
            )
    native = {key: x.astype(as_dtype(x.dtype), copy=False) for key, x in arrays.items()}
    return {key: wrap(on_place(array, default_place())) for key, array in native.items()}
