"""Notes on derivatives that were expanded as a function was traced, for `explain` to report."""

from enum import StrEnum
from typing import NamedTuple

from framework.core.graph import Graph
from prim.errors import source_line
from prim.operand import RECORDER


class Cause(StrEnum):
    """Why a transform's derivative was not left for the compiler."""

    BATCHED_DIRECTIONS = "its directions travel as one batch"
    OPAQUE_OP = "it passes through an op that has effects, holds a graph or has no forward rule"
    TAPE = "the function switches the tape or hooks a gradient"
    OUTER_TRANSFORM = "another transform is applied to it"
    DECOMPOSED = "it is decomposed, by prim_guard, a switch or an outer gradient"


class Expansion(NamedTuple):
    """One call of a transform at the user's `line`, and the op that was in the way, if one was."""

    transform: str
    cause: Cause
    line: str | None
    op: str | None = None


def note_expansion(transform: str, cause: Cause, op: str | None = None) -> None:
    """Add a note to the graph that is being recorded, if there is one."""
    graph = RECORDER.get()
    if isinstance(graph, Graph):
        graph.notes[Expansion(transform, cause, source_line(), op)] = None
