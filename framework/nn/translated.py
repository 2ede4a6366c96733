"""A stored model as a layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.core import tree
from framework.core.levels import BASE_TAPE, Wrapper
from framework.core.program import current_program
from framework.core.stand_in import stands_in_for_paddle
from framework.core.tensor import Tensor
from framework.nn.layer import Layer
from framework.ops.arguments import as_value
from framework.programs.feeds import checked_inputs
from framework.programs.stored_models import apply_model
from framework.storage.model import Model
from prim.errors import DTypeError


class TranslatedLayer(Layer):
    """What `fw.jit.load` returns. Its state dict has the keys of the layer that was saved.

    It takes the tensors of the saved function's arguments, in order. `compile` is `to_static`,
    which stands above the layers.
    """

    def __init__(self, model: Model, compile: Callable[[Any], Any]) -> None:
        super().__init__()
        self._model = model
        self._compiled = compile(self._apply)
        for name, tensor in model.state.items():
            # Paths have dots, which the usual ways of adding a member refuse.
            while hasattr(self, name):
                name += "_"
            vars(self)[name] = tensor
            self._buffer_is_saved[name] = True
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        results = self._compiled(*inputs)
        is_lone = type(results) in (list, tuple) and len(results) == 1
        return results[0] if is_lone and stands_in_for_paddle() else results

    def _apply(self, *inputs: Any) -> Any:
        model = self._model
        given = [x for x in tree.flatten(inputs)[0] if isinstance(x, Tensor | np.ndarray)]
        if len(given) != len(model.inputs):
            raise TypeError(
                f"The loaded model takes the tensors {model.inputs}, but got {len(given)}."
            )
        self._check_state_dtypes()
        declared = dict(zip(model.inputs, model.graph.inputs, strict=False))
        values = checked_inputs("The loaded model", declared, [as_value(x) for x in given])
        # Only a Program can hold a gradient whole, and only when no transform lies between.
        operands = [*values, *(tensor.value for tensor in model.state.values())]
        is_transformed = any(isinstance(x, Wrapper) and x.level > BASE_TAPE for x in operands)
        if current_program() is None or is_transformed:
            model = model._replace(graph=expand_gradients(model.graph))
        return apply_model(model, values)

    def _check_state_dtypes(self) -> None:
        symbols = self._model.graph.inputs[len(self._model.inputs) :]
        for (name, tensor), symbol in zip(self._model.state.items(), symbols, strict=False):
            if tensor.dtype != symbol.dtype:
                raise DTypeError(
                    "The loaded model computes in the dtypes that it was saved with, but "
                    f"{name!r} was converted from {symbol.dtype} to {tensor.dtype}. "
                    "Convert the original layer and save it again."
                )
