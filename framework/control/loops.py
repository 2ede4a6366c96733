"""The ops behind `scan` and `while_loop`. `LoopOp` says how their operands are laid out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framework.calculus.batching import any_example
from framework.calculus.graph_rules import (
    batch_graph,
    example_types,
    split,
    types_of,
    with_batch,
)
from framework.calculus.graph_tangents import (
    Form,
    Forms,
    forms_of,
    jvp_graph,
    pack_streams,
    packed_count,
    unpack_streams,
)
from framework.calculus.streams import Stream
from framework.control.branch import cond, select_examples
from framework.control.graph_op import GraphOp, Prepare, Runner, trace_body
from framework.control.scan_gradient import pull_back_scan
from framework.core.bodies import LoopOp, step_types
from framework.core.device_array import DeviceArray
from framework.core.graph import Graph
from framework.core.placement import Array, stack_arrays, subarray
from framework.core.replay import evaluate
from prim.dims import Size
from prim.errors import ShapeError
from prim.layout import batch_size, expand_dims, move_axis
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value

BodyFunction: TypeAlias = Callable[..., Sequence[Value]]


class Scan(GraphOp, LoopOp):
    """Takes `length` steps, last to first if `reverse`. The body's further results are stacked."""

    takes_masks = True

    def tests_first(self, attrs: Attrs) -> bool:
        return False

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        carry, stacks, constants = split(arrays, attrs["carried"], attrs["stacked"])
        lengths = [len(stack) for stack in stacks]
        if any(length != attrs["length"] for length in lengths):
            raise ShapeError(f"scan: the sequences must have one length, not {lengths}.")
        steps = range(attrs["length"])[:: -1 if attrs["reverse"] else 1]
        step = prepare(attrs["body"])
        if steps and any(type(x) is DeviceArray for x in arrays):
            return _scan_on_device(step, steps, carry, stacks, constants)
        results = [np.empty(shape, dtype) for shape, dtype in self.infer([], attrs)[len(carry) :]]
        for k in steps:
            outputs = step([*carry, *(stack[k, ...] for stack in stacks), *constants])
            carry, slices = split(outputs, len(carry))
            for result, part in zip(results, slices, strict=True):
                result[k] = part
        return [*carry, *results]

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return pull_back_scan(cotangent, operands, wanted, attrs, apply_scan)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        carried = attrs["carried"]
        loop = _jvp_loop(attrs["body"], operands, tangents, carried, attrs["stacked"])
        results = apply_scan(
            loop.step, loop.carry, loop.stacks, loop.constants, attrs["length"], attrs["reverse"]
        )
        y_count = len(loop.out_forms) - carried
        _, d_carry, _, d_ys = split(results, carried, len(loop.carry) - carried, y_count)
        streams = unpack_streams([*d_carry, *d_ys], loop.out_forms)
        return [*streams[:carried], *(y and _with_mask_by_step(y) for y in streams[carried:])]

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        carried = attrs["carried"]
        size = batch_size(operands, batched)
        types = step_types(example_types(operands, batched), carried, attrs["stacked"])
        body, out_batched = _batch_body(attrs["body"], types, batched, size, carried)
        carry, stacks, constants = split(operands, carried, attrs["stacked"])
        # The steps stay along axis 0, so the examples of a stack go to axis 1.
        stacks = [
            move_axis(stack, 0, 1) if is_batched else stack
            for stack, is_batched in zip(stacks, batched[carried:], strict=False)
        ]
        carry = with_batch(carry, batched, out_batched, size)
        results = self(*carry, *stacks, *constants, **{**attrs, "body": body})
        results = [
            move_axis(result, 1, 0) if k >= carried and out_batched[k] else result
            for k, result in enumerate(results)
        ]
        return with_batch(results, out_batched, (True,) * len(results), size)


def _scan_on_device(
    step: Runner, steps: range, carry: Any, stacks: Sequence[Array], constants: Sequence[Array]
) -> list[Array]:
    """Take the steps of a scan on arrays that cannot be written to, and stack the results last."""
    found = {}
    for k in steps:
        outputs = step([*carry, *(subarray(stack, k) for stack in stacks), *constants])
        carry, found[k] = split(outputs, len(carry))
    columns = zip(*(found[k] for k in sorted(found)), strict=True)
    return [*carry, *map(stack_arrays, columns)]


class While(GraphOp, LoopOp):
    """Steps while the first carried value, a bool scalar, is true: at most `limit` times if set."""

    takes_masks = True

    def tests_first(self, attrs: Attrs) -> bool:
        return True

    def execute(self, prepare: Prepare, arrays: list[Array], attrs: Attrs) -> Sequence[Array]:
        carry, constants = split(arrays, attrs["carried"])
        step = prepare(attrs["body"])
        steps = 0
        while carry[0] and steps != attrs["limit"]:
            carry = list(step([*carry, *constants]))
            steps += 1
        return carry

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        """Treat the loop as a scan of `limit` steps, of which the last ones do nothing."""
        if attrs["limit"] is None:
            raise ValueError(
                "while_loop: a reverse-mode gradient keeps every iteration, so it needs a bound "
                "on their number. Pass max_iterations."
            )
        carried = attrs["carried"]
        types = types_of(operands)
        idle = trace_body(lambda *xs: xs[:carried], types)
        body = trace_body(lambda *xs: cond(xs[0], *xs, if_true=attrs["body"], if_false=idle), types)
        scan_attrs = {
            "body": body,
            "carried": carried,
            "stacked": 0,
            "length": attrs["limit"],
            "reverse": False,
        }
        return scan.vjp(cotangent, operands, out, wanted, scan_attrs)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        carried = attrs["carried"]
        loop = _jvp_loop(attrs["body"], operands, tangents, carried, stacked=0)
        results = apply_while(loop.step, loop.carry, loop.constants, attrs["limit"])
        return unpack_streams(results[carried:], loop.out_forms)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        carried = attrs["carried"]
        size = batch_size(operands, batched)
        types = example_types(operands, batched)
        carry, constants = split(operands, carried)
        every_carry = (True,) * carried
        body, out_batched = _batch_body(attrs["body"], types, batched, size, carried)
        if not out_batched[0]:
            carry = with_batch(carry, batched, out_batched, size)
            results = self(*carry, *constants, **{**attrs, "body": body})
            return with_batch(results, out_batched, every_carry, size)

        # The examples end at different steps, so those that have ended keep their values.
        body, _ = _batch_body(
            attrs["body"], types, (*every_carry, *batched[carried:]), size, carried
        )

        def step_unfinished(_: Value, *values: Value) -> list[Value]:
            stepped = select_examples(values[0], evaluate(body, values), values[:carried])
            return [any_example(stepped[0]), *stepped]

        carry = with_batch(carry, batched, every_carry, size)
        results = apply_while(
            step_unfinished, [any_example(carry[0]), *carry], constants, attrs["limit"]
        )
        return results[1:]


scan = Scan("scan")
while_loop = While("while_loop")


def apply_scan(
    step: BodyFunction,
    carry: Sequence[Value],
    stacks: Sequence[Value],
    constants: Sequence[Value],
    length: Size,
    reverse: bool,
) -> Sequence[Value]:
    """Scan with a body that is given as a function of values."""
    operands = [*carry, *stacks, *constants]
    body = trace_body(step, step_types(types_of(operands), len(carry), len(stacks)))
    return scan(
        *operands,
        body=body,
        carried=len(carry),
        stacked=len(stacks),
        length=length,
        reverse=reverse,
    )


def apply_while(
    step: BodyFunction, carry: Sequence[Value], constants: Sequence[Value], limit: int | None
) -> Sequence[Value]:
    """Loop with a body that is given as a function of values."""
    operands = [*carry, *constants]
    body = trace_body(step, types_of(operands))
    return while_loop(*operands, body=body, carried=len(carry), limit=limit)


class _JvpLoop(NamedTuple):
    """A loop in which each group of operands and results is followed by its tangents."""

    step: BodyFunction
    carry: list[Value]
    stacks: list[Value]
    constants: list[Value]
    out_forms: Forms


def _jvp_loop(
    body: Graph,
    operands: Sequence[Value],
    streams: Sequence[Stream | None],
    carried: int,
    stacked: int,
) -> _JvpLoop:
    types = step_types(types_of(operands), carried, stacked)
    y_count = len(body.outputs) - carried
    # The form of a carried stream must hold it at every step.
    carry_forms, stack_forms, constant_forms = split(forms_of(streams), carried, stacked)
    # A stack is passed slice by slice, and so must its mask be.
    stack_forms = tuple(Form.MASKED if form is Form.SWITCHED else form for form in stack_forms)
    while True:
        forms = carry_forms + stack_forms + constant_forms
        pushforward, out_forms = jvp_graph(body, types, forms, carry_forms)
        if out_forms[:carried] == carry_forms:
            break
        carry_forms = out_forms[:carried]

    carry, stacks, constants = split(operands, carried, stacked)
    d_carry, d_stacks, d_constants = split(
        pack_streams(streams, operands, forms), packed_count(carry_forms), packed_count(stack_forms)
    )

    def step(*values: Value) -> list[Value]:
        c, dc, x, dx, k, dk = split(
            values, carried, len(d_carry), stacked, len(d_stacks), len(constants)
        )
        results = evaluate(pushforward, [*c, *x, *k, *dc, *dx, *dk])
        c, y, dc, dy = split(results, carried, y_count, len(d_carry))
        return [*c, *dc, *y, *dy]

    return _JvpLoop(
        step, [*carry, *d_carry], [*stacks, *d_stacks], [*constants, *d_constants], out_forms
    )


def _with_mask_by_step(stack: Stream) -> Stream:
    """Align a stack of 0-d masks with the steps, which lie along axis 0."""
    if stack.live is None:
        return stack
    return Stream(stack.value, expand_dims(stack.live, range(stack.live.ndim, stack.value.ndim)))


def _batch_body(
    body: Graph, types: Sequence[Type], batched: Flags, size: Size, carried: int
) -> tuple[Graph, Flags]:
    """Batch a loop's body, and say which of its results are batched.

    A carried value that is batched at any step is so from the start.
    """
    while True:
        forced = (*batched[:carried], *(False for _ in body.outputs[carried:]))
        batched_body, out_batched = batch_graph(body, types, batched, size, forced)
        if out_batched[:carried] == batched[:carried]:
            return batched_body, out_batched
        batched = (*out_batched[:carried], *batched[carried:])
