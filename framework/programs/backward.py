"""Gradients as parts of a Program."""

from collections.abc import Collection, Sequence
from typing import Any

from framework.core.tensor import Tensor
from framework.dygraph.grad import Tensors, grad, tensor_list
from framework.programs.mode import static_program
from framework.programs.program import Program


def gradients(
    targets: Tensors,
    inputs: Tensors,
    target_gradients: Tensor | Sequence[Tensor | None] | None = None,
    no_grad_set: Collection[Tensor | str] | None = None,
) -> list[Any]:
    """Add the gradients of the sum of `targets` to the Program. They can be differentiated again.

    Args:
        targets: A tensor of the Program, or a sequence of them.
        inputs: The same, with `stop_gradient=False` from before they were used. After
            `install_as_paddle()`, the flag counts as it is now.
        target_gradients: A weight for each target, of its shape. None stands for ones.
        no_grad_set: Tensors, or their names, that count as constants.

    Returns:
        A list with a gradient for each input, or None for one that took no part.

    Example:
        >>> program = fw.static.Program()
        >>> with fw.static.program_guard(program):
        ...     x = fw.static.data("x", [None])
        ...     x.stop_gradient = False
        ...     slopes = fw.static.gradients(x**3, x)
        >>> fw.static.Executor().run(program, {"x": [1.0, 2.0]}, slopes)[0].tolist()
        [3.0, 12.0]
    """
    constants = _tensors(static_program(), "gradients: no_grad_set", no_grad_set)
    return grad(
        targets,
        inputs,
        target_gradients,
        create_graph=True,
        allow_unused=True,
        no_grad_vars=constants,
    )


def append_backward(
    loss: Tensor,
    parameter_list: Collection[Tensor | str] | None = None,
    no_grad_set: Collection[Tensor | str] | None = None,
) -> list[tuple[Tensor, Tensor]]:
    """Add a backward pass to the Program, and return (parameter, gradient) pairs.

    There is one for each trainable parameter that `loss` depends on, or each such one in
    `parameter_list`. Tensors or names in `no_grad_set` count as constants.
    """
    program = static_program()
    if program is None:
        raise RuntimeError(
            "append_backward: no Program is being built. In eager code, call loss.backward()."
        )
    if not isinstance(loss, Tensor):
        raise TypeError(f"append_backward: the loss must be a tensor, not a {type(loss).__name__}.")
    listed = program.captured_tensors() if parameter_list is None else parameter_list
    constants = _tensors(program, "append_backward: no_grad_set", no_grad_set)
    excluded = set(constants)
    candidates = dict.fromkeys(_tensors(program, "append_backward: parameter_list", listed))
    parameters = [p for p in candidates if not p.stop_gradient and p not in excluded]
    if not parameters:
        return []
    if any(parameter.gradient_slot().after_backward for parameter in parameters):
        raise RuntimeError(
            "append_backward: DataParallel averages only in backward(); "
            "compile that with to_static."
        )
    start = len(program.nodes)
    found = grad(loss, parameters, allow_unused=True, no_grad_vars=constants)
    program.mark_backward(out for node in program.nodes[start:] for out in node.outputs)
    return [(parameter, g) for parameter, g in zip(parameters, found, strict=True) if g is not None]


def _tensors(program: Program | None, what: str, items: Any) -> list[Tensor]:
    if items is None:
        return []
    listed = [items] if isinstance(items, Tensor | str) else items
    resolved = [program.var(item) if program and isinstance(item, str) else item for item in listed]
    return tensor_list(what, resolved, allow_empty=True)
