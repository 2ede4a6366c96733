"""Stores a layer or a function as a model that runs without its Python code."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from framework.jit.function import latest_input_spec, to_static
from framework.nn.translated import TranslatedLayer
from framework.programs.stored_models import stored_ops
from framework.static.freezing import freeze_function, state_dict_of
from framework.storage.files import File
from framework.storage.model import Model, read_model, write_model
from prim.errors import NotConcreteError, ShapeError


def save(
    layer: Callable[..., Any],
    path: File,
    input_spec: Sequence[Any] | None = None,
    *,
    output_spec: Sequence[int] | None = None,
    input_names_after_prune: Collection[str] | None = None,
    skip_forward: bool = False,
    skip_prune_program: bool = False,
    with_hook: bool = False,
    combine_params: bool = False,
    separate_parameters: bool = False,
    clip_extra: bool = True,
) -> None:
    """Store a function, or a layer as after `eval()`, with today's parameters.

    The file is `path` + ".pgmodel". The last five options change no result: there is always one
    file, with the layer's hooks and without the ops that no result needs.

    Args:
        input_spec: An `InputSpec` or an example for each argument. By default it is the one given
            to `to_static`, or else that of the latest call that was traced, for any batch size.
        output_spec: The positions of the results to keep, counted through any nesting.
        input_names_after_prune: The inputs to keep. The results must depend on no other.
        skip_forward: Must be false.
    """
    if skip_forward:
        raise ValueError(
            "jit.save: skip_forward=True would leave nothing to store, as a file holds one "
            "function. To store another method, pass that method."
        )

    def freeze(specs: Sequence[Any] | None) -> Model:
        return freeze_function("jit.save", layer, specs, output_spec, input_names_after_prune)

    if input_spec is not None or getattr(getattr(layer, "forward", layer), "input_spec", None):
        model = freeze(input_spec)
    else:
        try:
            model = freeze(latest_input_spec(layer, open_batch=True))
        except (NotConcreteError, ShapeError):
            # The function needs to know the batch size.
            model = freeze(latest_input_spec(layer, open_batch=False))
    write_model(path, model, stored_ops(), state_dict_of(layer))


def load(path: File) -> Any:
    """Load and verify a stored model, as a layer that can be called, differentiated and trained."""
    return TranslatedLayer(read_model(path, stored_ops()), compile=to_static)
