"""`cond`, `while_loop` and `scan`: plain Python where values can be read, and else one op."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import prim
from framework.control import branch, loops
from framework.control.blocks import Block, Closure, is_opaque
from framework.core import tree
from framework.core.replay import evaluate
from framework.core.taped import tape_of
from framework.core.tensor import wrap
from framework.ops.arguments import as_argument, as_value
from prim.dims import Size, as_size, may_equal
from prim.dtypes import bool_
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, expand_dims, reshaped
from prim.operand import RECORDER
from prim.shapes import Type, element_count, type_of
from prim.value import Value

Branch: TypeAlias = Callable[[], Any] | None


class _Flat(NamedTuple):
    """The values in a nest of containers, and its structure."""

    values: Sequence[Value]
    structure: tree.Structure


def cond(
    pred: Any, true_fn: Branch = None, false_fn: Branch = None, name: str | None = None
) -> Any:
    """Return `true_fn()` if the one-element `pred` is true, and else `false_fn()`.

    Only that one runs. The two must return the same nesting, shapes and dtypes. They may use and
    change tensors from outside.
    """
    functions = [(lambda: None) if fn is None else fn for fn in (true_fn, false_fn)]
    if not all(map(callable, functions)):
        raise TypeError(
            "cond: the branches must be functions of no arguments, such as `lambda: x + 1`."
        )
    predicate = _as_predicate("cond: pred", pred)
    if not is_opaque(predicate):
        return functions[0 if wrap(predicate) else 1]()

    blocks = [Block("a branch of cond") for _ in functions]
    returned = []
    for block, function in zip(blocks, functions, strict=True):
        with block.tracing():
            returned.append(_flatten(function()))
            block.finish(returned[-1].values)
    _require_same_types("cond: the two branches return", *returned)
    closure = Closure(blocks)
    if_true, if_false = map(closure.graph, blocks)
    results = branch.cond(
        predicate, *closure.initial_state, *closure.constants, if_true=if_true, if_false=if_false
    )
    return _unflatten(returned[-1].structure, closure.commit(results))


def case(
    pred_fn_pairs: Sequence[tuple[Any, Branch]], default: Branch = None, name: str | None = None
) -> Any:
    """Call the first function whose predicate is true.

    If none is, call `default`, or without one the last function.
    """
    if not pred_fn_pairs:
        raise ValueError("case: there must be at least one (predicate, function) pair.")
    pairs = list(pred_fn_pairs)
    chain: Any = pairs.pop()[1] if default is None else default
    for pred, function in reversed(pairs):
        chain = partial(cond, pred, function, chain)
    return chain()


def switch_case(
    branch_index: Any, branch_fns: Any, default: Branch = None, name: str | None = None
) -> Any:
    """Call the function at `branch_index`.

    If there is none, call `default`, or without one the function with the highest index.
    `branch_fns` is a dict of functions by index, a list of (index, function) pairs, or a list of
    functions.
    """
    listed = branch_fns.items() if isinstance(branch_fns, Mapping) else branch_fns
    functions = dict((k, item) if callable(item) else item for k, item in enumerate(listed))
    if len(functions) != len(listed):
        raise ValueError("switch_case: two branches have the same index.")
    return case([(branch_index == k, functions[k]) for k in sorted(functions)], default)


def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Sequence[Any],
    is_test: bool = False,
    name: str | None = None,
    *,
    max_iterations: int | None = None,
) -> list[Any]:
    """Replace `loop_vars` with `body(*loop_vars)` while `cond(*loop_vars)` is true.

    Returns their last values, as a list. The body must keep their nesting, shapes and dtypes. The
    loop also ends after `max_iterations`, which a Program needs to differentiate it in reverse.
    """
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise TypeError("while_loop: loop_vars must be a list or a tuple of at least one value.")
    remaining: Any = None if max_iterations is None else as_size(max_iterations)
    if remaining is not None and remaining < 0:
        raise ValueError(f"while_loop: max_iterations cannot be negative, but is {remaining}.")
    initial, structure = _flatten(list(loop_vars))

    def with_predicate(values: Sequence[Value]) -> list[Value]:
        goes_on = cond(*_as_variables(structure, values))
        return [_as_predicate("while_loop: the result of cond", goes_on), *values]

    def step(carry: Sequence[Value]) -> list[Value]:
        before = _Flat(carry[1:], structure)
        result = body(*_as_variables(structure, before.values))
        # A body of one variable may return it bare, even if that variable is itself a list.
        is_listed = isinstance(result, list | tuple) and (
            len(loop_vars) > 1 or _flatten([result]).structure != structure
        )
        after = _flatten(list(result) if is_listed else [result])
        _require_same_types("while_loop: the body takes and returns", before, after)
        return with_predicate(after.values)

    carry = with_predicate(initial)
    while not is_opaque(carry[0]):
        if remaining == 0 or not wrap(carry[0]):
            return _unflatten(structure, carry[1:])
        carry = step(carry)
        if remaining is not None:
            remaining -= 1
    return _unflatten(structure, _trace_while(step, carry, remaining))


def _trace_while(
    step: Callable[[Sequence[Value]], list[Value]], carry: Sequence[Value], limit: int | None
) -> Sequence[Value]:
    """Run the rest of a loop as one op. Its predicate leads `carry`, and is not returned."""
    block = Block("the body of while_loop")
    with block.tracing():
        block.finish(step([block.parameter(type_of(x)).value for x in carry]))
    block.refuse_gradients_across_steps(carry, len(carry))
    closure = Closure([block])
    graph = closure.graph(block)
    state_count = len(closure.state)

    # The op wants the predicate first, where a closure's graph has the state.
    def body(predicate: Value, *others: Value) -> list[Value]:
        results = evaluate(graph, [*others[:state_count], predicate, *others[state_count:]])
        return [results.pop(state_count), *results]

    carry = [carry[0], *closure.initial_state, *carry[1:]]
    return closure.commit(loops.apply_while(body, carry, closure.constants, limit)[1:])


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Carry a value along the first axis of `xs`, by `carry, y = f(carry, x)`.

    In a compiled function this is one loop, however many steps it takes.

    Args:
        f: One step. It must keep the carry's nesting, shapes and dtypes. Its `y` may be None.
        init: The first carry: a tensor, or a tree of them.
        xs: A tensor, or a tree of them, with a slice for each step.
        length: The number of steps, needed only without `xs`.
        reverse: Whether the steps go from last to first. Each `y` stays at the place of its `x`.

    Returns:
        The last carry, and the `y` of all the steps, stacked.

    Example:
        >>> def add(total, x):
        ...     return total + x, total + x
        >>> total, running = fw.func.scan(add, 0.0, fw.to_tensor([1.0, 2.0, 3.0]))
        >>> running.tolist()
        [1.0, 3.0, 6.0]
    """
    carry, carry_structure = _flatten(init)
    stacks, x_structure = _flatten(xs)
    steps = _scan_length(stacks, length)

    def step(carry: Sequence[Value], slices: Sequence[Value]) -> tuple[Sequence[Value], _Flat]:
        result = f(_as_variables(carry_structure, carry), _as_variables(x_structure, slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the function must return a pair (carry, y); y may be None.")
        after = _flatten(result[0])
        _require_same_types(
            "scan: as its carry the function takes and returns",
            _Flat(carry, carry_structure),
            after,
        )
        return after.values, _flatten(result[1])

    if RECORDER.get() is None and steps != 0:
        order = slice(None, None, -1 if reverse else 1)
        rows = []
        unstacked = [_rows(stack) for stack in stacks]
        for k in range(steps)[order]:
            carry, y = step(carry, [slices[k] for slices in unstacked])
            rows.append(y)
            _require_same_types("scan: as y, two steps return", rows[0], y)
        columns = zip(*(row.values for row in rows[order]), strict=True)
        ys = [prim.concat(*(expand_dims(x, 0) for x in column), axis=0) for column in columns]
        return _unflatten(carry_structure, carry), _unflatten(y.structure, ys)

    block = Block("the body of scan")
    with block.tracing():
        before = [block.parameter(type_of(x)).value for x in carry]
        slices = [block.parameter(Type(x.shape[1:], x.dtype)).value for x in stacks]
        after, y = step(before, slices)
        block.finish([*after, *y.values])
    block.refuse_gradients_across_steps([*carry, *stacks], len(carry))
    closure = Closure([block])
    outputs = loops.scan(
        *closure.initial_state,
        *carry,
        *stacks,
        *closure.constants,
        body=closure.graph(block),
        length=steps,
        reverse=reverse,
        carried=len(closure.state) + len(carry),
        stacked=len(stacks),
    )
    results = closure.commit(outputs)
    last_carry = _unflatten(carry_structure, results[: len(carry)])
    return last_carry, _unflatten(y.structure, results[len(carry) :])


def _scan_length(stacks: Sequence[Value], length: int | None) -> Size:
    if any(stack.ndim == 0 for stack in stacks):
        raise ShapeError("scan: a 0-d tensor in xs has no axis to scan along.")
    lengths = [] if length is None else [as_size(length)]
    lengths += [stack.shape[0] for stack in stacks]
    if not lengths:
        raise ValueError("scan: give xs, or else length.")
    steps = lengths[0]
    is_negative = isinstance(steps, int) and steps < 0
    if is_negative or not all(may_equal(steps, other) for other in lengths):
        raise ShapeError(
            f"scan: length and the first axes of xs must be one size, but are {lengths}."
        )
    return steps


def _rows(stack: Value) -> list[Value]:
    """Cut a stack into its rows, in eighths of eighths.

    A slice's gradient is as large as its source, so rows cut from the whole would make the backward
    pass quadratic in the length.
    """
    length = stack.shape[0]
    if length == 1:
        return [reshaped(stack, stack.shape[1:])]
    size = -(-length // 8)
    pieces = (
        prim.slice_axis(stack, axis=0, start=start, size=min(size, length - start), step=1)
        for start in range(0, length, size)
    )
    return [row for piece in pieces for row in _rows(piece)]


def _as_predicate(what: str, pred: Any) -> Value:
    value = as_value(pred)
    if not may_equal(element_count(value.shape), 1):
        raise ShapeError(
            f"{what} must have one element, but has shape {list(value.shape)}. "
            "Reduce it with all or any."
        )
    return astype(reshaped(value, ()), bool_)


def _flatten(nest: Any) -> _Flat:
    leaves, structure = tree.flatten(nest)
    return _Flat(list(map(as_argument, leaves)), structure)


def _unflatten(structure: tree.Structure, values: Sequence[Value]) -> Any:
    return tree.unflatten(structure, [wrap(value) for value in values])


def _as_variables(structure: tree.Structure, values: Sequence[Value]) -> Any:
    """Make the tensors that a step is handed.

    They are no leaves, so each may be assigned to, and none counts as computed from another.
    """
    return _unflatten(structure, [x if tape_of(x) is None else prim.identity(x) for x in values])


def _require_same_types(what: str, first: _Flat, second: _Flat) -> None:
    if first.structure != second.structure:
        shown = [
            tree.unflatten(structure, [str(type_of(x)) for x in values])
            for values, structure in (first, second)
        ]
        raise TypeError(f"{what} values that are nested differently: {shown[0]} and {shown[1]}.")
    pairs = zip(map(type_of, first.values), map(type_of, second.values), strict=True)
    for k, (a, b) in enumerate(pairs):
        if a.dtype != b.dtype:
            raise DTypeError(f"{what} different dtypes at position {k}: {a} and {b}.")
        if a.shape != b.shape:
            raise ShapeError(f"{what} different shapes at position {k}: {a} and {b}.")
