"""The gradients that `minimize` adds to a static Program."""

from collections.abc import Iterable

from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import RowGradient
from framework.core.taped import Taped
from framework.core.tensor import Tensor
from framework.dygraph.accumulation import backward
from framework.dygraph.row_gradients import lookups_on
from framework.static import Program, append_backward


def program_gradients(
    program: Program,
    loss: Tensor,
    parameters: Iterable[Tensor] | None,
    no_grad_set: Iterable[Tensor] | None,
) -> dict[Tensor, Tensor | RowGradient]:
    """What `append_backward` gives, except that the table of a sparse look-up gets a row-sparse gradient."""
    listed, constants = None if parameters is None else list(parameters), list(no_grad_set or ())
    value = loss.value if isinstance(loss, Tensor) else None
    if type(value) is not Taped or not lookups_on(BackwardSlice([value.source])):
        return dict(append_backward(loss, listed, constants))

    def resolved(items: Iterable[Tensor | str]) -> dict[Tensor, None]:
        return dict.fromkeys(program.var(item) if isinstance(item, str) else item for item in items)

    excluded, candidates = (
        resolved(constants),
        resolved(program.captured_tensors() if listed is None else listed),
    )
    if not all(tensor.is_leaf for tensor in excluded):
        raise ValueError(
            "minimize: with a sparse look-up, no_grad_set may hold only parameters. Use detach() instead."
        )
    slots = {p: p.gradient_slot() for p in candidates if not p.stop_gradient and p not in excluded}
    for slot in slots.values():
        slot.gradient = None
    backward(loss)
    return {
        param: g
        for param, slot in slots.items()
        if isinstance(g := slot.gradient, Tensor | RowGradient)
    }
