"""A table of a network's layers, their shapes and their parameters."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from framework import ops
from framework.core import tree
from framework.core.tensor import Tensor
from framework.dygraph import no_grad
from framework.nn.containers import Sequential
from framework.nn.layer import Layer
from framework.nn.layers.cells import RNNCellBase
from prim.operand import recording

_HEADINGS = ("Layer", "Input shape", "Output shape", "Parameters")


def summary(
    net: Layer, input_size: Any = None, dtypes: Any = None, input: Any = None
) -> dict[str, int]:
    """Run `net` once in evaluation mode, and print a row for each call of a layer.

    Returns `total_params` and `trainable_params`, in which a shared parameter counts once.

    Args:
        input_size: The shape of the input as a tuple or an `InputSpec`, or a list with one for each
            argument. A size of None or -1 is taken as 1.
        dtypes: The dtype of the inputs or a list of them, by default the network's.
        input: The one argument to call `net` with, in place of `input_size`.
    """
    if input is None and input_size is None:
        raise ValueError("summary needs an input_size or an input.")
    with recording(None), no_grad():
        inputs = [input] if input is not None else _make_inputs(net, input_size, dtypes)
        rows = _record_calls(net, inputs)
        total = _count(net.parameters())
        trainable = _count(x for x in net.parameters() if x.trainable and not x.stop_gradient)
    print(_table(rows))
    print(f"Total params: {total:,}")
    print(f"Trainable params: {trainable:,}")
    print(f"Non-trainable params: {total - trainable:,}")
    return {"total_params": total, "trainable_params": trainable}


def _make_inputs(net: Layer, input_size: Any, dtypes: Any) -> list[Any]:
    def is_shape(nest: Any) -> bool:
        return isinstance(nest, tuple) and all(x is None or hasattr(x, "__index__") for x in nest)

    specs, structure = tree.flatten([input_size] if is_shape(input_size) else input_size, is_shape)
    if not isinstance(dtypes, list | tuple):
        dtypes = [dtypes] * len(specs)
    if len(dtypes) != len(specs):
        raise ValueError(f"summary got {len(specs)} input sizes but {len(dtypes)} dtypes.")
    tensors = []
    for spec, dtype in zip(specs, dtypes, strict=True):
        sizes = [spec] if isinstance(spec, int) else getattr(spec, "shape", spec)
        shape = [1 if size in (None, -1) else size for size in sizes]
        dtype = getattr(spec, "dtype", net._dtype) if dtype is None else dtype
        # Zeros are valid as ids too, and leave the random stream alone.
        tensors.append(ops.zeros(shape, dtype))
    return tensors if structure == tree.LEAF else list(tree.unflatten(structure, tensors))


def _record_calls(net: Layer, inputs: Sequence[Any]) -> list[Sequence[str]]:
    paths = {layer: path for path, layer in net.named_sublayers(include_self=True)}
    rows: list[Sequence[str]] = []

    def record(layer: Layer, inputs: Any, output: Any) -> None:
        name = f"{paths[layer]} ({type(layer).__name__})" if paths[layer] else type(layer).__name__
        rows.append((name, _shapes(inputs), _shapes(output), f"{_count(layer.parameters()):,}"))

    with contextlib.ExitStack() as undo:
        for layer in paths:
            undo.callback(setattr, layer, "training", layer.training)
            # The cell of a recurrent layer would get a row for every step.
            if not isinstance(layer, Sequential | RNNCellBase) or layer is net:
                undo.callback(layer.register_forward_post_hook(record).remove)
        net.eval()
        net(*inputs)
    return rows


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def _shapes(nest: Any) -> str:
    return ", ".join(str(list(x.shape)) for x in tree.flatten(nest)[0] if isinstance(x, Tensor))


def _table(rows: list[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
        for row in (_HEADINGS, rule, *rows, rule)
    ]
    return "\n".join(lines)
