"""The gradients that `minimize` adds to a static Program."""

from collections.abc import Iterable

from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import RowGradient
from framework.core.taped import Taped
from framework.core.tensor import Tensor
from framework.dygraph.accumulation import backward
from framework.dygraph.row_gradients import lookups_on
from framework.programs.backward import append_backward
from framework.programs.program import Program


def program_gradients(
    program: Program,
    loss: Tensor,
    parameters: Iterable[Tensor] | None,
    no_grad_set: Iterable[Tensor] | None,
) -> dict[Tensor, Tensor | RowGradient]:
    """Do as `append_backward` does, but give a sparse look-up's table a row-sparse gradient."""
    listed = None if parameters is None else list(parameters)
    constants = list(no_grad_set or ())
    value = loss.value if isinstance(loss, Tensor) else None
    if type(value) is not Taped or not lookups_on(BackwardSlice([value.source])):
        return dict(append_backward(loss, listed, constants))

    def resolve(items: Iterable[Tensor | str]) -> dict[Tensor, None]:
        return dict.fromkeys(program.var(item) if isinstance(item, str) else item for item in items)

    excluded = resolve(constants)
    candidates = resolve(program.captured_tensors() if listed is None else listed)
    if not all(tensor.is_leaf for tensor in excluded):
        raise ValueError(
            "minimize: with a sparse look-up, no_grad_set may hold only parameters. "
            "Use detach() instead."
        )
    slots = {p: p.gradient_slot() for p in candidates if not p.stop_gradient and p not in excluded}
    for slot in slots.values():
        slot.gradient = None
    backward(loss)
    return {
        param: slot.gradient
        for param, slot in slots.items()
        if isinstance(slot.gradient, Tensor | RowGradient)
    }
