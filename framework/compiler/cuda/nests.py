"""Lays fused ops out over blocks and threads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import prim
from framework.compiler.cuda.launches import SHARED_BYTES, THREADS, Launch, divisor, thread_each
from framework.compiler.cuda.nest_kernel import BYTES_PER_REDUCTION, Access, NestKernel, Reduction
from framework.compiler.fusion.fuser import LoopMaker
from framework.compiler.fusion.nest import Instruction, Nest, describe_ops
from framework.compiler.fusion.views import Buffer, View
from framework.compiler.llvm.reductions import total_dtype

_WARP = 32
# A thread waits for memory at each term, so it gets few. With more than the longest run, the terms
# are spread over blocks, whose partial results a second launch reduces.
_TERMS_PER_THREAD = 2
_LONGEST_RUN = 16
# So many blocks keep any GPU busy.
_ENOUGH_BLOCKS = 1024


class _Teams(NamedTuple):
    """How a reduction is spread: threads for each result, results in a block, and partial sums."""

    size: int
    per_block: int
    parts: int


def nest_launches(nest: Nest, may_split: bool = True) -> Iterator[Launch]:
    """Yield the nest's launch, and any that finishes its reductions."""
    shape = nest.shape
    axes = range(len(shape))
    reduced = [k for k in axes if nest.reductions and nest.reductions[0][2].strides[k] == 0]
    kept = [k for k in axes if k not in reduced]
    stored = [view for _, view in nest.stores]
    kernel, integers = _describe(nest, [*nest.loads, *stored], kept, reduced)
    names = [instruction.op.name for instruction in nest.instructions]
    names += [name for name, *_ in nest.reductions] + ["gather"] * len(nest.lookups)
    label = f"loop {list(shape)}: {describe_ops(names)}"
    results = math.prod(shape[k] for k in kept)
    if not nest.reductions:
        yield thread_each(results, kernel, nest.loads, stored, integers, label)
        return

    terms = math.prod(shape[k] for k in reduced)
    along_terms = axes[-1] in reduced
    teams = _teams(results, terms, along_terms, len(nest.reductions), may_split)
    targets = [view for *_, view in nest.reductions]
    if teams.parts > 1:
        dtypes = [total_dtype(name, view.dtype) for name, _, view in nest.reductions]
        targets = [Buffer((teams.parts, results), dtype).view() for dtype in dtypes]
    pairs = zip(nest.reductions, targets, strict=True)
    reductions = tuple(Reduction(name, value, target.dtype) for (name, value, _), target in pairs)
    kernel = replace(kernel, reductions=reductions, along_terms=along_terms, shares=teams.size > 1)
    integers += [results, terms, teams.per_block, teams.size, teams.size * teams.parts]
    integers += divisor(teams.size if along_terms else teams.per_block)
    grid = -(-results // teams.per_block), teams.parts
    threads = teams.size * teams.per_block
    yield Launch(kernel, nest.loads, [*stored, *targets], integers, grid, threads, label)
    if teams.parts > 1:
        yield from nest_launches(_reduce_partials(nest, targets), may_split=False)


# A thread has 255 registers, and holds all that it has loaded at once.
GPU_LOOPS = LoopMaker(nest_launches, instructions=768, streams=48)


def copy_launches(source: View, destination: View) -> Iterator[Launch]:
    """Yield the launch that copies between two views of one shape."""
    copy = Instruction(prim.identity, (0,), ())
    return nest_launches(Nest(source.shape, [source], [copy], [(1, destination)]))


def _describe(
    nest: Nest, views: Sequence[View], kept: list[int], reduced: list[int]
) -> tuple[NestKernel, list[int]]:
    """Make the kernel, but for its reductions, and the integers with which it finds elements."""
    patterns: dict[tuple[int, ...], int] = {}
    accesses = []
    for k, view in enumerate(views):
        strides = tuple(view.strides[axis] for axis in (*kept, *reduced))
        rows = nest.lookups[k].rows if k in nest.lookups else None
        accesses.append(Access(view.dtype, patterns.setdefault(strides, len(patterns)), rows))
    kernel = NestKernel(
        kept=len(kept),
        reduced=len(reduced),
        patterns=tuple(tuple(k for k, stride in enumerate(x) if stride) for x in patterns),
        accesses=tuple(accesses),
        instructions=tuple(nest.instructions),
        stores=tuple(value for value, _ in nest.stores),
    )
    integers = [number for axis in kept[1:] + reduced[1:] for number in divisor(nest.shape[axis])]
    integers += [stride for strides in patterns for stride in strides if stride]
    integers += [lookup.stride for _, lookup in sorted(nest.lookups.items())]
    return kernel, integers


def _teams(results: int, terms: int, along_terms: bool, reductions: int, may_split: bool) -> _Teams:
    if reductions * BYTES_PER_REDUCTION > SHARED_BYTES:
        largest = 1
    elif along_terms:
        largest = _WARP if results >= _ENOUGH_BLOCKS else THREADS
    else:
        # The threads of a warp then read adjacent elements.
        largest = THREADS // min(results, _WARP)
    size = max(1, min(largest, terms // _TERMS_PER_THREAD))
    per_block = min(results, THREADS // size)
    if not may_split or terms <= size * _LONGEST_RUN:
        return _Teams(size, per_block, 1)
    blocks = -(-results // per_block)
    parts = min(terms // (size * _TERMS_PER_THREAD), -(-_ENOUGH_BLOCKS // blocks))
    return _Teams(size, per_block, parts)


def _reduce_partials(nest: Nest, partials: Sequence[View]) -> Nest:
    parts, results = partials[0].shape
    shape = (parts, results) if results > 1 else (parts,)
    reductions = [
        (name, k, view.buffer.view(shape[1:]).broadcast(shape))
        for k, (name, _, view) in enumerate(nest.reductions)
    ]
    return Nest(shape, [partial.buffer.view(shape) for partial in partials], reductions=reductions)
