"""`Program`: a graph with named inputs, from which any value can be fetched."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from framework.compiler.decisions import Explanation
from framework.core import tree
from framework.core.lru_cache import LRUCache
from framework.core.parameter import Parameter
from framework.core.pruning import has_effects
from framework.core.random import STATE
from framework.core.symbol import GraphNode, Symbol
from framework.core.tensor import Tensor, stored, wrap
from framework.programs import drawing
from framework.programs.copying import copy_as_primitives, copy_nodes, training_only
from framework.programs.fetch_plan import FetchPlan
from framework.programs.listing import Listing
from framework.programs.recorder import StaticRecorder
from framework.programs.state import assign, renumbered, state_of
from framework.storage.files import File, write_atomically
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import type_of
from prim.value import Value

if TYPE_CHECKING:
    import networkx

_PLANS_KEPT = 32
_MAX_OPS_DRAWN = 500


class Program(StaticRecorder):
    """Ops recorded under `program_guard`, for an `Executor` to run.

    Parameters live in their tensors, so Programs that use the same ones see each other's updates.
    """

    def __init__(self) -> None:
        super().__init__()
        # The names given out, now or later, by the Programs that this one is a copy of.
        self._inherited_names: list[dict[Symbol, str]] = []
        # The tensors that those Programs update.
        self._inherited_state: set[Tensor] = set()
        self._plans: LRUCache[tuple[tuple[Symbol, ...], bool], FetchPlan] = LRUCache(_PLANS_KEPT)

    @property
    def ops(self) -> list[GraphNode]:
        """The nodes in order. Each has a `type`, `inputs`, `outputs` and `attrs`."""
        return list(self.nodes)

    def global_block(self) -> Program:
        """Return the Program itself: branches and loop bodies are attributes of their nodes."""
        return self

    @property
    def num_blocks(self) -> int:
        """One: the Program is its own only block."""
        return 1

    def list_vars(self) -> list[Tensor]:
        """List the inputs, the tensors of `state_dict()`, and the result of every op."""
        results = [wrap(out) for node in self.nodes for out in node.outputs]
        return [*map(wrap, self.feeds.values()), *self.state_dict().values(), *results]

    def state_dict(self, mode: str = "all") -> dict[str, Tensor]:
        """Return the tensors that last between runs, by name.

        `mode` is "param" for the parameters, "opt" for the rest, such as an optimizer's, or "all".
        """
        if mode not in ("all", "param", "opt"):
            raise ValueError(f"state_dict: mode must be 'all', 'param' or 'opt', not {mode!r}.")
        state = state_of(self, self._inherited_state.union(self.written))
        return {
            name: tensor
            for name, tensor in state.items()
            if mode in ("all", "param" if isinstance(tensor, Parameter) else "opt")
        }

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set the tensors that `state_dict` names, and warn of any other name in it."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"set_state_dict takes a dict, not a {type(state_dict).__name__}.")
        state = self.state_dict()
        values = renumbered(state_dict, state)
        if unused := [name for name in values if name not in state]:
            warnings.warn(f"set_state_dict: the Program has no use for {unused}.", stacklevel=2)
        assign("set_state_dict", state, values)

    def all_parameters(self) -> list[Parameter]:
        """List the parameters that the Program's ops use or set."""
        used = {symbol for node in self.nodes for symbol in node.inputs}
        return [
            tensor
            for symbol, _, tensor in self.captures
            if isinstance(tensor, Parameter) and (symbol in used or tensor in self.written)
        ]

    def var(self, name: str) -> Tensor:
        """Find the input, parameter or computed value of that name."""
        if name in self.feeds:
            return wrap(self.feeds[name])
        for names in (self._names, *self._inherited_names):
            for symbol, given in names.items():
                if given == name:
                    return wrap(self.own(symbol))
        named = [tensor for tensor in self.captured_tensors() if tensor.name == name]
        if len(named) != 1:
            count = "several parameters" if named else "no input or parameter"
            raise ValueError(
                f"The Program has {count} named {name!r}. Its inputs are {list(self.feeds)}."
            )
        return named[0]

    def clone(self, for_test: bool = False) -> Program:
        """Make a copy that shares the parameters. This Program's values can be fetched from it.

        A copy `for_test` has no backward pass and updates nothing; dropout and batch norm act as
        after `eval()`.
        """
        copy = self._start_copy()
        if for_test:
            self._copy_inference_nodes(copy)
        else:
            copy_nodes(self.nodes, copy, copy._aliases)
        return self._finish_copy(copy)

    def explain(self, feed: Mapping[str, Any] | None = None, fetch_list: Any = None) -> Explanation:
        """Say how `Executor.run` would carry out this run, and why. Nothing is updated."""
        return self.plan(fetch_list, compile=True).explain(feed)

    def to_networkx(self) -> networkx.MultiDiGraph:
        """Export a node for each input and op, and an edge for each operand.

        Each node has a `type` and a `label`.
        """
        return self._listing().to_networkx()

    def draw(self, path: File) -> None:
        """Write the graph as an SVG image, to a path or a binary file."""
        write_atomically(path, drawing.svg(self.to_networkx()).encode())

    def _repr_svg_(self) -> str | None:
        # Notebooks fall back on the text for a graph too large to take in.
        return drawing.svg(self.to_networkx()) if len(self.nodes) <= _MAX_OPS_DRAWN else None

    def __str__(self) -> str:
        return self._listing().text()

    def __repr__(self) -> str:
        return f"<Program of {len(self.nodes)} ops, with inputs {list(self.feeds)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Program cannot be pickled or deep-copied. "
            "Use clone(), or fw.static.save_inference_model."
        )

    def fetched(self, fetch_list: Any) -> tuple[Symbol, ...]:
        """Find the symbols for tensors and names, in any nesting.

        A parameter stands for its updated value.
        """
        if fetch_list is None:
            return ()
        items, _ = tree.flatten(fetch_list, lambda item: item is None)
        return tuple(map(self._fetched_symbol, items))

    def plan(self, fetch_list: Any, compile: bool) -> FetchPlan:
        """Return the plan for these fetches, cached until a write or an effect is added."""
        key = self.fetched(fetch_list), compile
        return self._plans.get(key) or self._plans.put(key, FetchPlan(self, *key))

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        result = super().append(op, inputs, attrs)
        if self._plans and has_effects(self.nodes[-1]):
            self._plans = LRUCache(_PLANS_KEPT)
        return result

    def write(self, tensor: Tensor, value: Value) -> bool:
        is_outside = super().write(tensor, value)
        if tensor in self.written:
            self._plans = LRUCache(_PLANS_KEPT)
        return is_outside

    def _fetched_symbol(self, item: Any) -> Symbol:
        tensor = self.var(item) if isinstance(item, str) else item
        if not isinstance(tensor, Tensor):
            hint = " gradients() gives None for an input that is unused or has stop_gradient=True."
            raise TypeError(
                f"Only tensors and names can be fetched, not {item!r}." + hint * (item is None)
            )
        return self._symbol(self.read(tensor, stored(tensor)))

    def _listing(self) -> Listing:
        return Listing(self, self._updates(self.written))

    def _start_copy(self) -> Program:
        """Make a Program with the same inputs and state, and no nodes yet."""
        copy = Program()
        aliases = copy._aliases
        for symbol in self.inputs:
            copy.line = symbol.node.line
            aliases[symbol] = copy.add_input(type_of(symbol))
        copy.feeds = {name: aliases[symbol] for name, symbol in self.feeds.items()}
        copy.shared_names = dict(self.shared_names)
        copy.captures = [c._replace(symbol=aliases[c.symbol]) for c in self.captures]
        copy._inherited_state = self._inherited_state.union(self.written)
        copy.guards = list(self.guards)
        copy.written = dict(self.written)
        copy.notes = dict(self.notes)
        copy.initialises = self.initialises
        copy.stand_ins = dict(self.stand_ins)
        copy._training = self._training
        return copy

    def _copy_inference_nodes(self, copy: Program) -> None:
        copy.written = {tensor: value for tensor, value in self.written.items() if tensor is STATE}
        copy.guards = []
        false = None
        if self._training is not None:
            false = copy.own(np.asarray(False))
            copy._aliases[self.own(stored(self._training))] = false
        # Ops added after `minimize` read the updated parameters. The copy gives them the old ones.
        old_values = self._updates(tensor for tensor in self.written if tensor is not STATE)
        dropped = training_only(self.nodes, self._backward, old_values, self.feeds.values())
        copy_nodes(self.nodes, copy, copy._aliases, dropped, old_values, false)

    def _finish_copy(self, copy: Program) -> Program:
        """Pass on to a copy what this Program knows of its own originals."""
        copy._inherited_names = [self._names, *self._inherited_names]
        aliases = copy._aliases
        for older, symbol in self._aliases.items():
            if symbol in aliases:
                aliases[older] = aliases[symbol]
        copy.flags.inherit(self.flags)
        copy._backward = {aliases[symbol] for symbol in self._backward if symbol in aliases}
        return copy


def decompose(program: Program) -> Program:
    """Copy a Program into primitives only. The original's values can be fetched from the copy."""
    if not isinstance(program, Program):
        raise TypeError(f"decompose: expected a fw.static.Program, got a {type(program).__name__}.")
    copy = program._start_copy()
    copy_as_primitives(program, copy, copy._aliases)
    return program._finish_copy(copy)
