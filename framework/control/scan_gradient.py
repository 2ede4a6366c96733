"""The backward pass of a scan: run again to stack each step's carry, then go back through those.

A carried value whose last result is not used starts with no cotangent. Zeros cannot always stand
for that, since 0 * inf is NaN, and masks in every step would cost more than the step. So the step
that is pulled back first is taken on its own where that is enough.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import prim
from framework.calculus.graph_rules import (
    either,
    given,
    has_masks,
    makes_masks,
    packed,
    present,
    split,
    spread,
    types_of,
    unpacked,
    vjp_graph,
)
from framework.calculus.reverse import BackwardSlice
from framework.core.bodies import step_types
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.replay import evaluate
from prim.dims import Size
from prim.op import Flags
from prim.operand import Attrs
from prim.value import Value

# `loops.apply_scan`, which builds on this module.
ApplyScan = Callable[..., Sequence[Value]]


class _Steps(NamedTuple):
    """Consecutive steps, and the outputs of the body that have a cotangent at each."""

    start: Size
    length: Size
    seeded: Flags


def pull_back_scan(
    cotangents: Sequence[Any],
    operands: Sequence[Value],
    wanted: Flags,
    attrs: Attrs,
    apply_scan: ApplyScan,
) -> list[Any]:
    """Give the cotangent of each operand of a scan."""
    body = attrs["body"]
    carried = attrs["carried"]
    stacked = attrs["stacked"]
    types = step_types(types_of(operands), carried, stacked)
    initial, stacks, constants = split(operands, carried, stacked)
    _, wanted_stacks, wanted_constants = split(wanted, carried, stacked)
    live = _live_carries(body, present(cotangents), carried)
    body_wanted = (*live, *wanted[carried:])
    runs = _unmasked_runs(body, present(cotangents), live, attrs)
    every_step = _Steps(0, attrs["length"], (*live, *present(cotangents[carried:])))
    masked = not runs or has_masks(cotangents) or makes_masks(body, every_step.seeded, body_wanted)

    forward = prune(body, [*body.outputs[:carried], *body.inputs[:carried]], keep_effects=False)
    steps = (attrs["length"], attrs["reverse"])
    carries = apply_scan(lambda *xs: evaluate(forward, xs), initial, stacks, constants, *steps)
    y_cotangents = given(cotangents[carried:])
    sliced = [*carries[carried:], *stacks, *packed(y_cotangents, y_cotangents, masked)]
    d_carry = packed(compress(cotangents, live), compress(initial, live), masked)
    totals = packed([None] * sum(wanted_constants), compress(constants, wanted_constants), masked)
    pieces = []
    for run in [every_step] if masked else runs:
        pullback = vjp_graph(body, types, run.seeded, body_wanted, masked)
        is_read = [True] * len(d_carry) if masked else list(compress(run.seeded, live))
        step = _backward_step(pullback, is_read, len(totals), carried + stacked, len(constants))
        own = [_window(x, run) for x in sliced] if len(runs) > 1 and not masked else sliced
        results = apply_scan(
            step, [*d_carry, *totals], own, constants, run.length, not attrs["reverse"]
        )
        d_carry, totals, d_slices = split(results, len(d_carry), len(totals))
        pieces.append(d_slices)
    in_order = zip(*pieces[:: 1 if attrs["reverse"] else -1], strict=True)
    d_stacks = [prim.concat(*own, axis=0) if len(own) > 1 else own[0] for own in in_order]
    return [
        *spread(unpacked(d_carry, masked), live),
        *spread(unpacked(d_stacks, masked), wanted_stacks),
        *spread(unpacked(totals, masked), wanted_constants),
    ]


def _backward_step(
    pullback: Graph, is_read: Sequence[bool], total_count: int, varying: int, constant_count: int
) -> Callable[..., list[Value]]:
    """Make the body of the backward scan. `is_read` flags the carried cotangents that count."""

    def step(*values: Value) -> list[Value]:
        seed_count = len(values) - len(is_read) - total_count - varying - constant_count
        d_carry, totals, primals, d_ys, fixed = split(
            values, len(is_read), total_count, varying, seed_count
        )
        found = evaluate(pullback, [*primals, *fixed, *compress(d_carry, is_read), *d_ys])
        d_carry, d_xs, terms = split(found, len(is_read), len(found) - len(is_read) - total_count)
        # The bool ones are masks: an element is live if it was at any step.
        totals = [
            total | term if total.dtype.kind == "b" else total + term
            for total, term in zip(totals, terms, strict=True)
        ]
        return [*d_carry, *totals, *d_xs]

    return step


def _unmasked_runs(body: Graph, seeded: Flags, live: Flags, attrs: Attrs) -> list[_Steps]:
    """Plan a backward pass in which no zero stands for a missing cotangent, if there is one."""
    carried = len(live)
    length = attrs["length"]
    every_step = _Steps(0, length, (*live, *seeded[carried:]))
    roots = [y.source for y in compress(body.outputs, seeded)]
    # Zeros do no harm where a real cotangent is added to them.
    reached = BackwardSlice(roots, [y.source for y in body.outputs[:carried]]).targets
    if all(y.source in reached for y in compress(body.outputs, live)):
        return [every_step]
    if not isinstance(length, int) or length < 2 or _reached_carries(body, seeded, carried) != live:
        return []
    if attrs["reverse"]:
        return [_Steps(0, 1, seeded), every_step._replace(start=1, length=length - 1)]
    return [_Steps(length - 1, 1, seeded), every_step._replace(length=length - 1)]


def _live_carries(body: Graph, seeded: Flags, carried: int) -> Flags:
    """Flag the carried values that get a cotangent at some step. The others must not get zeros."""
    live = seeded[:carried]
    while True:
        grown = either(live, _reached_carries(body, (*live, *seeded[carried:]), carried))
        if grown == live:
            return live
        live = grown


def _reached_carries(body: Graph, seeded: Flags, carried: int) -> Flags:
    sources = [x.source for x in body.inputs[:carried]]
    reached = BackwardSlice([y.source for y in compress(body.outputs, seeded)], sources).targets
    return tuple(source in reached for source in sources)


def _window(stack: Value, steps: _Steps) -> Value:
    return prim.slice_axis(stack, axis=0, start=steps.start, size=steps.length, step=1)
