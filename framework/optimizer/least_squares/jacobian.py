"""Rows of a graph's Jacobian in its parameters, by reverse mode with sparse cotangents."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

import prim
from framework.calculus.graph_rules import batch_graph, vjp_graph
from framework.compiler import CompiledGraph
from framework.compiler.conditions import Rewritten
from framework.core.graph import trace
from framework.core.places import CPU
from framework.core.pruning import prune
from framework.core.replay import evaluate
from framework.core.symbol import GraphNode, Symbol
from framework.optimizer.least_squares.cones import Cone, Cutter, Part, size_of, work_of
from framework.optimizer.least_squares.subspace import Subspace
from prim.dtypes import float64
from prim.layout import astype, full, reshaped
from prim.shapes import type_of
from prim.value import Value

# What one compiled call of a cone may hold, and what the Jacobian of a shared value may.
_CALL_BYTES = 8 * 2**20
_SHARED_BYTES = 128 * 2**20
# Multiply-adds that take about a second.
_NOTICEABLE_WORK = 5e9


class _Entries(NamedTuple):
    """A sparse matrix: for each row of the Jacobian, a cotangent of one flattened value."""

    rows: np.ndarray
    elements: np.ndarray
    weights: np.ndarray

    def where(self, is_kept: np.ndarray) -> "_Entries":
        return _Entries(*(x[is_kept] for x in self))


class JacobianPlan:
    """The compiled pieces of an expanded graph, whose first `count` inputs are the parameters."""

    def __init__(self, expanded: Rewritten, count: int) -> None:
        graph = expanded.graph
        self.outputs = graph.outputs[: len(graph.outputs) - len(expanded.risks)]
        starts = list(accumulate(map(size_of, graph.inputs[:count]), initial=0))
        self.starts = dict(zip(graph.inputs[:count], starts, strict=False))
        self.size = sum(map(size_of, self.outputs))
        cutter = Cutter(graph, count, min(self.size, _SHARED_BYTES // (8 * starts[-1])))
        self.is_constant = cutter.varying.isdisjoint(self.outputs)
        self.pieces: dict[Symbol, _CompiledCone | GraphNode] = {}
        read: list[Symbol] = []
        for symbol, piece in cutter.pieces(self.outputs).items():
            if isinstance(piece, Cone):
                _warn_if_costly(piece, self.size, starts[-1])
                self.pieces[symbol] = _CompiledCone(piece, self.starts)
                read += [part.symbol for part in piece.inputs]
            else:
                self.pieces[symbol] = piece
                read += _indices_of(piece)
        self._read = list(dict.fromkeys(read))
        outputs = [*self._read, *graph.outputs[len(self.outputs) :]]
        self._forward = CompiledGraph(prune(graph, outputs, keep_effects=False))

    def at(self, arrays: Sequence[np.ndarray], subspace: Subspace) -> "Jacobian | None":
        """Return the Jacobian at these inputs, or None if a condition of the expansion fails."""
        results = self._forward(arrays, CPU)
        if not all(results[len(self._read) :]):
            return None
        values = dict(zip(self._read, map(np.asarray, results), strict=False))
        return Jacobian(self, values, subspace)


class Jacobian:
    """The Jacobian of the outputs, laid end to end, at one point and within a subspace."""

    def __init__(
        self, plan: JacobianPlan, values: Mapping[Symbol, np.ndarray], subspace: Subspace
    ) -> None:
        self.shape = (plan.size, subspace.dimension)
        self.subspace = subspace
        self._plan = plan
        self._values = values
        self._of_shared: dict[Symbol, np.ndarray] = {}
        self._origins: dict[GraphNode, np.ndarray] = {}

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Compute these rows, in float64."""
        return self._rows_of(self._plan.outputs, start, stop)

    def _rows_of(self, values: Sequence[Symbol], start: int, stop: int) -> np.ndarray:
        block = np.zeros((stop - start, self.shape[1]))
        pending: defaultdict[Symbol, list[_Entries]] = defaultdict(list)
        offset = 0
        for value in values:
            own = np.arange(max(start, offset), min(stop, offset + size_of(value)))
            pending[value].append(_Entries(own - start, own - offset, np.ones(len(own))))
            offset += size_of(value)
        for symbol, piece in self._plan.pieces.items():
            entries = _joined(pending.pop(symbol, ()))
            if not len(entries.rows):
                continue
            if isinstance(piece, GraphNode):
                sent = self._through_move(piece, entries)
            else:
                sent = self._through_cone(piece, entries, block)
            for operand, found in sent:
                pending[operand].append(found)
        for parameter, first in self._plan.starts.items():
            rows, elements, weights = _joined(pending[parameter])
            columns = self.subspace.vectors[first + elements]
            np.add.at(block, (rows, columns), weights * self.subspace.weights[first + elements])
        return block

    def _through_move(
        self, node: GraphNode, entries: _Entries
    ) -> Iterator[tuple[Symbol, _Entries]]:
        indices = _indices_of(node)
        operands = node.inputs[: len(node.inputs) - len(indices)]
        # Elements are numbered from 1, since the op may also fill in zeros.
        starts = list(accumulate(map(size_of, operands), initial=1))
        if node not in self._origins:
            assert node.op is not None
            numbers = [
                np.arange(start, start + size_of(x)).reshape(x.shape)
                for start, x in zip(starts, operands, strict=False)
            ]
            moved = node.op.run([*numbers, *map(self._values.get, indices)], node.attrs)
            self._origins[node] = np.ravel(moved)
        origins = self._origins[node][entries.elements]
        for start, x in zip(starts, operands, strict=False):
            is_own = (start <= origins) & (origins < start + size_of(x))
            yield x, entries._replace(elements=origins - start).where(is_own)

    def _through_cone(
        self, cone: "_CompiledCone", entries: _Entries, block: np.ndarray
    ) -> Iterator[tuple[Symbol, _Entries]]:
        """Add what reaches the parameters and shared values to `block`, and yield the rest."""
        for rows, positions, seeds in _calls(cone.root, entries, cone.batch):
            gradients, cotangents = cone.run(self._values, positions, seeds)
            if gradients is not None:
                _add_rows(block, rows, self.subspace.project(gradients))
            for (symbol, axis), cotangent in zip(cone.handed_on, cotangents, strict=True):
                if axis is None:
                    _add_rows(block, rows, cotangent @ self._shared(symbol))
                    continue
                pairs, features = np.nonzero(cotangent[: len(rows)])
                before, _, after = shape = _around(Part(symbol, axis))
                outer, inner = np.unravel_index(features, (before, after))
                elements = np.ravel_multi_index((outer, positions[pairs], inner), shape)
                yield symbol, _Entries(rows[pairs], elements, cotangent[pairs, features])

    def _shared(self, symbol: Symbol) -> np.ndarray:
        if symbol not in self._of_shared:
            self._of_shared[symbol] = self._rows_of([symbol], 0, size_of(symbol))
        return self._of_shared[symbol]


class _CompiledCone:
    """A cone's backward pass, for a `batch` of its rows with a seed each.

    Attributes:
        handed_on: The inputs, other than whole parameters, whose cotangents it gives.
    """

    def __init__(self, cone: Cone, starts: Mapping[Symbol, int]) -> None:
        self.root = cone.root
        self._inputs = cone.inputs
        varying = list(compress(cone.inputs, cone.varying))
        parameters = [Part(symbol, None) for symbol in starts]
        self.handed_on = [part for part in varying if part not in parameters]
        self._reaches_parameters = len(self.handed_on) < len(varying)
        held = [*starts, *(out for node in cone.graph.nodes for out in node.outputs)]
        room = _CALL_BYTES // (8 * sum(map(size_of, held)))
        # Equal calls, since a short one is padded.
        calls = math.ceil(size_of(cone.root.symbol) / max(room, 1))
        self.batch = math.ceil(size_of(cone.root.symbol) / calls)

        backward = vjp_graph(cone.graph, [x.type for x in cone.inputs], (True,), cone.varying)

        def flattened(*inputs: Value) -> list[Value]:
            found = {
                part: reshaped(astype(x, float64), (size_of(part.type),))
                for part, x in zip(varying, evaluate(backward, inputs), strict=True)
            }
            results = [found[part] for part in self.handed_on]
            if self._reaches_parameters:
                zeros = (full((size_of(x.type),), 0, float64) for x in parameters)
                results.append(prim.concat(*map(found.get, parameters, zeros), axis=0))
            return results

        types = list(map(type_of, backward.inputs))
        one = trace(flattened, types)
        batched = (*(part.axis is not None for part in cone.inputs), True)
        graph, _ = batch_graph(one, types, batched, self.batch, (True,) * len(one.outputs))
        self._compiled = CompiledGraph(graph)

    def run(
        self, values: Mapping[Symbol, np.ndarray], positions: np.ndarray, seeds: np.ndarray
    ) -> tuple[np.ndarray | None, list[np.ndarray]]:
        """Return the rows' gradients, if the cone reaches a parameter, and the other cotangents."""

        def argument(part: Part) -> np.ndarray:
            value = values[part.symbol]
            if part.axis is None:
                return value
            return np.moveaxis(value, part.axis, 0)[positions].reshape(self.batch, *part.type.shape)

        shape, dtype = self.root.type
        arguments = [*map(argument, self._inputs), seeds.astype(dtype).reshape(self.batch, *shape)]
        results = list(map(np.asarray, self._compiled(arguments, CPU)))
        return (results.pop() if self._reaches_parameters else None), results


def _warn_if_costly(cone: Cone, rows: int, columns: int) -> None:
    """Warn of a cone over all the points, if its passes outweigh the Gram matrix and take long."""
    symbol, axis = cone.root
    work = min(rows, size_of(symbol)) * sum(map(work_of, cone.graph.nodes))
    if axis is None and work > max(_NOTICEABLE_WORK, rows * columns * min(rows, columns)):
        warnings.warn(
            f"LevenbergMarquardt: {symbol.node.type} (at {symbol.node.line}) is not known to keep "
            "the points apart. So each residual costs a backward pass over them all, which is "
            "slow. SSBroyden does not mind.",
            stacklevel=1,
        )


def _calls(
    root: Part, entries: _Entries, batch: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Group entries into pairs of a row of the Jacobian and a row of `root`, with a seed each.

    Yields the two kinds of row and the seeds, `batch` pairs at a time. The last two are padded.
    """
    before, length, after = _around(root)
    outer, position, inner = np.unravel_index(entries.elements, (before, length, after))
    keys, pairs = np.unique(entries.rows * length + position, return_inverse=True)
    order = np.argsort(pairs, kind="stable")
    firsts = range(0, len(keys), batch)
    groups = np.split(order, np.searchsorted(pairs[order], firsts[1:]))
    for first, group in zip(firsts, groups, strict=True):
        seeds = np.zeros((batch, before, after))
        np.add.at(seeds, (pairs[group] - first, outer[group], inner[group]), entries.weights[group])
        rows, positions = np.divmod(keys[first : first + batch], length)
        yield rows, np.resize(positions, batch), seeds


def _around(part: Part) -> tuple[int, int, int]:
    """Count the elements before a part's axis, along it and after it."""
    shape = list(map(int, part.symbol.shape))
    if part.axis is None:
        return 1, 1, math.prod(shape)
    return math.prod(shape[: part.axis]), shape[part.axis], math.prod(shape[part.axis + 1 :])


def _add_rows(block: np.ndarray, rows: np.ndarray, terms: np.ndarray) -> None:
    """Add the first of the `terms` to these rows of `block`, which are sorted and may repeat."""
    terms = terms[: len(rows)]
    steps = np.diff(rows, prepend=rows[0] - 1)
    if (steps == 1).all():
        block[rows[0] : rows[-1] + 1] += terms
    else:
        firsts = np.flatnonzero(steps)
        block[rows[firsts]] += np.add.reduceat(terms, firsts)


def _joined(parts: Sequence[_Entries]) -> _Entries:
    empty = _Entries(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    return _Entries(*map(np.concatenate, zip(empty, *parts, strict=True)))


def _indices_of(move: GraphNode) -> Sequence[Symbol]:
    return move.inputs[1:] if move.op is prim.gather else ()
