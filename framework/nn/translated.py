"""A stored model as a layer."""

from typing import Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.core import tree
from framework.core.levels import BASE_TAPE
from framework.core.program import current_program
from framework.core.tensor import Tensor
from framework.jit import to_static
from framework.nn.layer import Layer
from framework.ops.arguments import as_value
from framework.static.inference import applied
from framework.static.inputs import checked_inputs
from framework.storage.model import Model
from prim.errors import DTypeError


class TranslatedLayer(Layer):
    """What `fw.jit.load` returns. Its state dict has the keys of the layer that was saved.

    It takes the tensors of the saved function's arguments, in order, and runs compiled.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._compiled = to_static(self._apply)
        for name, tensor in model.state.items():
            # Paths have dots, which the usual ways of adding a member refuse.
            while hasattr(self, name):
                name += "_"
            vars(self)[name], self._buffer_is_saved[name] = tensor, True
        self.eval()

    def forward(self, *inputs: Any) -> Any:
        return self._compiled(*inputs)

    def _apply(self, *inputs: Any) -> Any:
        model = self._model
        given = [x for x in tree.flatten(inputs)[0] if isinstance(x, Tensor | np.ndarray)]
        if len(given) != len(model.inputs):
            raise TypeError(
                f"The loaded model takes the tensors {model.inputs}, but got {len(given)}."
            )
        for (name, tensor), stored in zip(
            model.state.items(), model.graph.inputs[len(given) :], strict=False
        ):
            if tensor.dtype != stored.dtype:
                raise DTypeError(
                    f"The loaded model computes in the dtypes that it was saved with, but {name!r} was converted from "
                    f"{stored.dtype} to {tensor.dtype}. Convert the original layer and save it again."
                )
        declared = dict(zip(model.inputs, model.graph.inputs, strict=False))
        values = checked_inputs("The loaded model", declared, [as_value(x) for x in given])
        # Only a Program can hold a gradient whole, and only when no transform lies between.
        operands = [*values, *(tensor.value for tensor in model.state.values())]
        if current_program() is None or any(x.level > BASE_TAPE for x in operands):
            model = model._replace(graph=expand_gradients(model.graph))
        return applied(model, values)
