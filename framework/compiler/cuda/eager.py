"""Runs one op on a GPU, by the same kernels that a compiled graph would have for it."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.compiler.cuda.complex_views import COMPLEX_VIEWS
from framework.compiler.cuda.linalg import apply_solver, has_solver
from framework.compiler.cuda.routine import Routine
from framework.compiler.cuda.schedule import Schedule, stays_on_device
from framework.compiler.native.device import restate_for_device
from framework.compiler.passes.simplify import Simplifier
from framework.core.cuda_driver import OPTIONS
from framework.core.device_array import DeviceArray, dense_copy, download, upload
from framework.core.fingerprint import attribute_key
from framework.core.graph import Graph
from framework.core.lru_cache import LRUCache
from framework.core.placement import device_among, on_place
from framework.core.replay import evaluate
from framework.core.rewriting import rebuild
from framework.core.row_writes import RowKernelOp, RowWriter
from prim.dtypes import bool_, int64, is_complex
from prim.errors import user_line
from prim.families import Composite
from prim.layout import astype, expand_dims, reshaped
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import type_of

# Takes the operands, and returns the result or None to leave the op to its own kernel.
_Plan: TypeAlias = Callable[[Sequence[DeviceArray]], Any]

_plans: LRUCache[Hashable, _Plan] = LRUCache(4096)


def run_op(op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
    """Apply an op to operands of which some are on a GPU. Any others are constants of a rule."""
    if isinstance(op, Composite):
        return op.decompose(operands, attrs)
    first = operands[0]
    if all(type(x) is DeviceArray and x.place is first.place for x in operands):
        place = first.place
        arrays = list(operands)
    else:
        place = device_among(op.name, operands)
        arrays = [on_place(x, place) for x in op.typed(operands)]
    if op in (prim.identity, prim.stop_gradient) and arrays[0].memory.is_foreign:
        op = dense_copy  # Or a clone would change with its source.
    layouts = [(x.shape, x.strides, x.dtype) for x in arrays]
    key = (op, place, OPTIONS.tf32, attribute_key(tuple(attrs.items())) if attrs else (), *layouts)
    plan = _plans.get(key) or _plans.put(key, _plan(op, arrays, attrs))
    result = plan(arrays)
    return _on_the_host(op, arrays, attrs) if result is None else result


def _plan(op: Op, arrays: Sequence[DeviceArray], attrs: Attrs) -> _Plan:
    if op in COMPLEX_VIEWS:
        op.result_type(arrays, attrs)
        return lambda arrays: COMPLEX_VIEWS[op](*arrays)
    if any(map(is_complex, arrays)) or (op is prim.cast and attrs["dtype"].kind == "c"):
        return _in_parts(op, arrays, attrs)
    if not stays_on_device(op, arrays, attrs):
        return lambda _: None
    inferred = op.result_type(arrays, attrs)
    types = inferred if op.multiple else [inferred]
    place = arrays[0].place
    if op is prim.nonzero:
        return _nonzero
    if isinstance(op, RowKernelOp | RowWriter):
        return lambda arrays: op.kernel(*arrays, **attrs)
    if all(0 in shape for shape, _ in types):
        return lambda _: _as_result(op, [upload(np.empty(*x), place) for x in types])
    if not all(x.size for x in arrays):
        if op is prim.concat:
            return lambda arrays: op.run([x for x in arrays if x.size], attrs)
        return lambda _: None
    if has_solver(op, len(arrays)):
        return partial(apply_solver, op, attrs=attrs)
    graph = _graph_of(op, arrays, attrs, Simplifier(rewriting=False, final=True))
    graph, _, risks = restate_for_device(graph, Simplifier(rewriting=False, final=True))
    schedule = Schedule(graph, [x.strides for x in arrays])
    return partial(_run, op, Routine(schedule, place, len(risks), replayed=False), len(types))


def _graph_of(op: Op, arrays: Sequence[DeviceArray], attrs: Attrs, into: Graph) -> Graph:
    def apply(*values: Any) -> Any:
        result = op(*values, **attrs)
        return result if op.multiple else [result]

    return rebuild(apply, map(type_of, arrays), into)


def _in_parts(op: Op, arrays: Sequence[DeviceArray], attrs: Attrs) -> _Plan:
    """Run a complex op as the real ones that the compiler would make of it, if there are any."""
    if op is dense_copy:
        return lambda arrays: prim.as_complex(dense_copy(prim.as_real(*arrays)))
    graph = _graph_of(op, arrays, attrs, Simplifier(rewriting=False))
    if any(node.op is op and any(map(is_complex, node.inputs)) for node in graph.nodes):
        return lambda _: None
    return lambda arrays: evaluate(graph, arrays)[0]


def _run(op: Op, routine: Routine, count: int, arrays: Sequence[DeviceArray]) -> Any:
    results = routine(arrays)
    return _as_result(op, results[:count]) if all(results[count:]) else None


def _as_result(op: Op, results: Sequence[Any]) -> Any:
    return tuple(results) if op.multiple else results[0]


def _nonzero(arrays: Sequence[DeviceArray]) -> Any:
    """Find the positions on the GPU. Only their number, which decides a shape, is read."""
    (x,) = arrays
    if not x.size or not x.ndim:
        return upload(prim.nonzero.kernel(download(x)), x.place)
    counts = prim.cumsum(astype(astype(reshaped(x, [x.size]), bool_), int64), axis=0)
    total = download(prim.slice_axis(counts, axis=0, start=x.size - 1, size=1, step=1)).item()
    positions = prim.searchsorted(counts, np.arange(total), right=True)
    strides = np.array([np.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)], int64)
    return prim.remainder(prim.floor_divide(expand_dims(positions, 1), strides), np.array(x.shape))


def _on_the_host(op: Op, arrays: Sequence[DeviceArray], attrs: Attrs) -> Any:
    results = op.run(list(map(download, arrays)), attrs, observed=True)
    if any(x.size for x in arrays):
        warnings.warn(
            f"{op.name} has no GPU kernel for these operands, so they were copied to the host "
            f"and back (at {user_line()}).",
            RuntimeWarning,
            stacklevel=1,
        )
    place = arrays[0].place
    return _as_result(op, [upload(x, place) for x in (results if op.multiple else [results])])
