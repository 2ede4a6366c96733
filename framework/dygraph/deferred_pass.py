"""A backward pass over deferred ops, as one node of the pending graph."""

from collections.abc import Collection, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import numpy as np

from framework.calculus.reverse import BackwardSlice
from framework.core.lazy import DEFERRER, Lazy
from framework.core.levels import BASE_TAPE
from framework.core.node import Node, Source
from framework.core.taped import Taped
from framework.deferred.applications import Application, Operands, Recipe
from framework.deferred.deferrer import variable_of
from framework.deferred.signatures import EngineOp
from framework.dygraph.backward_pass import BackwardPass, depending_on
from framework.dygraph.eager_tape import has_deferred_nodes
from prim.layout import ones_like, zeros_like
from prim.observers import OBSERVERS
from prim.op import Flags
from prim.operand import RECORDER, Attrs
from prim.shapes import Type
from prim.value import Value

_sources = attrgetter("sources")
_operands = attrgetter("operands")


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
            seed = next(rest) if has_seed else ones_like(y)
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


class _Obstacle(Exception):
    """Names what keeps a backward pass from being deferred."""


def defer_pass(
    roots: Sequence[Taped],
    seeds: Sequence[Value | None],
    path: BackwardSlice,
    *,
    create_graph: bool = False,
    is_returned: bool = True,
) -> dict[Source, Value] | None:
    """Give each target a lazy gradient, or return None if the pass is one for the eager engine.

    A seed of None stands for ones. What `is_returned` joins the next run. Other gradients are
    computed only if they are used, as those of a network's inputs seldom are.
    """
    if not has_deferred_nodes(path):
        if not create_graph and (active := DEFERRER.get()) is not None:
            active.runner.budget.step_ends()
        return None
    recipes: dict[Node, Recipe] = {node: node.inputs for node in path.wanted}
    try:
        _refuse_eager_parts(recipes, path)
        operands, sources, seeded = _outputs_and_seeds(roots, seeds, path, create_graph)
        operands += _targets(recipes.values(), dict(zip(sources, operands, strict=True)), path)
    except _Obstacle as obstacle:
        recipe = next(x for x in recipes.values() if type(x) is Recipe)
        recipe.application.deferrer.runner.journal.walked_eagerly(str(obstacle))
        return None
    sources += path.targets

    history: dict[Application, Operands] = {}
    for application, inputs, _, passed, _ in recipes.values():
        history[application] = inputs
        if passed is not None:
            history.update(passed)
    deferrer = application.deferrer
    attrs = {"seeded": seeded, "create_graph": create_graph}
    wanted = tuple([source is not None for source in sources])
    signature = deferrer.signature(_pullback, operands, attrs, wanted)
    if create_graph:
        results = deferrer.append(signature, operands, tuple(sources), history, recipes)
    else:
        results = deferrer.append(signature, operands, None, history, joins_next_run=is_returned)
    return dict(zip(path.targets, results, strict=True))


def release_deferred(roots: Sequence[Taped], path: BackwardSlice) -> None:
    """Let go of the nodes that an eager pass would surely have used up."""
    stack = [y.source[0] for y in roots]
    while stack:
        node = stack.pop()
        if node.inputs is None or node not in path.wanted:
            continue
        signature = node.inputs.application.signature
        node.inputs = None
        node.outputs = signature.types
        if signature.passes_all:
            stack += [source[0] for source in node.sources if source is not None]


def _refuse_eager_parts(recipes: dict[Node, Recipe], path: BackwardSlice) -> None:
    if OBSERVERS or RECORDER.get() is not None:
        raise _Obstacle("a profiler or detect_anomaly")
    if path.blocked:
        raise _Obstacle("a sparse look-up")
    if set(map(type, recipes.values())) != {Recipe}:
        node = next(node for node, recipe in recipes.items() if type(recipe) is not Recipe)
        raise _Obstacle(f"{getattr(node.op, 'name', None)}, which ran eagerly")
    for node in path.ancestors:
        if node.slots:
            for index, slot in node.slots.items():
                if slot.hooks and path.carries((node, index)):
                    raise _Obstacle("a hook")


def _outputs_and_seeds(
    roots: Sequence[Taped], seeds: Sequence[Any], path: BackwardSlice, create_graph: bool
) -> tuple[list[Any], list[Source | None], Flags]:
    """List these operands, their sources, and which outputs have a seed other than ones."""
    pairs = [(y, seed) for y, seed in zip(roots, seeds, strict=True) if path.carries(y.source)]
    operands = [_operand(y) for y, _ in pairs]
    sources: list[Source | None] = [y.source for y, _ in pairs]
    seeded = []
    for _, seed in pairs:
        seeded.append(not (seed is None or _is_repeated_one(seed)))
        if not seeded[-1]:
            continue
        source = None
        if type(seed) is Taped and seed.level == BASE_TAPE:
            source = seed.source if create_graph else None
            seed = _operand(seed) if create_graph else seed.inner
        if source is None and not isinstance(seed, Lazy | np.ndarray | np.generic):
            raise _Obstacle("a seed inside a transform")
        operands.append(np.asarray(seed) if isinstance(seed, np.generic) else seed)
        sources.append(source)
    return operands, sources, tuple(seeded)


def _operand(value: Taped) -> Any:
    inner = value.inner
    if type(inner) is Lazy and inner.application.serial == value.source[0].serial:
        return inner
    if (variable := variable_of(value)) is None:
        raise _Obstacle("an op that ran eagerly")
    return variable


def _is_repeated_one(seed: Value) -> bool:
    """Recognise `ones_like(y)`, which the compiler must see as a constant."""
    if type(seed) is not np.ndarray or not seed.size:
        return False
    return (seed.size == 1 or not any(seed.strides)) and seed.item(0) == 1


def _targets(
    recipes: Collection[Recipe], outputs: dict[Any, Any], path: BackwardSlice
) -> list[Any]:
    """Find the operand that each target was to the ops on the path, or among the `outputs`."""
    sources = [*outputs, *chain.from_iterable(map(_sources, recipes))]
    operands = [*outputs.values(), *chain.from_iterable(map(_operands, recipes))]
    taped = list(compress(operands, sources))
    found = dict(zip(filter(None, sources), taped, strict=True))
    if len(set(taped)) != len(found):
        raise _Obstacle("a leaf that changed between two of its uses")
    return list(map(found.__getitem__, path.targets))
