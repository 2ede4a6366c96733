"""Recurrent layers. Each runs a cell along a sequence in one `scan`."""

import functools
from collections.abc import Callable
from typing import Any

import prim
from framework import ops
from framework.control.functions import scan
from framework.core import tree
from framework.core.placement import moved, place_of
from framework.core.tensor import Tensor, wrap
from framework.nn import functional as F
from framework.nn.containers import LayerList
from framework.nn.functional.arguments import check_choice
from framework.nn.layer import Layer
from framework.nn.layers.cells import GatedCell, GRUCell, LSTMCell, RNNCellBase, SimpleRNNCell
from framework.ops.arguments import TensorLike, as_value
from prim.dims import may_equal
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, expand_dims, move_axis
from prim.value import Value

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BiRNN",
    "GRUCell",
    "LSTMCell",
    "RNNCellBase",
    "SimpleRNN",
    "SimpleRNNCell",
]


class RNN(Layer):
    """Run a cell along [batch, steps, ...], or with `time_major` along [steps, batch, ...].

    With `is_reverse` it goes from the last step to the first; each output stays at its step.
    """

    def __init__(self, cell: Any, is_reverse: bool = False, time_major: bool = False) -> None:
        super().__init__()
        self.cell = cell
        self.is_reverse = is_reverse
        self.time_major = time_major

    def forward(
        self,
        inputs: Any,
        initial_states: Any = None,
        sequence_length: TensorLike = None,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """Return the outputs of all steps, and the last states. The cell also gets `kwargs`.

        An example's states stay as they are at the steps from its `sequence_length` on.
        """
        return _run(
            self.cell,
            inputs,
            initial_states,
            sequence_length,
            self.time_major,
            self.is_reverse,
            kwargs,
        )


class BiRNN(Layer):
    """Run one cell forward and one backward, and join their outputs along the last axis."""

    def __init__(self, cell_fw: Any, cell_bw: Any, time_major: bool = False) -> None:
        super().__init__()
        sizes = [cell.input_size for cell in (cell_fw, cell_bw) if hasattr(cell, "input_size")]
        if len(set(sizes)) > 1:
            raise ValueError(f"BiRNN: the two cells must have one input_size, but have {sizes}.")
        self.cell_fw = cell_fw
        self.cell_bw = cell_bw
        self.time_major = time_major

    def forward(
        self,
        inputs: Any,
        initial_states: Any = None,
        sequence_length: TensorLike = None,
        **kwargs: Any,
    ) -> tuple[Any, tuple[Any, Any]]:
        """Work as `RNN` does. The states are a pair: the forward cell's and the backward one's."""
        if initial_states is None:
            initial_states = (None, None)
        if len(initial_states) != 2:
            raise ValueError("BiRNN: initial_states must be a pair, with the states of each cell.")
        layout = (sequence_length, self.time_major)
        ahead, last_fw = _run(self.cell_fw, inputs, initial_states[0], *layout, False, kwargs)
        back, last_bw = _run(self.cell_bw, inputs, initial_states[1], *layout, True, kwargs)
        return _map(lambda *both: ops.concat(both, -1), ahead, back), (last_fw, last_bw)


def _run(
    cell: Any,
    inputs: Any,
    states: Any,
    lengths: TensorLike,
    time_major: bool,
    reverse: bool,
    kwargs: dict[str, Any],
) -> tuple[Any, Any]:
    def swap_layout(x: Tensor) -> Tensor:
        value = as_value(x)
        if value.ndim < 2:
            raise ShapeError(
                f"A recurrent layer needs axes for batch and time, but got {list(value.shape)}."
            )
        return wrap(value if time_major else move_axis(value, 0, 1))

    inputs = _map(swap_layout, inputs)
    if states is None:
        states = cell.get_initial_states(inputs, batch_dim_idx=1)
    is_valid = None if lengths is None else _valid_steps(lengths, tree.flatten(inputs)[0][0].value)
    take_step = functools.partial(cell, **kwargs)
    if _is_built_in(cell) and not kwargs:
        cell._check_states(states)
        inputs = cell._input_gates(inputs)
        take_step = cell._step
    # The carry is flat, since a cell may take its states as a list and return them as a tuple.
    initial, structure = tree.flatten(states)

    def step(carry: list[Tensor], sliced: tuple[Any, Any]) -> tuple[list[Tensor], Any]:
        nonlocal structure
        x, is_valid = sliced
        outputs, new_states = take_step(x, tree.unflatten(structure, carry))
        updated, structure = tree.flatten(new_states)
        if is_valid is not None and len(updated) == len(carry):  # `scan` reports another count.
            updated = [_where(is_valid, new, old) for new, old in zip(updated, carry, strict=True)]
        return updated, outputs

    last, outputs = scan(step, initial, (inputs, is_valid), reverse=reverse)
    return _map(swap_layout, outputs), tree.unflatten(structure, last)


def _is_built_in(cell: Any) -> bool:
    """Tell whether calling the cell would run `GatedCell.forward` and nothing else."""
    return (
        getattr(getattr(cell, "forward", None), "__func__", None) is GatedCell.forward
        and type(cell).__call__ is Layer.__call__
        and not (cell._forward_pre_hooks or cell._forward_post_hooks)
    )


def _valid_steps(sequence_length: TensorLike, inputs: Value, time_major: bool = True) -> Tensor:
    """Make a mask over the first two axes of `inputs`, which is false for the padding."""
    steps, batch = inputs.shape[:2] if time_major else inputs.shape[1::-1]
    lengths = as_value(sequence_length)
    if lengths.dtype.kind not in "iu":
        raise DTypeError(f"sequence_length must hold integers, not {lengths.dtype}.")
    if lengths.ndim != 1 or not may_equal(lengths.shape[0], batch):
        raise ShapeError(
            f"sequence_length must have one entry for each of the {batch} examples, "
            f"but has shape {list(lengths.shape)}."
        )
    mask = expand_dims(prim.iota(size=steps, dtype=int64), 1) < astype(lengths, int64)
    return wrap(moved(mask if time_major else move_axis(mask, 0, 1), place_of(inputs)))


def _where(mask: Tensor, chosen: Tensor, other: Any) -> Tensor:
    """Do `where` with a mask over the leading axes."""
    return ops.where(expand_dims(mask.value, range(mask.ndim, chosen.ndim)), chosen, other)


def _map(function: Callable[..., Any], *nests: Any) -> Any:
    columns = (tree.flatten(nest)[0] for nest in nests)
    return tree.unflatten(tree.flatten(nests[0])[1], map(function, *columns))


class _Stack(LayerList):
    """Layers of one kind of cell, each of which reads the outputs of the one before."""

    def __init__(
        self,
        make_cell: Callable[..., GatedCell],
        input_size: int,
        hidden_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        dropout: float,
        attrs: tuple[Any, ...],
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        caller = type(self).__name__
        check_choice(f"{caller}: direction", direction, ("forward", "bidirect", "bidirectional"))
        if num_layers < 1:
            raise ValueError(f"{caller}: num_layers must be positive, not {num_layers}.")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{caller}: dropout must be between 0 and 1, but is {dropout}.")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.num_directions = 1 if direction == "forward" else 2
        self.time_major = time_major
        self.dropout = dropout
        self.proj_size = proj_size
        # Paddle also holds each parameter under a flat name, such as `weight_ih_l0_reverse`.
        self._parameter_aliases: dict[str, tuple[GatedCell, str]] = {}
        named = dict(zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), attrs, strict=True))
        options = {f"{name}_attr": attr for name, attr in named.items()}
        aliased = [name for name in named if name.startswith("weight") or named[name] is not False]
        for depth in range(num_layers):
            width = (proj_size or hidden_size) * self.num_directions if depth else input_size
            cells = [make_cell(width, hidden_size, **options) for _ in range(self.num_directions)]
            if self.num_directions == 1:
                self.append(RNN(cells[0], time_major=time_major))
            else:
                self.append(BiRNN(cells[0], cells[1], time_major))
            for cell, suffix in zip(cells, ("", "_reverse"), strict=False):
                self._parameter_aliases |= {
                    f"{name}_l{depth}{suffix}": (cell, name) for name in aliased
                }
        for alias, (cell, name) in self._parameter_aliases.items():
            setattr(self, alias, getattr(cell, name))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_parameter_aliases", ()):
            cell, own_name = self._parameter_aliases[name]
            vars(cell)[own_name] = value

    def __delattr__(self, name: str) -> None:
        if name in self._parameter_aliases:
            raise ValueError(
                f"{type(self).__name__}.{name} is only a second name for a cell's parameter. "
                "Change that one, or apply weight_norm to it, on the cell, such as layer[0].cell."
            )
        super().__delattr__(name)

    def flatten_parameters(self) -> None:
        """Do nothing. Scripts call this to lay the weights out for cuDNN, which is not used."""

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: TensorLike = None
    ) -> tuple[Tensor, Any]:
        """Return the last layer's outputs at every step, and the last states of all layers.

        Args:
            inputs: [batch, steps, input_size], or with `time_major` [steps, batch, input_size].
            initial_states: [layers * directions, batch, size], by default zeros. An LSTM takes
                and returns a pair `(h, c)`.
            sequence_length: The number of steps of each example. The rest are padding.
        """
        value = as_value(inputs)
        if value.ndim != 3:
            raise ShapeError(
                f"{type(self).__name__} takes 3 dimensions, but got shape {list(value.shape)}."
            )
        states = self._by_layer(initial_states, value.shape[1 if self.time_major else 0])
        outputs = wrap(value)
        # With a projection, Paddle leaves the outputs at the padding as `RNN` gives them.
        is_masked = sequence_length is not None and not self.proj_size
        if is_masked:
            is_valid = _valid_steps(sequence_length, value, self.time_major)
            outputs = _where(is_valid, outputs, 0)  # A NaN there must not reach a gradient.
        last: list[Any] = []
        for depth, layer in enumerate(self):
            if depth and self.dropout:
                outputs = F.dropout(outputs, self.dropout, training=self.training)
            outputs, ended = layer(outputs, states[depth], sequence_length)
            last += [ended] if self.num_directions == 1 else ended
        if is_masked:
            outputs = _where(is_valid, outputs, 0)
        return outputs, _map(lambda *rows: ops.stack(rows), *last)

    def _by_layer(self, states: Any, batch: Any) -> list[Any]:
        """Split stacked states into what each `RNN` or `BiRNN` takes."""
        if states is None:
            return [None] * self.num_layers
        count = self.num_layers * self.num_directions
        parts = tree.flatten(states)[0]
        for shape in (list(as_value(part).shape) for part in parts):
            if len(shape) != 3 or not (may_equal(shape[0], count) and may_equal(shape[1], batch)):
                raise ShapeError(
                    f"{type(self).__name__}: an initial state must be [layers * directions, batch, "
                    f"size], here [{count}, {batch}, size], but has shape {shape}."
                )
        rows = [
            parts[0][k] if len(parts) == 1 else tuple(part[k] for part in parts)
            for k in range(count)
        ]
        return rows if self.num_directions == 1 else list(zip(rows[::2], rows[1::2], strict=True))


class SimpleRNN(_Stack):
    """Run layers of `SimpleRNNCell` along a batch of sequences. See `LSTM` for the arguments."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        activation: str = "tanh",
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
    ) -> None:
        cell = functools.partial(SimpleRNNCell, activation=activation)
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(
            cell, input_size, hidden_size, num_layers, direction, time_major, dropout, attrs
        )
        self.activation = activation


class GRU(_Stack):
    """Run layers of `GRUCell` along a batch of sequences. See `LSTM` for the arguments."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(
            GRUCell, input_size, hidden_size, num_layers, direction, time_major, dropout, attrs
        )


class LSTM(_Stack):
    """Run layers of `LSTMCell` along a batch of sequences.

    Args:
        direction: "forward", or "bidirect" for two cells a layer, whose outputs are joined.
        time_major: Whether the steps are the first axis, and not the second.
        dropout: The probability of dropping an element between two layers, in training.
        proj_size: If not 0, the size to which each cell projects its output.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Any = None,
        weight_hh_attr: Any = None,
        bias_ih_attr: Any = None,
        bias_hh_attr: Any = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        cell = functools.partial(LSTMCell, proj_size=proj_size)
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        options = (num_layers, direction, time_major, dropout)
        super().__init__(cell, input_size, hidden_size, *options, attrs, proj_size)
