"""Leaves the backward pass over a transform's tape pending, while a graph is recorded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from framework.calculus.excerpts import Excerpt, is_repeatable
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.pullback_op import is_point, pullback
from framework.calculus.reverse import BackwardSlice
from framework.calculus.taylor import Application
from framework.core.levels import layers
from framework.core.node import Source
from framework.core.taped import PAUSED_UP_TO, Taped
from prim.dtypes import is_inexact
from prim.primitives.complex_numbers import conjugate
from prim.shapes import Type
from prim.value import Value


def pull_back_later(
    transform: str,
    path: BackwardSlice,
    inputs: Sequence[Taped],
    roots: Sequence[Taped],
    seeds: Sequence[Value],
) -> dict[Source, Value] | None:
    """Record `pullback` nodes for those of the `inputs` that `path` reaches.

    Returns their gradients, or None if the ops on the path cannot be applied again.
    """
    level = inputs[0].level
    tracked = {x.source: x for x in inputs}
    applications = []
    for node, wanted in path.wanted.items():
        assert node.op is not None
        if not is_repeatable(node.op):
            return _decline(transform, Cause.OPAQUE_OP, node.op.name)
        if node.slots or node.inputs is None or not _leaves_same_tape(node.inputs, node.outputs):
            return _decline(transform, Cause.TAPE)
        operands = zip(node.inputs, node.sources, wanted, strict=True)
        taped = [tracked[source] if flag and source else x for x, source, flag in operands]
        outputs = [Taped(out, (node, k), level) for k, out in enumerate(node.outputs)]
        tracked.update({out.source: out for out in outputs})
        applications.append(Application(node.op, taped, node.attrs, outputs))
    excerpt = Excerpt(applications, lambda x: type(x) is Taped and x.level == level)
    if excerpt.has_hooks or any(x.source[0].slots for x in inputs):
        return _decline(transform, Cause.TAPE)

    reads = excerpt.cotangent_reads()
    groups = defaultdict(list)
    for source in path.targets:
        groups[reads[id(tracked[source])]].append(source)
    pairs = zip(roots, seeds, strict=True)
    seeded = [(tracked[y.source], seed) for y, seed in pairs if y.source in tracked]
    found: dict[Source, Value] = {}
    for read, sources in groups.items():
        body, values, positions, unread = excerpt.restate([y for y, _ in seeded], read)
        results = pullback(
            *values,
            *(conjugate(seed) for _, seed in seeded),
            body=body,
            targets=tuple(positions[id(tracked[source])] for source in sources),
            stacked=0,
            at_point=is_point([tracked[source] for source in sources]),
            unread=unread,
            transform=transform,
        )
        found.update(zip(sources, map(conjugate, results), strict=True))
    return found


def _decline(transform: str, cause: Cause, op: str | None = None) -> Any:
    note_expansion(transform, cause, op)
    return None


def _leaves_same_tape(operands: Sequence[Any], results: Sequence[Any]) -> bool:
    """Tell whether an op, if applied again now, would be on the same tapes as it is."""
    # An op that ran before the recording began has kept only what its rule reads.
    if Type in map(type, (*operands, *results)):
        return False
    paused = PAUSED_UP_TO.get()
    recording = {level for x in operands for level in _tapes(x) if level > paused}
    return all(_tapes(out) == recording for out in results if is_inexact(out.dtype))


def _tapes(value: Value) -> set[int]:
    return {layer.level for layer in layers(value) if layer.is_tape}
