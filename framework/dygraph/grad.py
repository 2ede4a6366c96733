"""`grad`: gradients as results, leaving `.grad` alone."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from framework.calculus.reverse import BackwardSlice
from framework.core.levels import innermost
from framework.core.taped import Taped, tape_of
from framework.core.tensor import Tensor, wrap
from framework.dygraph.backward_pass import BackwardPass, depending_on, refuse_outside_history
from framework.ops.arguments import as_value
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import astype, ones_like, zeros_like
from prim.value import Value

Tensors: TypeAlias = Tensor | Sequence[Tensor]


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensors | set[Tensor] | None = None,
) -> list[Any]:
    """The gradient of the outputs with respect to each input, as a list.

    Each output is weighted by its entry in `grad_outputs`, or by ones. With `create_graph` the
    results can be differentiated in turn. An input that took no part is an error, or None under
    `allow_unused`. Tensors in `no_grad_vars` count as constants. The graph is always kept, whatever
    `retain_graph` says, for as long as the outputs live.
    """
    if not only_inputs:
        raise ValueError(
            "grad: only_inputs=False is not supported; use backward() to fill every .grad."
        )
    ys, xs = tensor_list("grad: outputs", outputs), tensor_list("grad: inputs", inputs)
    values = [x.value for x in xs]
    level = max((x.level for x in values if type(x) is Taped), default=0)
    if any(not on_tape(x, level) and tape_of(x) is not None for x in values):
        raise ValueError(
            "grad: an input is on a tape outside the enclosing transform; use fw.func.grad."
        )
    roots, seeds = seeded_outputs("grad", ys, grad_outputs, level)
    constants = (
        []
        if no_grad_vars is None
        else tensor_list("grad: no_grad_vars", no_grad_vars, allow_empty=True)
    )
    blocked = {value.source for c in constants if on_tape(value := c.value, level)}
    variables = [x for x in values if on_tape(x, level)]
    refuse_outside_history(roots, variables)
    path = BackwardSlice([y.source for y in roots], [x.source for x in variables], blocked)

    used = [on_tape(x, level) and x.source in path.targets for x in values]
    if not allow_unused and not all(used):
        k = used.index(False)
        cause = (
            "has stop_gradient=True"
            if xs[k].stop_gradient
            else "took no part in computing the outputs"
        )
        raise UnusedInputError(
            f"grad: input {k} {cause}. Pass allow_unused=True to get None for it."
        )

    sweep = BackwardPass(roots, path, level, create_graph)
    found = sweep.run(seeds)
    results: list[Tensor | None] = []
    for x, is_used in zip(values, used, strict=True):
        result = found.get(x.source) if is_used else None
        if is_used and result is None:
            result = zeros_like(x)
        if is_used and create_graph and not sweep.deferred:
            result = depending_on(result, roots, level)
        results.append(wrap(result) if is_used else None)
    return results


class UnusedInputError(ValueError):
    """A gradient was asked for with respect to a tensor that the outputs do not depend on."""


def on_tape(value: Value, level: int) -> bool:
    """Whether the tape of that level is the outermost wrapper of `value`."""
    return type(value) is Taped and value.level == level


def tensor_list(what: str, tensors: Any, allow_empty: bool = False) -> list[Tensor]:
    """One tensor or several, as a list."""
    listed = list(tensors) if isinstance(tensors, list | tuple | set) else [tensors]
    for item in listed:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{what} must be a tensor or a list of tensors, but holds a {type(item).__name__}."
            )
    if not listed and not allow_empty:
        raise ValueError(f"{what} is empty.")
    return listed


def seeded_outputs(
    caller: str, outputs: list[Tensor], seeds: Any, level: int
) -> tuple[list[Taped], list[Value]]:
    """The outputs that are on the tape of that level, and a checked seed for each."""
    given = (
        [None] * len(outputs)
        if seeds is None
        else seeds
        if isinstance(seeds, list | tuple)
        else [seeds]
    )
    if len(given) != len(outputs):
        raise ValueError(f"{caller}: there are {len(outputs)} outputs but {len(given)} seeds.")
    roots, checked = [], []
    for k, (output, seed) in enumerate(zip(outputs, given, strict=True)):
        y = output.value
        if seed is not None:
            seed = astype(as_value(seed), y.dtype)
            if seed.ndim != y.ndim or not all(map(may_equal, seed.shape, y.shape)):
                raise ShapeError(
                    f"{caller}: output {k} has shape {list(y.shape)} but its seed has {list(seed.shape)}."
                )
        if on_tape(y, level):
            roots.append(y)
            checked.append(ones_like(y) if seed is None else seed)
        elif level and innermost(y) is not y and y.level > level:
            raise ValueError(
                f"{caller}: output {k} is inside a transform that its inputs are not; use fw.func.grad."
            )
    return roots, checked
