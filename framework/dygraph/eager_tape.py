"""Turns deferred ops' tape nodes into eager ones, for a backward pass that cannot be deferred."""

from collections.abc import Collection, Mapping, Sequence
from contextvars import Context
from operator import attrgetter
from typing import Any

from framework.calculus.reverse import BackwardSlice, nodes_under
from framework.core.atomic import set_atomically
from framework.core.lazy import concrete
from framework.core.levels import BASE_TAPE, innermost
from framework.core.node import Node, Source, node_has_hooks
from framework.core.taped import Taped
from framework.deferred.applications import Recipe, Variable
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import type_of
from prim.value import Value

_inputs = attrgetter("inputs")


class _Forward(Op):
    """Only ever on a tape. Each result is the operand at its position."""

    multiple = True
    takes_masks = True

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return cotangent


_forward = _Forward("forward", doc="", kernel=lambda *operands: operands)


def has_deferred_nodes(path: BackwardSlice) -> bool:
    """Tell whether a backward pass along `path` would meet a deferred op."""
    return Recipe in map(type, map(_inputs, path.wanted))


def blocked_slice(
    roots: Sequence[Source], targets: Sequence[Source] | None, blocked: Collection[Source]
) -> BackwardSlice:
    """Make a `BackwardSlice` that is right whatever is `blocked`.

    A deferred gradient reaches the values that it uses only through its outputs, which may be
    blocked too.
    """
    if blocked and has_deferred_nodes(whole := BackwardSlice(roots, targets)):
        make_eager(whole)
    return BackwardSlice(roots, targets, blocked)


def make_eager(path: BackwardSlice) -> None:
    """Apply each deferred op on `path` again, eagerly, and put what that records in its node."""
    recipes = {node: node.inputs for node in path.wanted if type(node.inputs) is Recipe}
    applications = [recipe.application for recipe in recipes.values()]
    runner = applications[-1].deferrer.runner
    runner.journal.walked_eagerly(_cause(path))
    runner.budget.replayed(
        len(applications),
        cost=3 * sum(x.signature.cost for x in applications),
        repeated=sum(x.signature.cost for x in applications if x.plan is not None),
    )
    # In a fresh context no mode of the caller's applies, and nothing is deferred.
    Context().run(_apply_all, recipes)


def _cause(path: BackwardSlice) -> str:
    """Name what keeps a pass along `path` from being deferred, for the report."""
    if any(map(node_has_hooks, path.ancestors)):
        return "a hook"
    for node in path.wanted:
        if type(node.inputs) is not Recipe:
            return f"{getattr(node.op, 'name', None)}, which ran eagerly"
    return "no_grad_vars, a batch of seeds, an observer, or a leaf that changed between its uses"


def _apply_all(recipes: Mapping[Node, Recipe]) -> None:
    # A gradient needs the nodes on its own path, though `backward` may have released them since.
    recipes = dict(recipes)
    pending = list(recipes.values())
    for user in pending:  # It grows as it is read.
        for node, recipe in user.nested.recipes.items() if user.nested else ():
            if node not in recipes and (node.inputs is None or type(node.inputs) is Recipe):
                recipes[node] = recipe
                pending.append(recipe)
    released = [node for node in recipes if node.inputs is None]
    try:
        for node in sorted(recipes, key=attrgetter("serial")):
            _apply(node, recipes[node])
    finally:
        for node in released:
            node.inputs = None
            node.outputs = list(map(type_of, node.outputs))


def _apply(node: Node, recipe: Recipe) -> None:
    application = recipe.application
    signature = application.signature
    operands = []
    for x, source in zip(recipe.operands, recipe.sources, strict=True):
        array = x.array if isinstance(x, Variable) else concrete(x)
        operands.append(array if source is None else Taped(array, source, BASE_TAPE))
    results = signature.op(*operands, **signature.attrs)
    results = results if signature.op.multiple else [results]
    application.fill(map(innermost, results))
    application.plan = None

    sources = [x.source if type(x) is Taped else None for x in results]
    roots = [source for source in sources if source and source[0].serial > node.serial]
    made = nodes_under(roots, (), node.serial)
    # The new nodes must come after the old one's operands, and before its users.
    for place, new in enumerate(made):
        new.serial = node.serial - 0.5 + place / (2 * len(made))
    if made and sources == [(made[-1], k) for k in range(len(made[-1].outputs))]:
        # The very same node, as a rule that reads its result must find the hooks on that.
        last = made[-1]
    else:
        types = list(map(type_of, application.results))
        last = Node(_forward, types, {}, types, tuple(sources))
    fields = "op", "inputs", "attrs", "outputs", "sources"
    set_atomically([(node, field, getattr(last, field)) for field in fields])
