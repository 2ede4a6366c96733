"""A backward pass over deferred ops, as one node of the pending graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.calculus.reverse import BackwardSlice
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray, download
from framework.core.lazy import DEFERRER, Lazy
from framework.core.levels import BASE_TAPE
from framework.core.node import Node, Source, node_has_hooks
from framework.core.placement import place_of
from framework.core.taped import Taped
from framework.deferred.applications import (
    Ancestry,
    Application,
    Operands,
    Recipe,
    Variable,
    operand_for,
)
from framework.deferred.signatures import EngineOp
from framework.dygraph.backward_pass import BackwardPass, depending_on
from prim.layout import zeros_like
from prim.observers import OBSERVERS
from prim.op import Flags
from prim.operand import RECORDER, Attrs
from prim.shapes import Type
from prim.value import Value


class _Pullback(EngineOp):
    """The gradients of some outputs. Applying it runs a backward pass, on whichever tape they are.

    The operands are the outputs, a seed for each that is `seeded`, and the targets.
    """

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        seeded = attrs["seeded"]
        return tuple(types[len(seeded) + sum(seeded) :])

    def __call__(self, *operands: Any, **attrs: Any) -> list[Value]:
        seeded: Flags = attrs["seeded"]
        rest = iter(operands[len(seeded) :])
        roots = []
        seeds = []
        for y, has_seed in zip(operands, seeded, strict=False):
            seed = next(rest) if has_seed else None
            if type(y) is Taped:
                roots.append(y)
                seeds.append(seed)
        targets = list(rest)
        sources = [x.source if type(x) is Taped else None for x in targets]
        path = BackwardSlice([y.source for y in roots], filter(None, sources))
        backward_pass = BackwardPass(roots, path, BASE_TAPE, attrs["create_graph"], hooks=False)
        found: dict[Any, Value] = backward_pass.run(seeds)
        pairs = zip(sources, targets, strict=True)
        results = [found[source] if source in found else zeros_like(x) for source, x in pairs]
        if attrs["create_graph"] and not backward_pass.deferred:
            return [depending_on(result, roots, BASE_TAPE) for result in results]
        return results


_pullback = _Pullback("gradient", doc="", kernel=lambda *_, **__: NotImplemented)


def defer_pass(
    roots: Sequence[Taped],
    seeds: Sequence[Value | None],
    targets: Sequence[Source] | None = None,
    create_graph: bool = False,
) -> dict[Source, Value] | None:
    """Give a lazy gradient to each target that is used, or return None to leave the pass eager.

    A seed of None stands for ones. Without `targets`, they are the values that keep a gradient.
    Those gradients are computed only if they are used, as those of a network's inputs seldom are.
    """
    recipe = roots[0].source[0].inputs if roots else None
    if type(recipe) is not Recipe:
        if not create_graph and (active := DEFERRER.get()) is not None:
            active.runner.budget.step_ends()
        return None
    if OBSERVERS or RECORDER.get() is not None:
        return None
    if DEVICES and len(set(map(place_of, roots))) > 1:  # A graph has one place.
        return None
    oldest = min([node.serial for node, _ in targets]) if targets else 0
    given = _outputs_and_seeds(roots, seeds, create_graph)
    ancestry = _ancestry(roots, oldest)
    if given is None or ancestry is None:
        return None
    operands, sources, seeded = given
    used = _used_targets(ancestry, targets)
    if not used:
        return None
    operands += used.values()
    sources += used

    deferrer = recipe.application.deferrer
    attrs = {"seeded": seeded, "create_graph": create_graph}
    signature = deferrer.signature(_pullback, operands, attrs, tuple(map(bool, sources)))
    on_tape = tuple(sources) if create_graph else None
    results = deferrer.append(signature, operands, on_tape, ancestry, targets is not None)
    return dict(zip(used, results, strict=True))


def release_deferred(roots: Sequence[Taped]) -> None:
    """Let go of the nodes that an eager pass would surely have used up."""
    stack: list[Source | None] = [y.source for y in roots]
    for source in stack:  # It grows as it is read.
        if source is not None and type(recipe := source[0].inputs) is Recipe:
            source[0].inputs = None
            if recipe.application.signature.passes_all:
                stack += recipe.sources


def _ancestry(roots: Sequence[Taped], oldest: float) -> Ancestry | None:
    """Walk back to the serial `oldest`. Return None on meeting what only the eager engine can pass.

    This finds in one walk what a `BackwardSlice` would in several, since every step pays for it.
    """
    recipes: dict[Node, Recipe] = {}
    history: dict[Application, Operands] = {}
    leaves: dict[Node, Any] = {}
    is_whole = True
    stack = [y.source[0] for y in roots]
    for node in stack:  # It grows as it is read.
        if node in recipes:
            continue
        recipes[node] = recipe = node.inputs
        if type(recipe) is not Recipe or (node.slots and node_has_hooks(node)):
            return None
        inputs = history[recipe.application] = recipe.operands
        k = -1
        for source in node.sources:
            k += 1
            if source is None:
                continue
            parent = source[0]
            if parent.serial < oldest:
                is_whole = is_whole and parent.op is None
            elif parent.op is not None:
                stack.append(parent)
            elif leaves.setdefault(parent, inputs[k]) is not inputs[k]:
                return None  # The leaf has changed between two of its uses.
    if not is_whole:  # A gradient on the way needs all of its own path, however old.
        for recipe in recipes.values():
            history.update(recipe.nested.history if recipe.nested else ())
    return Ancestry(recipes, history, leaves)


def _used_targets(ancestry: Ancestry, targets: Sequence[Source] | None) -> dict[Source, Any]:
    """Give the operand for each target that was reached. There are none if it must be eager."""
    recipes, _, leaves = ancestry
    if targets is None:
        targets = [
            (node, index)
            for node in (*leaves, *recipes)
            if node.slots
            for index, slot in node.slots.items()
            if slot.keeps
        ]
    used = {}
    for source in targets:
        node, index = source
        if node in leaves:
            if node.slots and node.slots[0].hooks:
                return {}
            used[source] = leaves[node]
        elif node in recipes:
            if len(node.outputs) > 1:  # The walk does not say which results were reached.
                return {}
            used[source] = recipes[node].application.result(index)
    return used


def _outputs_and_seeds(
    roots: Sequence[Taped], seeds: Sequence[Any], create_graph: bool
) -> tuple[list[Any], list[Source | None], Flags] | None:
    """List these operands, their sources, and which outputs have a seed other than ones."""
    operands: list[Any] = []
    sources: list[Source | None] = []
    seeded = []
    for y in roots:
        operands.append(y.inner)
        sources.append(y.source)
    for seed in seeds:
        seeded.append(not (seed is None or _is_repeated_one(seed)))
        if not seeded[-1]:
            continue
        source = None
        if type(seed) is Taped and seed.level == BASE_TAPE:
            source = seed.source if create_graph else None
            seed = operand_for(seed) if create_graph else seed.inner
        if not isinstance(seed, Lazy | Variable | np.ndarray | np.generic | DeviceArray):
            return None
        operands.append(np.asarray(seed) if isinstance(seed, np.generic) else seed)
        sources.append(source)
    return operands, sources, tuple(seeded)


def _is_repeated_one(seed: Value) -> bool:
    """Recognise `ones_like(y)`, which the compiler must see as a constant."""
    if type(seed) is DeviceArray and seed.memory.contents is not None:
        seed = download(seed)
    if type(seed) is not np.ndarray or not seed.size:
        return False
    return (seed.size == 1 or not any(seed.strides)) and seed.item(0) == 1
