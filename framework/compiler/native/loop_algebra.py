"""Takes out of a loop whatever it need not do at every step."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import prim
from framework.core.bodies import LoopOp
from framework.core.graph import Graph, trace, use_counts
from framework.core.pruning import has_effects, prune
from framework.core.replay import Replay, evaluate
from framework.core.rewriting import map_nodes, rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.layout import broadcast, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value


class Loop(NamedTuple):
    """A loop on its way into a graph. `LoopOp` says what its parts mean.

    `results` names, for each of the body's outputs, the result of the original node that it gives.
    """

    body: Graph
    carry: Sequence[Symbol]
    stacks: Sequence[Symbol]
    constants: Sequence[Symbol]
    results: Sequence[Symbol | None]

    @property
    def operands(self) -> list[Symbol]:
        return [*self.carry, *self.stacks, *self.constants]


def with_numbers_inside(loop: Loop) -> Loop:
    """Move each stack or constant that only repeats one known number into the body."""
    body = loop.body

    def step(*inputs: Value) -> list[Value]:
        values = list(inputs)
        for k, x in enumerate(loop.operands[len(loop.carry) :], len(loop.carry)):
            number = x.node.inputs[0] if x.node.op is prim.broadcast_to else x
            if number.node.op is prim.constant and element_count(number.shape) == 1:
                inside = reshaped(prim.constant(**number.node.attrs), ())
                values[k] = broadcast(inside, inputs[k].shape)
        return evaluate(body, values)

    return loop._replace(body=trace(step, map(type_of, body.inputs)))


def trimmed(loop: Loop, used: set[Symbol], kept: Sequence[int] = ()) -> Loop:
    """Drop the results that are not `used`, and then the operands that nothing reads.

    The outputs at the positions `kept` stay in any case.
    """
    body = loop.body
    carried = len(loop.carry)
    live = [x in used or k in kept for k, x in enumerate(loop.results)]
    while True:
        part = prune(body, compress(body.outputs, live))
        read = use_counts(part)
        is_read = [x in read for x in body.inputs]
        grown = [flag or (k < carried and is_read[k]) for k, flag in enumerate(live)]
        if grown == live:
            break
        live = grown
    flags = [*live[:carried], *is_read[carried:]]
    part.inputs = list(compress(body.inputs, flags))
    return Loop(
        part,
        list(compress(loop.carry, flags)),
        list(compress(loop.stacks, flags[carried:])),
        list(compress(loop.constants, flags[carried + len(loop.stacks) :])),
        list(compress(loop.results, live)),
    )


def with_invariants_outside(loop: Loop, can_move: Callable[[GraphNode], bool]) -> Loop:
    """Record, before the loop, those of the body's nodes that read nothing but constants."""
    body = loop.body
    varying = body.inputs[: len(loop.carry) + len(loop.stacks)]
    fixed = set(body.inputs[len(varying) :])
    for node in body.nodes:
        if fixed.issuperset(node.inputs) and can_move(node):
            fixed.update(node.outputs)
    staying = [node for node in body.nodes if fixed.isdisjoint(node.outputs)]
    # A repeated value would be written out in full, and a number is best known to the body.
    passed: dict[Symbol, None] = {}
    repeated = set()
    wanted = [*body.outputs, *(x for node in staying for x in node.inputs)]
    for x in wanted:  # It grows as it is read.
        if x in fixed and x.node.op in (prim.broadcast_to, prim.constant):
            repeated.add(x.node)
            wanted += x.node.inputs
        elif x in fixed:
            passed[x] = None

    before = prune(body, passed, body.inputs[len(varying) :], keep_effects=False)
    constants = evaluate(before, loop.constants)
    nodes = [n for n in body.nodes if n in repeated or fixed.isdisjoint(n.outputs)]
    smaller = rest_of(body, [*varying, *passed], nodes)
    return loop._replace(body=smaller, constants=constants)  # type: ignore[arg-type]


def rest_of(body: Graph, inputs: list[Symbol], nodes: list[GraphNode]) -> Graph:
    """Copy the `nodes` that stay in a body. What the others computed is among the `inputs`."""
    rest = Graph()
    rest.inputs = inputs
    rest.nodes = nodes
    rest.outputs = body.outputs
    return rebuild(lambda *xs: evaluate(rest, xs), map(type_of, inputs))


def merge_reruns(graph: Graph, into: Graph) -> Graph:
    """Join scans that take the same steps, as a forward pass and its rerun for a gradient do."""
    groups: dict[Hashable, list[GraphNode]] = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, LoopOp) and not op.tests_first(node.attrs) and not has_effects(node):
            body = node.attrs["body"]
            steps = prune(body, body.outputs[: node.attrs["carried"]]).fingerprint()
            settings = [item for item in sorted(node.attrs.items()) if item[0] != "body"]
            groups.setdefault((op, node.inputs, steps, *settings), []).append(node)
    group_of = {node: group for group in groups.values() if len(group) > 1 for node in group}
    if not group_of:
        return graph
    merged: dict[GraphNode, list[Value]] = {}

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if node in group_of and node not in merged:
            merged.update(_run_together(group_of[node], replay))
        return merged.get(node)

    return map_nodes(graph, visit, into)


def _run_together(scans: Sequence[GraphNode], replay: Replay) -> dict[GraphNode, list[Value]]:
    first = scans[0]
    carried = first.attrs["carried"]
    bodies = [node.attrs["body"] for node in scans]

    def step(*inputs: Value) -> list[Value]:
        further = [y for body in bodies[1:] for y in evaluate(body, inputs)[carried:]]
        return [*evaluate(bodies[0], inputs), *further]

    assert first.op is not None
    body = rebuild(step, map(type_of, bodies[0].inputs))
    results = first.op(*replay.operands(first), **{**first.attrs, "body": body})
    stacks = iter(results[carried:])
    return {
        node: [*results[:carried], *(next(stacks) for _ in node.outputs[carried:])]
        for node in scans
    }
