"""Recurrent cells: one step from an input and a state to an output and the next state."""

from collections.abc import Sequence
from typing import Any

from framework import ops
from framework.core import tree
from framework.core.conversion import dtype_or_default
from framework.core.placement import moved, place_of
from framework.core.tensor import Tensor, wrap
from framework.nn import functional as F
from framework.nn.functional.arguments import check_choice
from framework.nn.initializer import Constant, Uniform
from framework.nn.layer import Layer
from framework.nn.parameters import ParamAttr
from framework.ops.arguments import as_value
from prim.dims import may_equal
from prim.errors import DTypeError, ShapeError
from prim.layout import full


class RNNCellBase(Layer):
    """The base of a cell for `RNN` and `BiRNN`.

    Define `forward(inputs, states)`, which returns the outputs and the new states, and
    `state_shape`. Each of these may be a nest of tuples, lists and dicts.
    """

    @property
    def state_shape(self) -> Any:
        """The shape of the state of one example, or a nest of shapes."""
        raise NotImplementedError(
            f"{type(self).__name__} must define state_shape, or be given its initial states."
        )

    @property
    def state_dtype(self) -> Any:
        """The dtype of the states, or a nest like `state_shape`. By default it is the layer's."""
        return self._dtype

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = None,
        init_value: float = 0.0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """Make states full of `init_value`, for the batch on axis `batch_dim_idx` of `batch_ref`.

        `shape` and `dtype` default to `state_shape` and `state_dtype`.
        """
        reference = as_value(tree.flatten(batch_ref)[0][0])
        batch = reference.shape[batch_dim_idx]
        shapes, structure = tree.flatten(self.state_shape if shape is None else shape, _is_shape)
        dtypes = tree.flatten(self.state_dtype if dtype is None else dtype)[0]
        if len(dtypes) == 1:
            dtypes *= len(shapes)
        if len(dtypes) != len(shapes):
            raise ValueError(
                f"{type(self).__name__} has {len(shapes)} state shapes but {len(dtypes)} dtypes."
            )
        states = []
        for sizes, kind in zip(shapes, dtypes, strict=True):
            per_example = sizes[1:] if sizes and sizes[0] == -1 else sizes
            state = full([batch, *per_example], init_value, dtype_or_default(kind))
            states.append(wrap(moved(state, place_of(reference))))
        return tree.unflatten(structure, states)


def _is_shape(nest: Any) -> bool:
    return isinstance(nest, list | tuple) and all(hasattr(size, "__index__") for size in nest)


class GatedCell(RNNCellBase):
    """A cell whose gates are an affine map of the input, combined with one of the state.

    The first does not depend on the state, so `RNN` takes it for all steps in one product.
    """

    def __init__(
        self, input_size: int, hidden_size: int, gates: int, output_size: int, attrs: Sequence[Any]
    ) -> None:
        super().__init__()
        if hidden_size < 1:
            raise ValueError(
                f"{type(self).__name__}: hidden_size must be positive, not {hidden_size}."
            )
        self.input_size = input_size
        self.hidden_size = hidden_size
        rows = gates * hidden_size
        self.weight_ih = self._parameter([rows, input_size], attrs[0])
        self.weight_hh = self._parameter([rows, output_size], attrs[1])
        self.bias_ih = self._parameter([rows], attrs[2])
        self.bias_hh = self._parameter([rows], attrs[3])

    def _parameter(self, shape: list[int], attr: Any) -> Any:
        is_bias = len(shape) == 1
        if attr is False:  # Paddle keeps such a parameter, frozen, and so its key.
            attr = ParamAttr(initializer=Constant(0.0 if is_bias else 1.0), trainable=False)
        bound = self.hidden_size**-0.5
        return self.create_parameter(shape, attr, None, is_bias, Uniform(-bound, bound))

    @property
    def state_shape(self) -> Any:
        """The shape of the state of one example."""
        return (self.hidden_size,)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, Any]:
        """Take one step from [batch, input_size]. The states default to zeros."""
        if states is None:
            states = self.get_initial_states(inputs)
        self._check_states(states)
        return self._step(self._input_gates(inputs), states)

    def _check_states(self, states: Any) -> None:
        widths = [width for (width,) in tree.flatten(self.state_shape, _is_shape)[0]]
        shapes = [list(as_value(state).shape) for state in tree.flatten(states)[0]]
        if [shape[-1:] for shape in shapes] != [[width] for width in widths]:
            raise ShapeError(
                f"{type(self).__name__} takes {len(widths)} state(s) with last sizes {widths}, "
                f"but got shapes {shapes}."
            )

    def _input_gates(self, inputs: Tensor) -> Tensor:
        value = as_value(inputs)
        if not value.ndim or not may_equal(value.shape[-1], self.input_size):
            raise ShapeError(
                f"{type(self).__name__} has input_size {self.input_size}, "
                f"but got inputs of shape {list(value.shape)}."
            )
        if value.dtype != self.weight_ih.dtype:
            raise DTypeError(
                f"{type(self).__name__} has {self.weight_ih.dtype} weights, but got {value.dtype} "
                "inputs. Cast the inputs, or convert the layer with to(dtype=...)."
            )
        return ops.matmul(inputs, self.weight_ih, transpose_y=True) + self.bias_ih

    def _state_gates(self, hidden: Tensor) -> Tensor:
        return ops.matmul(hidden, self.weight_hh, transpose_y=True) + self.bias_hh

    def _step(self, input_gates: Tensor, states: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError


class SimpleRNNCell(GatedCell):
    """Compute Elman's `h = activation(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`.

    `activation` is "tanh" or "relu". A call returns `(h, h)`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        activation: str = "tanh",
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
    ) -> None:
        check_choice("SimpleRNNCell: activation", activation, ("tanh", "relu"))
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(input_size, hidden_size, 1, hidden_size, attrs)
        self.activation = activation

    def _step(self, input_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        activation = ops.tanh if self.activation == "tanh" else F.relu
        hidden = activation(input_gates + self._state_gates(states))
        return hidden, hidden


class GRUCell(GatedCell):
    """Take a step of a gated recurrent unit. A call returns `(h, h)`.

    The rows of each weight are those of the reset gate, the update gate and the candidate.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(input_size, hidden_size, 3, hidden_size, attrs)

    def _step(self, input_gates: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_update, x_candidate = ops.split(input_gates, 3, axis=-1)
        h_reset, h_update, h_candidate = ops.split(self._state_gates(states), 3, axis=-1)
        candidate = ops.tanh(x_candidate + F.sigmoid(x_reset + h_reset) * h_candidate)
        hidden = candidate + F.sigmoid(x_update + h_update) * (states - candidate)
        return hidden, hidden


class LSTMCell(GatedCell):
    """Take a step of a long short-term memory. A call takes `(h, c)` and returns `(h, (h, c))`.

    The rows of each weight are those of the input gate, the forget gate, the candidate and the
    output gate. With `proj_size`, `h` is projected to that size by `weight_ho`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise ValueError(
                f"LSTMCell: proj_size must be from 0 to below hidden_size {hidden_size}, "
                f"not {proj_size}."
            )
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(input_size, hidden_size, 4, proj_size or hidden_size, attrs)
        self.proj_size = proj_size
        if proj_size:
            self.weight_ho = self._parameter([hidden_size, proj_size], weight_hh_attr)

    @property
    def state_shape(self) -> Any:
        """The shapes of `h` and `c` for one example."""
        return ((self.proj_size or self.hidden_size,), (self.hidden_size,))

    def _step(self, input_gates: Tensor, states: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        hidden, memory = states
        gates = input_gates + self._state_gates(hidden)
        input_gate, forget_gate, candidate, output_gate = ops.split(gates, 4, axis=-1)
        memory = F.sigmoid(forget_gate) * memory + F.sigmoid(input_gate) * ops.tanh(candidate)
        hidden = F.sigmoid(output_gate) * ops.tanh(memory)
        if self.proj_size:
            hidden = ops.matmul(hidden, self.weight_ho)
        return hidden, (hidden, memory)
