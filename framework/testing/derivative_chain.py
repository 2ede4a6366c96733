"""A function's derivatives, order upon order, eagerly and in a Program.

Order 0 is the outputs. Order k has one entry for each variable: the gradient of the entries of
order k - 1, weighted by random cotangents that are the same in every engine.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import prim
from framework import static
from framework.core.placement import on_host
from framework.core.places import Place
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from framework.dygraph import grad
from framework.ops.creation import zeros_like
from framework.programs.fetch_plan import FetchPlan, read_capture
from framework.testing.calls import CheckedCall, isolated
from prim.dtypes import is_inexact
from prim.errors import NotConcreteError
from prim.shapes import is_concrete

# Arrays by order, then by entry.
Orders: TypeAlias = list[list[np.ndarray]]


class DerivativeChain:
    """The derivatives of a call up to `order`, for the leaves numbered in `variables`."""

    def __init__(self, call: CheckedCall, variables: Sequence[int], order: int) -> None:
        self.call = call
        self.variables = variables
        self.order = order
        self.point = [call.arrays[leaf] for leaf in variables]
        # By (order, entry of the order below).
        self.cotangents: dict[tuple[int, int], np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def eager(self, decompose: bool, touched: Sequence[Tensor]) -> tuple[Orders, Orders]:
        """Compute every order with `create_graph`, and without, which uses fused rules."""
        with isolated(decompose, touched):
            xs = [_variable(self.call.tensor(array)) for array in self.point]
            recorded = [self.call(self._passed(xs))]
            plain = recorded[:]
            for order in range(1, self.order + 1):
                seeds = self._seeds(order, recorded[-1], lambda _, array: self.call.tensor(array))
                plain.append(_pull_back(recorded[-1], xs, seeds, create_graph=False))
                recorded.append(_pull_back(recorded[-1], xs, seeds, create_graph=True))
            return _arrays(recorded), _arrays(plain)

    def trace(self, decompose: bool) -> "TracedChain":
        """Record all orders in one Program, whose inputs are the variables and the cotangents."""
        program = static.Program()
        program.place = self.call.place
        feed = {}

        def fed(name: str, array: np.ndarray) -> Tensor:
            feed[name] = array
            return static.data(name, array.shape, array.dtype)

        startup = static.Program()
        with isolated(decompose), static.program_guard(program, startup):
            xs = [_variable(fed(f"variable {k}", array)) for k, array in enumerate(self.point)]
            try:
                orders = [self.call(self._passed(xs))]
            except NotConcreteError as error:
                error.add_note(
                    "check_vjp builds `func` as a Program, so it cannot branch on its arguments' "
                    "values."
                )
                raise
            if not all(is_concrete(y.shape) for y in orders[0]):
                # The data decide a size, as under a boolean mask, so only a real call can shape the
                # cotangents.
                with isolated(decompose, program.written):
                    real = self.call(
                        self._passed([_variable(self.call.tensor(array)) for array in self.point])
                    )
                    self._seeds(1, real, lambda _, array: self.call.tensor(array))
            for order in range(1, self.order + 1):
                seeds = self._seeds(order, orders[-1], fed)
                orders.append(_pull_back(orders[-1], xs, seeds, create_graph=True))
        if startup.written:
            raise ValueError(
                "check_vjp: `func` makes new parameters on each call. Build its layers outside it."
            )
        return TracedChain(program, feed, orders, self.call.place)

    def _passed(self, xs: Sequence[Tensor]) -> dict[int, Tensor]:
        # Handles of their own, in case the function changes an argument in place.
        return {
            leaf: wrap(prim.identity(x.value)) for leaf, x in zip(self.variables, xs, strict=True)
        }

    def _seeds(
        self, order: int, below: Sequence[Tensor], make: Callable[[str, Any], Tensor]
    ) -> dict[int, Tensor]:
        seeds = {}
        for entry, y in enumerate(below):
            if is_inexact(y.dtype):
                if (order, entry) not in self.cotangents:
                    # Never near zero, so that no element goes unchecked.
                    magnitudes = self._rng.uniform(0.5, 1.5, y.shape)
                    signs = self._rng.choice([-1, 1], y.shape)
                    self.cotangents[order, entry] = np.asarray(magnitudes * signs, y.dtype)
                seeds[entry] = make(f"cotangent {order}.{entry}", self.cotangents[order, entry])
        if not seeds:
            raise ValueError(
                "check_vjp: `func` returns no floating tensor, so it has no derivative. Use "
                "check_op."
            )
        return seeds


class TracedChain:
    """A derivative chain as a Program. Running it updates nothing."""

    def __init__(
        self,
        program: static.Program,
        feed: dict[str, np.ndarray],
        orders: list[list[Tensor]],
        place: Place,
    ) -> None:
        self.place = place
        self.program = program
        self._feed = feed
        self._orders = orders
        self.touched = list(program.written)
        self.captured = program.captured_tensors()
        program.written.clear()
        self.plan = FetchPlan(program, program.fetched(orders), compile=True)

    def compiled(self) -> Orders:
        return self.by_order(self.plan.run(self._feed, self.place))

    def inputs(self) -> dict[Symbol, np.ndarray]:
        """Return a value for each input of the plan's graph."""
        fed = {symbol: self._feed[name] for name, symbol in self.plan.feeds.items()}
        return fed | {x.symbol: on_host(read_capture(x)) for x in self.plan.captures}

    def named(self, prefix: str) -> list[Symbol]:
        """Return the inputs whose names start with `prefix`: "variable" or "cotangent"."""
        return [symbol for name, symbol in self.program.feeds.items() if name.startswith(prefix)]

    def by_order(self, flat: Sequence[Any]) -> list[list[Any]]:
        """Group results that are in the order of the fetches. They may stop after any order."""
        groups = []
        start = 0
        for entries in self._orders:
            if start < len(flat):
                groups.append(list(flat[start : start + len(entries)]))
            start += len(entries)
        return groups


def _variable(x: Tensor) -> Tensor:
    x.stop_gradient = False
    return x


def _pull_back(
    below: list[Tensor], xs: list[Tensor], seeds: dict[int, Tensor], create_graph: bool
) -> list[Tensor]:
    ys = [below[entry] for entry in seeds]
    found = grad(
        ys,
        xs,
        list(seeds.values()),
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return [zeros_like(x) if g is None else g for x, g in zip(xs, found, strict=True)]


def _arrays(orders: list[list[Tensor]]) -> Orders:
    return [[tensor.numpy() for tensor in entries] for entries in orders]
