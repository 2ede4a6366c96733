"""The ops behind `scan` and `while_loop`.

Both take the `carried` values first, and `body` gives their next values first. A scan's `stacked`
operands come next, and the body sees one slice of each. The remaining operands never change.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

import prim
from framework.calculus.graph_rules import (
    batch_graph,
    either,
    example_types,
    given,
    has_masks,
    jvp_graph,
    makes_masks,
    packed,
    present,
    spread,
    types_of,
    unpacked,
    vjp_graph,
)
from framework.calculus.reverse import BackwardSlice
from framework.control.branch import by_example, cond
from framework.control.graph_op import GraphOp, Runner
from framework.core.bodies import Body
from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import astype, batch_size, broadcast, move_axis, zeros_like
from prim.op import Flags
from prim.operand import Attrs
from prim.shapes import Type
from prim.value import Value


class Scan(GraphOp):
    """`length` steps, last to first if `reverse`. The body's further results are stacked."""

    takes_masks = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        carry, slices = _split(types_of(attrs["body"].outputs), attrs["carried"])
        return (*carry, *(Type((attrs["length"], *y.shape), y.dtype) for y in slices))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("body", attrs["body"], _step_types(types, attrs["carried"], attrs["stacked"]))]

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        carry, stacks, constants = _split(arrays, attrs["carried"], attrs["stacked"])
        if any(len(stack) != attrs["length"] for stack in stacks):
            raise ShapeError(
                f"scan: the sequences must have one length, not {[len(stack) for stack in stacks]}."
            )
        results = [np.empty(*known) for known in self.infer([], attrs)[len(carry) :]]
        step = prepare(attrs["body"])
        for k in range(attrs["length"])[:: -1 if attrs["reverse"] else 1]:
            carry, slices = _split(
                step([*carry, *(stack[k, ...] for stack in stacks), *constants]), len(carry)
            )
            for result, part in zip(results, slices, strict=True):
                result[k] = part
        return [*carry, *results]

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        """Run again to stack what each step began with, then pull back through the steps in the other direction."""
        body, n, m = attrs["body"], attrs["carried"], attrs["stacked"]
        types = _step_types(types_of(operands), n, m)
        remembering = prune(
            trace(lambda *xs: [*evaluate(body, xs)[:n], *xs[:n]], types), keep_effects=False
        )
        history = self(*operands, **{**attrs, "body": remembering})[n:]

        live = _live_carries(body, present(cotangent), n)
        _, wanted_stacks, wanted_constants = _split(wanted, n, m)
        seeded, asked = (*live, *present(cotangent[n:])), (*live, *wanted[n:])
        masked = (
            has_masks(cotangent)
            or live != present(cotangent[:n])
            or makes_masks(body, seeded, asked)
        )
        pulled = vjp_graph(body, types, seeded, asked, masked)
        seeds = packed(compress(cotangent, live), compress(operands, live), masked)
        totals = packed(
            [None] * sum(wanted_constants), compress(operands[n + m :], wanted_constants), masked
        )
        of_stacked = packed(given(cotangent[n:]), given(cotangent[n:]), masked)

        def step_back(*values: Value) -> list[Value]:
            of_carry, sums, inputs, of_ys, constants = _split(
                values, len(seeds), len(totals), n + m, len(of_stacked)
            )
            found = evaluate(pulled, [*inputs, *constants, *of_carry, *of_ys])
            of_carry, of_xs, terms = _split(
                found, len(seeds), len(found) - len(seeds) - len(totals)
            )
            sums = [
                a | b if a.dtype.kind == "b" else a + b for a, b in zip(sums, terms, strict=True)
            ]
            return [*of_carry, *sums, *of_xs]

        stacks, backwards = [*history, *operands[n : n + m], *of_stacked], not attrs["reverse"]
        results = apply_scan(
            step_back, [*seeds, *totals], stacks, operands[n + m :], attrs["length"], backwards
        )
        of_carry, of_constants, of_stacks = _split(
            unpacked(results, masked), sum(live), sum(wanted_constants)
        )
        return [
            *spread(of_carry, live),
            *spread(of_stacks, wanted_stacks),
            *spread(of_constants, wanted_constants),
        ]

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        n, m = attrs["carried"], attrs["stacked"]
        step, groups, moved = _with_tangents(attrs["body"], operands, tangents, n, m)
        results = apply_scan(step, *groups, attrs["length"], attrs["reverse"])
        _, of_carry, _, of_stacks = _split(results, n, sum(moved[:n]), len(moved) - n)
        return spread([*of_carry, *of_stacks], moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        n, m, size = attrs["carried"], attrs["stacked"], batch_size(operands, batched)
        body, varies = _over_examples(
            attrs["body"], _step_types(example_types(operands, batched), n, m), batched, size, n
        )
        stacks = [
            move_axis(x, 0, 1) if flag else x
            for x, flag in zip(operands[n : n + m], batched[n:], strict=False)
        ]
        carry = _widened(operands[:n], batched, varies, size)
        results = self(*carry, *stacks, *operands[n + m :], **{**attrs, "body": body})
        results = [move_axis(y, 1, 0) if k >= n and varies[k] else y for k, y in enumerate(results)]
        return _widened(results, varies, (True,) * len(results), size)


class While(GraphOp):
    """Steps while the first carried value, a bool scalar, is true, and at most `limit` times if that is set."""

    takes_masks = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(types_of(attrs["body"].outputs))

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        return [Body("body", attrs["body"], types)]

    def execute(
        self, prepare: Callable[[Graph], Runner], arrays: list[np.ndarray], attrs: Attrs
    ) -> Sequence[Value]:
        carry, constants = _split(arrays, attrs["carried"])
        step, steps = prepare(attrs["body"]), 0
        while carry[0] and steps != attrs["limit"]:
            carry, steps = list(step([*carry, *constants])), steps + 1
        return carry

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        """The loop is a scan of `limit` steps, of which the last ones do nothing."""
        n, types = attrs["carried"], types_of(operands)
        if attrs["limit"] is None:
            raise ValueError(
                "while_loop: a reverse-mode gradient keeps every iteration, so it needs a bound on their number. "
                "Pass max_iterations."
            )
        idle = trace(lambda *xs: xs[:n], types)
        body = trace(lambda *xs: cond(xs[0], *xs, if_true=attrs["body"], if_false=idle), types)
        bounded = {
            "body": body,
            "carried": n,
            "stacked": 0,
            "length": attrs["limit"],
            "reverse": False,
        }
        return scan.vjp(cotangent, operands, out, wanted, bounded)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        n = attrs["carried"]
        step, (carry, _, constants), moved = _with_tangents(attrs["body"], operands, tangents, n, 0)
        return spread(apply_while(step, carry, constants, attrs["limit"])[n:], moved)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        n, size, types = (
            attrs["carried"],
            batch_size(operands, batched),
            example_types(operands, batched),
        )
        every = (True,) * n
        body, varies = _over_examples(attrs["body"], types, batched, size, n)
        if not varies[0]:
            results = self(
                *_widened(operands[:n], batched, varies, size),
                *operands[n:],
                **{**attrs, "body": body},
            )
            return _widened(results, varies, every, size)
        body, _ = _over_examples(attrs["body"], types, (*every, *batched[n:]), size, n)

        def step_unfinished(_: Value, *values: Value) -> list[Value]:
            stepped = by_example(values[0], evaluate(body, values), values[:n])
            return [_any(stepped[0]), *stepped]

        carry = _widened(operands[:n], batched, every, size)
        return apply_while(step_unfinished, [_any(carry[0]), *carry], operands[n:], attrs["limit"])[
            1:
        ]


scan, while_loop = Scan("scan"), While("while_loop")
Step = Callable[..., Sequence[Value]]


def apply_scan(
    step: Step,
    carry: Sequence[Value],
    stacks: Sequence[Value],
    constants: Sequence[Value],
    length: Size,
    reverse: bool,
) -> Sequence[Value]:
    """Scan with a body that is given as a function of values."""
    operands, n, m = [*carry, *stacks, *constants], len(carry), len(stacks)
    body = trace(step, _step_types(types_of(operands), n, m))
    return scan(*operands, body=body, carried=n, stacked=m, length=length, reverse=reverse)


def apply_while(
    step: Step, carry: Sequence[Value], constants: Sequence[Value], limit: int | None
) -> Sequence[Value]:
    """Loop with a body that is given as a function of values."""
    operands = [*carry, *constants]
    return while_loop(
        *operands, body=trace(step, types_of(operands)), carried=len(carry), limit=limit
    )


def _split(items: Sequence[Any], *counts: int) -> list[Any]:
    """Consecutive groups of these sizes, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(items[start : start + count])
        start += count
    return [*groups, items[start:]]


def _step_types(types: Sequence[Type], n: int, m: int) -> list[Type]:
    return [Type(t.shape[1:], t.dtype) if n <= k < n + m else t for k, t in enumerate(types)]


def _live_carries(body: Graph, seeded: Flags, n: int) -> Flags:
    """The carried values that get a cotangent at some step. The others must not even get zeros: 0 * inf is NaN."""
    live = seeded[:n]
    while True:
        roots = [y.source for y in compress(body.outputs, (*live, *seeded[n:]))]
        reached = BackwardSlice(roots, [x.source for x in body.inputs[:n]]).targets
        if (grown := either(live, tuple(x.source in reached for x in body.inputs[:n]))) == live:
            return live
        live = grown


def _with_tangents(
    body: Graph, operands: Sequence[Value], tangents: Sequence[Value], n: int, m: int
) -> tuple[Step, tuple[list[Value], list[Value], list[Value]], Flags]:
    """A body and its three groups of operands, each group followed by its tangents, and which results have one."""
    types, moving = _step_types(types_of(operands), n, m), present(tangents)
    while True:
        pushed, moved = jvp_graph(
            body, types, moving, (*moving[:n], *(False for _ in body.outputs[n:]))
        )
        if moved[:n] == moving[:n]:
            break
        moving = (*moved[:n], *moving[n:])
    filled = [
        zeros_like(x) if t is None and flag else t
        for x, t, flag in zip(operands, tangents, moving, strict=True)
    ]
    carry, stacks, constants = (
        [*xs, *given(ts)]
        for xs, ts in zip(_split(operands, n, m), _split(filled, n, m), strict=True)
    )

    def step(*values: Value) -> list[Value]:
        c, dc, x, dx, k, dk = _split(
            values, n, len(carry) - n, m, len(stacks) - m, len(operands) - n - m
        )
        c, y, dc, dy = _split(
            evaluate(pushed, [*c, *x, *k, *dc, *dx, *dk]), n, len(moved) - n, len(dc)
        )
        return [*c, *dc, *y, *dy]

    return step, (carry, stacks, constants), moved


def _over_examples(
    body: Graph, types: Sequence[Type], batched: Flags, size: Size, n: int
) -> tuple[Graph, Flags]:
    """The batched body, and which results vary. A carried value that varies at any step does so from the start."""
    while True:
        wide, varies = batch_graph(
            body, types, batched, size, (*batched[:n], *(False for _ in body.outputs[n:]))
        )
        if varies[:n] == batched[:n]:
            return wide, varies
        batched = (*varies[:n], *batched[n:])


def _widened(
    values: Sequence[Value], has_batch: Flags, needs_batch: Flags, size: Size
) -> list[Value]:
    triples = zip(values, has_batch, needs_batch, strict=False)
    return [broadcast(x, (size, *x.shape)) if needs and not has else x for x, has, needs in triples]


def _any(flags: Value) -> Value:
    return prim.reduce_sum(astype(flags, int64), axis=(0,), keepdims=False) > 0
