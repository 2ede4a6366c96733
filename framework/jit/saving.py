"""Stores a layer or a function as a model that runs without its Python code."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.jit.function import to_static
from framework.nn.translated import TranslatedLayer
from framework.programs.stored_models import stored_ops
from framework.static.freezing import freeze_function, state_dict_of
from framework.storage.files import File
from framework.storage.model import read_model, write_model


def save(layer: Callable[..., Any], path: File, input_spec: Sequence[Any] | None = None) -> None:
    """Store a function, or a layer as after `eval()`, with today's parameters.

    The file is `path` + ".pgmodel". `input_spec` has an `InputSpec` or an example for each
    argument; by default it is the one given to `to_static`.
    """
    model = freeze_function("jit.save", layer, input_spec)
    write_model(path, model, stored_ops(), state_dict_of(layer))


def load(path: File) -> Any:
    """Load and verify a stored model, as a layer that can be called, differentiated and trained."""
    return TranslatedLayer(read_model(path, stored_ops()), compile=to_static)
