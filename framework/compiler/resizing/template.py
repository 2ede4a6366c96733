"""Turns a result that holds traced values into a function that fills in others."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from operator import itemgetter
from types import NoneType
from typing import Any, TypeAlias

import numpy as np

from framework.compiler.resizing.traced import Tape, Traced
from framework.core.graph import Graph, append_typed
from prim.op import Op
from prim.shapes import type_of

# Builds a value from the slots of a tape.
Template: TypeAlias = Callable[[Sequence[Any]], Any]


class Unsized:
    """Holds an object that is the same for all sizes, so that a template need not look inside."""

    def __init__(self, held: object) -> None:
        self.held = held


_ATOMS = (NoneType, int, float, str, np.ndarray, np.generic, np.dtype, Enum, Op, type, Unsized)


class OpaqueError(TypeError):
    """An object might hide a traced value, which no template could then replace."""


def make_template(result: Any, tape: Tape, source: Graph) -> Template:
    """Make the template of a result that was made from `source`.

    Raises `OpaqueError` for an object that cannot be looked into, unless `source` held it already.
    """
    older = {id(leaf) for leaf in _leaves(source)}
    return _Builder(tape, older).build(result) or _constant(result)


class _Builder:
    def __init__(self, tape: Tape, older: set[int]) -> None:
        self._tape = tape
        self._older = older

    def build(self, value: Any) -> Template | None:
        """Return None for a value that is the same for all sizes."""
        if isinstance(value, Traced):
            return itemgetter(value.slot) if value.tape is self._tape else _constant(value.value)
        if isinstance(value, Graph):
            return self._of_graph(value)
        if (opened := _open(value)) is not None:
            return self._of_container(*opened)
        if isinstance(value, _ATOMS) or id(value) in self._older:
            return None
        raise OpaqueError(f"A {type(value).__name__} is not plain data.")

    def _of_container(self, items: Sequence[Any], close: Callable[..., Any]) -> Template | None:
        holes = [(k, part) for k, item in enumerate(items) if (part := self.build(item))]
        if not holes:
            return None
        blank = list(items)
        for k, _ in holes:
            blank[k] = None

        def fill(slots: Sequence[Any]) -> Any:
            filled = blank.copy()
            for k, part in holes:
                filled[k] = part(slots)
            return close(filled)

        return fill

    def _of_graph(self, graph: Graph) -> Template | None:
        symbols = [*graph.inputs, *(out for node in graph.nodes for out in node.outputs)]
        numbers = {x: k for k, x in enumerate(symbols)}
        wiring = [(node.op, node.line, [numbers[x] for x in node.inputs]) for node in graph.nodes]
        outputs = [numbers[x] for x in graph.outputs]
        notes = graph.notes
        input_types = [type_of(x) for x in graph.inputs]
        details = [(node.attrs, [type_of(out) for out in node.outputs]) for node in graph.nodes]

        def close(parts: Sequence[Any]) -> Graph:
            copy = Graph()
            copy.notes = dict(notes)
            values = list(map(copy.add_input, parts[0]))
            for (op, line, operands), (attrs, types) in zip(wiring, parts[1], strict=True):
                assert op is not None
                copy.line = line
                inputs = [values[k] for k in operands]
                values += append_typed(copy, op, inputs, attrs, types).outputs
            copy.outputs = [values[k] for k in outputs]
            return copy

        return self._of_container([input_types, details], close)


def _open(value: Any) -> tuple[Sequence[Any], Callable[[Iterable[Any]], Any]] | None:
    """Return a container's items and a function that makes one like it, or None for a leaf."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return value, getattr(kind, "_make", kind)
    if isinstance(value, Mapping):
        return list(value.items()), dict
    if dataclasses.is_dataclass(kind):
        fields = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(kind)]
        return fields, lambda pairs: kind(**dict(pairs))
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Graph):
        value = [node.attrs for node in value.nodes]
    if (opened := _open(value)) is None:
        yield value
    else:
        for item in opened[0]:
            yield from _leaves(item)


def _constant(value: Any) -> Template:
    return lambda _: value
