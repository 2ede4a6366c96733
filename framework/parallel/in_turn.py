"""`pmap` for debugging: each replica runs the Python function eagerly, and yields to the next at a collective."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import prim
from framework import tree
from framework.core import random
from framework.core.axes import MappedAxis, mapped_axes, mapping
from framework.core.levels import Wrapper, new_level
from framework.core.node import Node
from framework.core.taped import Taped
from framework.core.tensor import wrap
from framework.func.mapping import MappedArguments
from framework.func.scope import Function, numeric_leaves
from framework.jit.switches import RUN_EAGERLY
from framework.ops.arguments import as_value
from framework.parallel.exchanges import Exchange, stacked
from framework.parallel.on_threads import DRAWS_OF_ONE_CALL
from framework.parallel.teams import DivergedError, Team, membership
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import type_of
from prim.value import Value


class _Position(Wrapper):
    """A replica's place. It catches an exchange once the replica's own transforms have dealt with it.

    The transforms around the whole map then see ordinary ops on the values of all the replicas.
    """

    __slots__ = ("dtype", "rank", "shape", "team")

    def __init__(self, team: Team, rank: int, level: int) -> None:
        self.inner, self.team, self.rank, self.level = np.asarray(rank, np.int64), team, rank, level
        self.shape, self.dtype = type_of(self.inner)

    def is_running(self) -> bool:
        return membership(self.team.name) == (self.team, self.rank)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if not (isinstance(op, Exchange) and self.is_running()):
            return op(*[x.inner if type(x) is _Position else x for x in operands], **attrs)
        x, draws = operands[0], random.STATE._held
        result = op.met(self.team, self.rank, x, attrs)
        random.STATE._held = draws
        if type(x) is not Taped or (type(result) is Taped and result.level != x.level):
            return result
        sources = result.source if type(result) is Taped else None, x.source
        inner, known = result.inner if type(result) is Taped else result, type_of(result)
        node = Node(
            _fork,
            [known, type_of(x)],
            {"op": op, "position": self, "attrs": attrs},
            [known],
            sources,
        )
        return Taped(inner, (node, 0), x.level)


class _Fork(Op):
    """Only ever on a tape that the replicas share with the code around them.

    A sweep from outside follows the result to every replica's operand. One that a replica makes
    gets its own operand's cotangent by another exchange, as it would on a thread of its own.
    """

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if attrs["position"].is_running():
            return [None, attrs["op"].transpose(cotangent, attrs["position"], attrs["attrs"])]
        return [cotangent, None]


_fork = _Fork("fork", doc="", kernel=lambda result, _, **__: result)


def call_in_turn(
    fun: Function, arguments: MappedArguments, name: Hashable
) -> tuple[list[Value], tree.Structure]:
    """The results of all replicas, each stacked along axis 0, and the structure of one replica's."""
    axis, level, draws = (
        MappedAxis(name, arguments.size, "in turn"),
        new_level(),
        random.STATE._held,
    )
    team = Team(name, int(axis.size), in_turn=True)

    def replica(rank: int) -> tuple[list[Value], tree.Structure]:
        # Every replica counts its random draws from the same start, as compiled ones do.
        random.STATE._held = draws
        RUN_EAGERLY.set(True)
        args, kwargs = arguments.rebuilt(
            {k: wrap(prim.gather(x, np.asarray(rank))) for k, x in arguments.stacks.items()}
        )
        with mapping(axis, _Position(team, rank, level)):
            leaves, structure = numeric_leaves("pmap: the function's result", fun(*args, **kwargs))
        return [as_value(leaf) for leaf in leaves], structure

    values, structures = zip(*team.run(replica), strict=True)
    if random.STATE._held is not draws and all(outer.backend == "vmap" for outer in mapped_axes()):
        random.STATE._held = draws + DRAWS_OF_ONE_CALL
    if (
        len(
            {
                (structure, *map(type_of, own))
                for own, structure in zip(values, structures, strict=True)
            }
        )
        != 1
    ):
        raise DivergedError(
            "pmap: the replicas returned results of different structures, shapes or dtypes."
        )
    return [stacked(of_all) for of_all in zip(*values, strict=True)], structures[0]
