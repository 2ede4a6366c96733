"""`pmap` for debugging: each replica runs eagerly, and yields to the next at a collective."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import prim
from framework import tree
from framework.core import random
from framework.core.levels import Wrapper, new_level
from framework.core.mapped_axes import MappedAxis, mapped_axes, mapping
from framework.core.taped import Taped, record
from framework.core.tensor import store, stored, wrap
from framework.func.arguments import Function, numeric_leaves
from framework.func.mapping import MappedArguments
from framework.jit.switches import RUN_EAGERLY
from framework.ops.arguments import as_value
from framework.parallel.exchanges import Exchange, stacked
from framework.parallel.on_threads import DRAWS_OF_ONE_CALL
from framework.parallel.teams import DivergedError, Team, membership
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import type_of
from prim.value import Value


class _ReplicaIndex(Wrapper):
    """A replica's position. It catches an exchange once the replica's own transforms are done.

    The transforms around the whole map then see ordinary ops on the values of all the replicas.
    """

    __slots__ = ("dtype", "rank", "shape", "team")

    def __init__(self, team: Team, rank: int, level: int) -> None:
        self.inner = np.asarray(rank, np.int64)
        self.team = team
        self.rank = rank
        self.level = level
        self.shape, self.dtype = type_of(self.inner)

    def is_running(self) -> bool:
        return membership(self.team.name) == (self.team, self.rank)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if not (isinstance(op, Exchange) and self.is_running()):
            return op(*[x.inner if type(x) is _ReplicaIndex else x for x in operands], **attrs)
        sent = operands[0]
        # The other replicas run, and may draw, while this one waits.
        rng_state = stored(random.STATE)
        result = op.exchange(self.team, self.rank, sent, attrs)
        store(random.STATE, rng_state)
        if type(sent) is not Taped or (type(result) is Taped and result.level != sent.level):
            return result
        source = None
        if type(result) is Taped:
            source = result.source
            result = result.inner
        types = [type_of(result), type_of(sent)]
        fork_attrs = {"op": op, "position": self, "attrs": attrs}
        sources = source, sent.source
        return record(_fork, types, fork_attrs, types[:1], sources, result, sent.level)


class _Fork(Op):
    """Gives an exchange two ways back, on a tape that the replicas share with the code around them.

    A backward pass from outside follows the result to every replica's operand. One that a replica
    makes gets its own operand's cotangent by another exchange, as it would on a thread of its own.
    """

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        if attrs["position"].is_running():
            return [None, attrs["op"].transpose(cotangent, attrs["position"], attrs["attrs"])]
        return [cotangent, None]


_fork = _Fork("fork", doc="", kernel=lambda result, _, **__: result)


def call_in_turn(
    function: Function, arguments: MappedArguments, name: Hashable
) -> tuple[list[Value], tree.Structure]:
    """Return all replicas' results, each stacked along axis 0, and the structure of one's."""
    axis = MappedAxis(name, arguments.size, "in turn")
    level = new_level()
    rng_state = stored(random.STATE)
    team = Team(name, int(axis.size), in_turn=True)

    def replica(rank: int) -> tuple[list[Value], tree.Structure]:
        # Every replica counts its random draws from the same start, as compiled ones do.
        store(random.STATE, rng_state)
        RUN_EAGERLY.set(True)
        examples = {k: wrap(prim.gather(x, np.asarray(rank))) for k, x in arguments.stacks.items()}
        args, kwargs = arguments.rebuilt(examples)
        with mapping(axis, _ReplicaIndex(team, rank, level)):
            returned = function(*args, **kwargs)
            leaves, structure = numeric_leaves("pmap: the function's result", returned)
        return [as_value(leaf) for leaf in leaves], structure

    results = team.run(replica)
    has_drawn = stored(random.STATE) is not rng_state
    if has_drawn and all(outer.backend == "vmap" for outer in mapped_axes()):
        store(random.STATE, rng_state + DRAWS_OF_ONE_CALL)
    if len({(structure, *map(type_of, values)) for values, structure in results}) != 1:
        raise DivergedError(
            "pmap: the replicas returned results of different structures, shapes or dtypes."
        )
    rows, structures = zip(*results, strict=True)
    return [stacked(column) for column in zip(*rows, strict=True)], structures[0]
