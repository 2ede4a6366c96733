"""Stores a layer or a function as a model that runs without its Python code."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.static.inference import stored_ops, traced
from framework.storage.files import File
from framework.storage.model import read_model, write_model


def save(layer: Callable[..., Any], path: File, input_spec: Sequence[Any] | None = None) -> None:
    """Store a function, or a layer as after `eval()`, with today's parameters, at `path` + ".pgmodel".

    `input_spec` has an `InputSpec` or an example for each argument; by default, the one given to `to_static`.
    """
    write_model(path, traced("jit.save", layer, input_spec), stored_ops())


def load(path: File) -> Any:
    """The stored model, verified, as a layer that can be called, differentiated and trained further."""
    # From a higher layer: only a real Layer can be another's sublayer.
    from framework.nn.translated import TranslatedLayer

    return TranslatedLayer(read_model(path, stored_ops()))
