"""`cond`, `while_loop` and `scan`: plain Python where values can be read, and one op where they cannot."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import prim
from framework.control import branch, loops
from framework.control.blocks import Block, Closure, is_opaque
from framework.core import tree
from framework.core.replay import evaluate
from framework.core.taped import tape_of
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_value
from prim.dims import Size, as_size, may_equal
from prim.dtypes import bool_
from prim.errors import DTypeError, ShapeError
from prim.layout import astype, expand_dims, reshaped
from prim.operand import RECORDER
from prim.shapes import Type, element_count, type_of
from prim.value import Value

Branch = Callable[[], Any] | None


def cond(
    pred: Any, true_fn: Branch = None, false_fn: Branch = None, name: str | None = None
) -> Any:
    """`true_fn()` if the one-element `pred` is true, and else `false_fn()`. Only that one runs.

    The two must return the same nesting, shapes and dtypes. They may use and change tensors from outside.
    """
    functions = [
        (lambda: None) if function is None else function for function in (true_fn, false_fn)
    ]
    if not all(map(callable, functions)):
        raise TypeError(
            "cond: the branches must be functions of no arguments, such as `lambda: x + 1`."
        )
    chosen = _truth("cond: pred", pred)
    if not is_opaque(chosen):
        return functions[0 if wrap(chosen) else 1]()
    blocks, structures = [Block("a branch of cond"), Block("a branch of cond")], []
    for block, function in zip(blocks, functions, strict=True):
        with block.tracing():
            values, structure = _flatten(function())
            block.finish(values)
        structures.append(structure)
    _require_alike(
        "cond: the two branches return",
        *((b.results, s) for b, s in zip(blocks, structures, strict=True)),
    )
    closure = Closure(blocks)
    if_true, if_false = map(closure.graph, blocks)
    results = branch.cond(
        chosen, *closure.initial_state, *closure.constants, if_true=if_true, if_false=if_false
    )
    return _unflatten(structure, closure.commit(results))


def case(
    pred_fn_pairs: Sequence[tuple[Any, Branch]], default: Branch = None, name: str | None = None
) -> Any:
    """The result of the first function whose predicate is true, else of `default`, else of the last function."""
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
    """The result of the function at `branch_index`, else of `default`, else of the function with the highest index.

    `branch_fns` is a dict of functions by index, a list of (index, function) pairs, or a list of functions.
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
    """Replace `loop_vars` with `body(*loop_vars)` while `cond(*loop_vars)` is true, and return them as a list.

    The body must keep their nesting, shapes and dtypes. The loop also ends after `max_iterations`,
    which a Program needs in order to differentiate it in reverse mode.
    """
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise TypeError("while_loop: loop_vars must be a list or a tuple of at least one value.")
    if max_iterations is not None and (max_iterations := as_size(max_iterations)) < 0:  # type: ignore[assignment]
        raise ValueError(f"while_loop: max_iterations cannot be negative, but is {max_iterations}.")
    values, structure = _flatten(list(loop_vars))

    def goes_on(values: Sequence[Value]) -> Value:
        return _truth("while_loop: the result of cond", cond(*_variables(structure, values)))

    def step(values: Sequence[Value]) -> list[Value]:
        result = body(*_variables(structure, values))
        is_listed = isinstance(result, list | tuple) and (
            len(loop_vars) > 1 or _flatten([result])[1] != structure
        )
        stepped = _flatten(list(result) if is_listed else [result])
        _require_alike("while_loop: the body takes and returns", (values, structure), stepped)
        return [goes_on(stepped[0]), *stepped[0]]

    carry, remaining = [goes_on(values), *values], max_iterations
    while not is_opaque(carry[0]):
        if remaining == 0 or not wrap(carry[0]):
            return _unflatten(structure, carry[1:])
        carry, remaining = step(carry[1:]), remaining and remaining - 1
    block = Block("the body of while_loop")
    with block.tracing():
        block.finish(step([block.parameter(type_of(x)).value for x in carry][1:]))
    block.refuse_gradients_across_steps(carry, len(carry))
    closure = Closure([block])
    graph, held = closure.graph(block), len(closure.state)

    def flag_first(flag: Value, *others: Value) -> list[Value]:
        results = evaluate(graph, [*others[:held], flag, *others[held:]])
        return [results.pop(held), *results]

    carry[1:1] = closure.initial_state
    return _unflatten(
        structure,
        closure.commit(loops.apply_while(flag_first, carry, closure.constants, remaining)[1:]),
    )


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Carry a value along the first axis of `xs`: `carry, y = f(carry, x)`. Gives the last carry and stacked `y`s.

    All of them may be nested containers. `f` must keep the carry's nesting, shapes and dtypes. Without `xs`,
    give `length`. With `reverse` the steps go from last to first, and each `y` stays at the place of its `x`.
    """
    (carry, of_carry), (stacks, of_slices) = _flatten(init), _flatten(xs)
    steps = _scan_length(stacks, length)

    def step(
        carry: Sequence[Value], slices: Sequence[Value]
    ) -> tuple[list[Value], list[Value], tree.Structure]:
        result = f(_variables(of_carry, carry), _variables(of_slices, slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the function must return a pair (carry, y); y may be None.")
        stepped = _flatten(result[0])
        _require_alike(
            "scan: as its carry the function takes and returns", (carry, of_carry), stepped
        )
        return stepped[0], *_flatten(result[1])

    if RECORDER.get() is None and steps != 0:
        rows = []
        for k in range(steps)[:: -1 if reverse else 1]:
            carry, ys, of_ys = step(carry, [_slice(stack, k) for stack in stacks])
            rows.append((ys, of_ys))
            _require_alike("scan: as y, two steps return", rows[0], rows[-1])
        columns = zip(*(ys for ys, _ in rows[:: -1 if reverse else 1]), strict=True)
        stacked = [prim.concat(*(expand_dims(y, 0) for y in column), axis=0) for column in columns]
        return _unflatten(of_carry, carry), _unflatten(of_ys, stacked)

    block = Block("the body of scan")
    with block.tracing():
        carried = [block.parameter(type_of(x)).value for x in carry]
        carried, ys, of_ys = step(
            carried, [block.parameter(Type(x.shape[1:], x.dtype)).value for x in stacks]
        )
        block.finish([*carried, *ys])
    block.refuse_gradients_across_steps([*carry, *stacks], len(carry))
    closure = Closure([block])
    operands = [*closure.initial_state, *carry, *stacks, *closure.constants]
    counts = {"carried": len(closure.state) + len(carry), "stacked": len(stacks)}
    results = closure.commit(
        loops.scan(*operands, body=closure.graph(block), length=steps, reverse=reverse, **counts)
    )
    return _unflatten(of_carry, results[: len(carry)]), _unflatten(of_ys, results[len(carry) :])


def _scan_length(stacks: Sequence[Value], length: int | None) -> Size:
    if any(stack.ndim == 0 for stack in stacks):
        raise ShapeError("scan: a 0-d tensor in xs has no axis to scan along.")
    lengths = [
        *([] if length is None else [as_size(length)]),
        *(stack.shape[0] for stack in stacks),
    ]
    if not lengths:
        raise ValueError("scan: give xs, or else length.")
    if not all(may_equal(lengths[0], other) for other in lengths) or (
        isinstance(lengths[0], int) and lengths[0] < 0
    ):
        raise ShapeError(
            f"scan: length and the first axes of xs must be one size, but are {lengths}."
        )
    return lengths[0]


def _slice(stack: Value, k: int) -> Value:
    return reshaped(prim.slice_axis(stack, axis=0, start=k, size=1, step=1), stack.shape[1:])


def _truth(what: str, pred: Any) -> Value:
    value = as_value(pred)
    if not may_equal(element_count(value.shape), 1):
        raise ShapeError(
            f"{what} must have one element, but has shape {list(value.shape)}. Reduce it with all or any."
        )
    return astype(reshaped(value, ()), bool_)


def _flatten(nest: Any) -> tuple[list[Value], tree.Structure]:
    leaves, structure = tree.flatten(nest)
    return [as_value(leaf) for leaf in leaves], structure


def _unflatten(structure: tree.Structure, values: Sequence[Value]) -> Any:
    tensors: list[Tensor] = [wrap(value) for value in values]
    return tree.unflatten(structure, tensors)


def _variables(structure: tree.Structure, values: Sequence[Value]) -> Any:
    """What a step is handed. None is a leaf, so each may be assigned to, and none counts as a cause of another."""
    return _unflatten(structure, [x if tape_of(x) is None else prim.identity(x) for x in values])


def _require_alike(what: str, *sides: tuple[Sequence[Value], tree.Structure]) -> None:
    (first, first_structure), (second, second_structure) = sides
    if first_structure != second_structure:
        shown = (
            tree.unflatten(structure, [str(type_of(x)) for x in values])
            for values, structure in sides
        )
        raise TypeError(
            f"{what} values that are nested differently: {' and '.join(map(str, shown))}."
        )
    for k, (a, b) in enumerate(zip(map(type_of, first), map(type_of, second), strict=True)):
        if a.dtype != b.dtype:
            raise DTypeError(f"{what} different dtypes at position {k}: {a} and {b}.")
        if a.shape != b.shape:
            raise ShapeError(f"{what} different shapes at position {k}: {a} and {b}.")
