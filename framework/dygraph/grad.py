"""`grad`: gradients as results, leaving `.grad` alone."""

from collections.abc import Container, Sequence
from operator import attrgetter
from typing import Any, TypeAlias, TypeGuard

from framework.core import tree
from framework.core.cuda_driver import DEVICES
from framework.core.levels import Wrapper
from framework.core.node import Source
from framework.core.placement import zeros_beside
from framework.core.taped import Taped, tape_of
from framework.core.tensor import Tensor, place_of_tensors, wrap
from framework.core.tree_node import TreeNode
from framework.dygraph.backward_pass import BackwardPass, depending_on, refuse_outside_history
from framework.dygraph.deferred_pass import defer_pass
from framework.dygraph.eager_tape import blocked_slice
from framework.ops.arguments import value_like
from prim.errors import ShapeError
from prim.layout import reshaped
from prim.operand import RECORDER
from prim.shapes import same_shape
from prim.value import Value

Tensors: TypeAlias = Tensor | Sequence[Tensor]

_source = attrgetter("source")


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
    """Compute the gradient of the outputs with respect to each input. `.grad` is left alone.

    Args:
        outputs: A tensor, or a sequence of them. What is differentiated is the sum of all their
            elements, each weighted by its seed.
        inputs: A tensor, or a sequence of them, with `stop_gradient=False`.
        grad_outputs: A seed for each output, of its shape. None stands for ones.
        retain_graph: Ignored. The graph is kept for as long as the outputs live.
        create_graph: Whether the results can be differentiated in turn.
        only_inputs: Must be true.
        allow_unused: Whether an input that took no part gives None rather than a `ValueError`.
        no_grad_vars: Tensors that count as constants.

    Returns:
        A list with a gradient for each input, of that input's shape.

    Example:
        >>> x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
        >>> (slope,) = fw.grad(x**3, x, create_graph=True)
        >>> (curvature,) = fw.grad(slope, x)
        >>> slope.tolist(), curvature.tolist()
        ([3.0, 12.0], [6.0, 12.0])
    """
    if not only_inputs:
        raise ValueError(
            "grad: only_inputs=False is not supported; use backward() to fill every .grad."
        )
    ys = tensor_list("grad: outputs", outputs)
    xs = tensor_list("grad: inputs", inputs)
    if any(isinstance(x, TreeNode) for x in xs):
        # A sparse tensor's one leaf is its values, and its gradient has its pattern.
        options = (retain_graph, create_graph, only_inputs, allow_unused, no_grad_vars)
        gradients = grad(ys, tree.flatten(xs)[0], grad_outputs, *options)
        return [
            g if g is None else tree.unflatten(tree.flatten(x)[1], [g])
            for x, g in zip(xs, gradients, strict=True)
        ]
    level, variables = _variables(xs)
    roots, seeds = seeded_outputs("grad", ys, grad_outputs, level)
    blocked = set()
    if no_grad_vars is not None:
        constants = tensor_list("grad: no_grad_vars", no_grad_vars, allow_empty=True)
        blocked = {x.source for tensor in constants if on_tape(x := tensor.value, level)}
    if RECORDER.get() is not None:
        refuse_outside_history(roots, list(variables.values()))
    targets = list(map(_source, variables.values()))
    found = None if blocked else defer_pass(roots, seeds, targets, create_graph)
    is_one_node = found is not None
    if found is None:
        path = blocked_slice([y.source for y in roots], targets, blocked)
        used = _used_inputs(xs, variables, path.targets, allow_unused)
        backward_pass = BackwardPass(roots, path, level, create_graph)
        found = backward_pass.run(seeds)
        if allow_unused and (withheld := backward_pass.withheld(found)):
            used = {k: x for k, x in used.items() if x.source not in withheld}
        is_one_node = backward_pass.deferred
    else:
        used = _used_inputs(xs, variables, found, allow_unused)

    results: list[Tensor | None] = [None] * len(xs)
    for k, x in used.items():
        gradient = found.get(x.source)
        if gradient is None:
            gradient = zeros_beside(x)
        if create_graph and not is_one_node:
            gradient = depending_on(gradient, roots, level)
        results[k] = wrap(gradient)
    return results


def _variables(xs: list[Tensor]) -> tuple[int, dict[int, Taped]]:
    """Return the level of the inputs' tape, and those that are on it by their positions."""
    level = 0
    variables: dict[int, Taped] = {}
    for k, tensor in enumerate(xs):
        x = tensor.value
        if type(x) is Taped and (not variables or x.level == level):
            variables[k] = x
            level = x.level
        elif tape_of(x) is not None:
            raise ValueError(
                "grad: an input is on a tape outside the enclosing transform; use fw.func.grad."
            )
    return level, variables


class UnusedInputError(ValueError):
    """A gradient was asked for with respect to a tensor that the outputs do not depend on."""


def _used_inputs(
    xs: list[Tensor], variables: dict[int, Taped], reached: Container[Source], allow_unused: bool
) -> dict[int, Taped]:
    """Keep the variables that the outputs depend on, by their positions among the inputs."""
    used = {k: x for k, x in variables.items() if x.source in reached}
    if not allow_unused and len(used) < len(xs):
        k = next(k for k in range(len(xs)) if k not in used)
        raise _unused_input(k, xs[k])
    return used


def _unused_input(position: int, x: Tensor) -> UnusedInputError:
    cause = "took no part in computing the outputs. Give the tensor that they were computed from"
    if x.stop_gradient:
        cause = "has stop_gradient=True. Set that to False before you compute the outputs"
    return UnusedInputError(
        f"grad: input {position} {cause}, or pass allow_unused=True to get None for it."
    )


def on_tape(value: Value, level: int) -> TypeGuard[Taped]:
    """Tell whether the tape of that level is the outermost wrapper of `value`."""
    return type(value) is Taped and value.level == level


def tensor_list(what: str, tensors: Any, allow_empty: bool = False) -> list[Tensor]:
    """Make a list of one tensor or several. `what` names the argument in errors."""
    if isinstance(tensors, Tensor):
        return [tensors]
    listed = list(tensors) if isinstance(tensors, (list, tuple, set)) else [tensors]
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
) -> tuple[list[Taped], list[Value | None]]:
    """Return the outputs that are on the tape of `level`, and a checked seed or None for each."""
    if seeds is None:
        seeds = [None] * len(outputs)
    given = seeds if isinstance(seeds, (list, tuple)) else [seeds]
    if len(given) != len(outputs):
        raise ValueError(f"{caller}: there are {len(outputs)} outputs but {len(given)} seeds.")
    roots = []
    checked = []
    for k, output in enumerate(outputs):
        y = output.value
        seed = given[k]
        if seed is not None:
            if DEVICES:
                place_of_tensors(caller, (output, seed))
            seed = value_like(seed, y)
            if {seed.shape, y.shape} == {(), (1,)}:
                seed = reshaped(seed, y.shape)
            if not same_shape(seed.shape, y.shape):
                raise ShapeError(
                    f"{caller}: output {k} has shape {list(y.shape)} "
                    f"but its seed has {list(seed.shape)}."
                )
        if on_tape(y, level):
            roots.append(y)
            checked.append(seed)
        elif level and isinstance(y, Wrapper) and y.level > level:
            raise ValueError(
                f"{caller}: output {k} is inside a transform that its inputs are not; "
                "use fw.func.grad."
            )
    return roots, checked
