"""The Gramian of a Jacobian, without the Jacobian."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import prim
from framework.autojac.aggregation.base import as_matrix
from framework.autojac.chunks import Rows, bytes_of, jacobian_in_blocks, take
from framework.autojac.cotangents import Dense, LossBatch, OuterProducts, RowBlocks, jacobian_of
from framework.autojac.functions import jac
from framework.autojac.gramian_sum import GramianSum
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, Reader, backpropagate
from framework.core.node import Node, Source, node_has_hooks
from framework.core.placement import beside
from framework.core.pruning import has_effects
from framework.core.symbol import GraphNode, Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from framework.dygraph.backward_pass import BackwardPass, refuse_outside_history
from framework.nn import Layer
from prim.dtypes import int64, is_complex
from prim.errors import DTypeError
from prim.layout import astype, expand_dims, full, reshaped
from prim.shapes import element_count, type_of
from prim.value import Value


class Engine:
    """Computes `J @ J.T`, for the Jacobian `J` of some losses in the layers' parameters.

    Where each loss depends on its own rows of a batch, one ordinary backward pass gives it, and a
    weight's term is a product of two small Gram matrices. That is found from the ops themselves, so
    `batch_dim` promises nothing, and coupled rows give the right Gramian at a greater cost.
    Work that would not fit in a few hundred megabytes is done a few losses at a time.
    """

    def __init__(self, *layers: Layer, batch_dim: int | None) -> None:
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise TypeError(
                "Engine: give one or more layers, whose parameters the Jacobian is taken for."
            )
        self.layers = layers
        self.batch_dim = batch_dim

    def compute_gramian(self, output: Tensor) -> Tensor:
        """Compute the Gramian, with a row and a column for each element of `output`.

        The graph is kept.
        """
        if self.batch_dim is not None and not -output.ndim <= self.batch_dim < output.ndim:
            raise ValueError(
                f"compute_gramian: batch_dim is {self.batch_dim} but the shape is {output.shape}."
            )
        y = output.value
        count = element_count(y.shape)
        if type(y) is not Taped:
            raise ValueError(
                "compute_gramian: the output has stop_gradient=True, so it has no Jacobian."
            )
        values = {tensor: tensor.value for tensor in self._trainable_parameters()}
        parameters = {p: x for p, x in values.items() if type(x) is Taped and x.level == y.level}
        refuse_outside_history([y], list(parameters.values()))
        path = BackwardSlice([y.source], [x.source for x in parameters.values()])
        parameters = {p: x for p, x in parameters.items() if x.source in path.targets}
        if any(map(is_complex, [y, *parameters.values()])):
            raise DTypeError("compute_gramian: the output and the parameters must be real.")
        backward_pass = BackwardPass([y], path, y.level, create_graph=False)
        total = GramianSum(count, y.dtype, as_loop=backward_pass.deferred)
        if count == 0:
            return wrap(total.result())
        if any(map(_calls_user_code, [*path.wanted, *(node for node, _ in path.targets)])):
            _add_ordinary_batches(total, output, list(parameters), path)
        else:
            _CompactPasses(backward_pass, list(parameters.values())).add_to(total)
        return wrap(prim.stop_gradient(total.result()))

    def _trainable_parameters(self) -> list[Tensor]:
        """List the layers' trainable parameters. A shared one appears once."""
        found = (p for layer in self.layers for p in layer.parameters() if not p.stop_gradient)
        return list(dict.fromkeys(found))


def _calls_user_code(node: Node) -> bool:
    """Tell whether the node has a hook or a PyLayer, which must see an ordinary batch."""
    if node_has_hooks(node):
        return True
    return node.op is not None and (node.op.reentrant or has_effects(node))  # type: ignore[arg-type]


def _add_ordinary_batches(
    total: GramianSum, output: Tensor, parameters: list[Tensor], path: BackwardSlice
) -> None:
    """Add every parameter's term, by backward passes whose seeds are rows of the identity."""
    y = output.value
    count = element_count(y.shape)

    def jacobians(rows: Rows, positions: list[int]) -> list[Value]:
        losses = prim.iota(size=count, dtype=int64)
        seeds = astype(prim.equal(expand_dims(take(losses, rows), 1), losses), y.dtype)
        seeds = reshaped(seeds, (seeds.shape[0], *y.shape))
        found = jac(
            output,
            [parameters[k] for k in positions],
            jac_outputs=wrap(beside(seeds, output.value)),
        )
        return [as_matrix(jacobian.value) for jacobian in found]

    # At worst, a cotangent is held for every value on the way.
    row_bytes = sum(bytes_of(out) for node in path.wanted for out in node.outputs)
    values = [parameter.value for parameter in parameters]
    for columns in jacobian_in_blocks(jacobians, count, values, row_bytes, as_loop=False):
        total.add_columns(columns)


class _CompactPasses:
    """Backward passes whose seed is one `RowBlocks`, over a tape or else over its graph."""

    def __init__(self, backward_pass: BackwardPass, parameters: Sequence[Taped]) -> None:
        (y,) = backward_pass.outputs
        self._deferred = backward_pass.deferred
        self._type = type_of(y)
        self._count = element_count(y.shape)
        self._root = y.source
        self._read: Reader = backward_pass.read
        self._parameters: dict[Source, Value] = {x.source: x for x in parameters}
        if self._deferred:
            self._root = _without_gradient_nodes(_symbol_of(y)).source
            self._read = attrgetter("inputs", "outputs")
            self._parameters = {_symbol_of(x).source: x for x in parameters}

    def add_to(self, total: GramianSum) -> None:
        """Add each parameter's term: in one pass if there is room, and the rest in chunks."""
        batch = LossBatch(self._count)
        left_out = []

        def add(source: Source, cotangent: Any) -> None:
            if type(cotangent) is RowBlocks:
                cotangent = cotangent.apply_dense(prim.identity, [cotangent], {})
            if type(cotangent) is OuterProducts:
                total.add_outer_products(cotangent.inner, cotangent.right)
            elif type(cotangent) is not Dense:
                return  # No loss's seed reached it, and the rules are linear in the seed.
            elif cotangent.is_left_out:
                left_out.append(source)
            else:
                total.add_columns(jacobian_of(cotangent, batch))

        def jacobians(rows: Rows, positions: list[int]) -> list[Value]:
            chunk = LossBatch(self._count, rows, fits=True)
            sources = [left_out[k] for k in positions]
            found: dict[Source, Value] = {}
            self._run(chunk, sources, found.__setitem__)
            return [jacobian_of(found[source], chunk) for source in sources]

        self._run(batch, self._parameters, add)
        values = [self._parameters[source] for source in left_out]
        row_bytes = batch.peak_bytes
        for columns in jacobian_in_blocks(
            jacobians, self._count, values, row_bytes, self._deferred
        ):
            total.add_columns(columns)

    def _run(
        self, batch: LossBatch, targets: Iterable[Source], receive: Callable[[Source, Any], None]
    ) -> None:
        """Hand each target's cotangent to `receive` as soon as it is complete, and keep none."""
        path = BackwardSlice([self._root], targets)
        _place_leaves_by_first_use(path)
        ones = full((self._count,), 1, self._type.dtype)
        seed = reshaped(RowBlocks(ones, 0, batch), self._type.shape)

        def on_arrival(source: Source, cotangent: Any) -> Any:
            if source not in path.targets:
                return cotangent
            receive(source, unmasked(cotangent))
            return None

        backpropagate(path, [(self._root, seed)], self._read, on_arrival)


def _symbol_of(value: Taped) -> Symbol:
    assert isinstance(value.inner, Symbol)
    return value.inner


def _place_leaves_by_first_use(path: BackwardSlice) -> None:
    """Reorder the slice, so that each parameter's cotangent is freed as soon as it is complete."""
    order: dict[Node, None] = {}
    for node in path.ancestors:
        if node.op is not None:
            leaves = [source[0] for source in node.sources if source and source[0].op is None]
            order.update(dict.fromkeys(leaves))
            order[node] = None
    path.ancestors = list(order) or path.ancestors


def _without_gradient_nodes(loss: Symbol) -> Symbol:
    """Record `loss` again from its first `gradient` node on, expanding each in reverse mode."""
    replaced: dict[Symbol, Any] = {}
    for node in BackwardSlice([loss.source]).ancestors:
        assert isinstance(node, GraphNode)
        operands = [replaced.get(symbol, symbol) for symbol in node.inputs]
        if node.op is gradient:
            results = GradientRequest.of(operands, node.attrs).in_reverse()
        elif node.op is not None and not replaced.keys().isdisjoint(node.inputs):
            result = node.op(*operands, **node.attrs)
            results = result if node.op.multiple else [result]
        else:
            continue
        replaced.update(zip(node.outputs, results, strict=True))
    return replaced.get(loss, loss)
