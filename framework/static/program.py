"""`Program`: a graph with named inputs, from which any value can be fetched."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

import prim
from framework.core import tree
from framework.core.gradient_slot import Gradient, GradientSlot, gradient_parts
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.lru_cache import LRUCache
from framework.core.parameter import Parameter
from framework.core.program import BaseProgram
from framework.core.pruning import has_effects
from framework.core.random import STATE
from framework.core.symbol import GraphNode, Symbol
from framework.core.taped import tape_of
from framework.core.tensor import Tensor, wrap
from framework.static import drawing, listing, rewriting
from framework.static.plan import Plan
from framework.storage.files import File, write_atomically
from prim.errors import user_line
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type
from prim.value import Value

if TYPE_CHECKING:
    import networkx

_PLANS_KEPT = 32
_OPS_SHOWN = 500
# Counted over all Programs, so that a name from another one is an error and not a different value.
_name_numbers = itertools.count()


class Program(BaseProgram):
    """Ops recorded under `program_guard`, for an `Executor` to run.

    Parameters live in their tensors, so Programs that use the same ones see each other's updates.
    """

    def __init__(self) -> None:
        super().__init__()
        self.feeds: dict[str, Symbol] = {}
        # A startup Program runs once, so compiling it would not pay.
        self.initialises = False
        # For a copy: its own symbol for each symbol of the Programs that it came from.
        self._aliases: dict[Symbol, Symbol] = {}
        self._names: dict[Symbol, str] = {}
        # The names given out, now or later, by the Programs that this one is a copy of.
        self._inherited_names: list[dict[Symbol, str]] = []
        self._training: Tensor | None = None
        self._backward: set[Symbol] = set()
        self._run_gradients: dict[GradientSlot, Gradient] = {}
        self._plans = _no_plans()

    @property
    def ops(self) -> list[GraphNode]:
        """The nodes in order. Each has a `type`, `inputs`, `outputs` and `attrs`."""
        return list(self.nodes)

    def global_block(self) -> Program:
        """The Program itself: branches and loop bodies are attributes of their nodes."""
        return self

    def all_parameters(self) -> list[Parameter]:
        """The parameters that the Program's ops use or set."""
        used = {symbol for node in self.nodes for symbol in node.inputs}
        tensors = [c.tensor for c in self.captures if c.symbol in used or c.tensor in self.written]
        return [tensor for tensor in tensors if isinstance(tensor, Parameter)]

    def var(self, name: str) -> Tensor:
        """The input, parameter or computed value of that name."""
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
        """A copy that shares the parameters, and from which this Program's values can be fetched.

        One `for_test` has no backward pass and updates nothing; dropout and batch norm act as after `eval()`.
        """
        copy = self._with_same_inputs()
        if for_test:
            copy.written = {
                tensor: value for tensor, value in self.written.items() if tensor is STATE
            }
            copy.guards = []
            false = None
            if self._training is not None:
                false = copy._aliases[self.own(self._training._held)] = copy.own(np.asarray(False))
            # Ops added after `minimize` read the updated parameters, which here are the unchanged ones.
            unchanged = self._updates(tensor for tensor in self.written if tensor is not STATE)
            dropped = rewriting.training_only(
                self.nodes, self._backward, unchanged, self.feeds.values()
            )
            rewriting.copy_nodes(self.nodes, copy, copy._aliases, dropped, unchanged, false)
        else:
            rewriting.copy_nodes(self.nodes, copy, copy._aliases)
        return copy._inheriting_from(self)

    def explain(self, feed: Mapping[str, Any] | None = None, fetch_list: Any = None) -> str:
        """How the compiler would carry out this run. Nothing is updated."""
        return self.plan(fetch_list, compile=True).explain(feed)

    def to_networkx(self) -> networkx.MultiDiGraph:
        """A node for each input and op, with its `type` and `label`, and an edge for each operand."""
        return listing.to_networkx(self._shown(), self._input_names())

    def draw(self, path: File) -> None:
        """Write the graph as an SVG image, to a path or a binary file."""
        write_atomically(path, drawing.svg(self.to_networkx()).encode())

    def _repr_svg_(self) -> str | None:
        """For notebooks, which fall back on the text for a graph too large to take in."""
        return drawing.svg(self.to_networkx()) if len(self.nodes) <= _OPS_SHOWN else None

    def __str__(self) -> str:
        return listing.text(self._shown(), self._input_names(), self._updates(self.written))

    def __repr__(self) -> str:
        return f"<Program of {len(self.nodes)} ops, with inputs {list(self.feeds)}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Program cannot be pickled or deep-copied. Use clone(), or fw.static.save_inference_model."
        )

    # What follows serves the engine.

    def name_for(self, symbol: Symbol) -> str:
        if symbol not in self._names:
            self._names[symbol] = f"{symbol.node.type}.tmp_{next(_name_numbers)}"
        return self._names[symbol]

    def declare(self, name: str, known: Type) -> Symbol:
        """A new input, fed under `name`."""
        if name in self.feeds:
            raise ValueError(
                f"static.data: this Program already has an input named {name!r}, from {self.feeds[name].node.line}. "
                "Choose another name, or build in a new Program with program_guard."
            )
        self.line = user_line()
        self.feeds[name] = self.add_input(known)
        return self.feeds[name]

    def captured_tensors(self) -> list[Tensor]:
        """The outside tensors that the Program has read."""
        return list(self._stand_ins)

    def training_flag(self) -> Tensor:
        """The constant that a copy for testing replaces."""
        if self._training is None:
            self._training = wrap(self.append(prim.constant, [], {"value": np.asarray(True)}))
        return self._training

    def mark_backward(self, symbols: Iterable[Symbol]) -> None:
        """Note that these, and whatever is computed from them, serve training alone."""
        self._backward.update(symbols)

    def fetched(self, fetch_list: Any) -> tuple[Symbol, ...]:
        """The symbols for tensors and names, in any nesting. A parameter stands for its updated value."""
        symbols = []
        for item in (
            [] if fetch_list is None else tree.flatten(fetch_list, lambda item: item is None)[0]
        ):
            tensor = self.var(item) if isinstance(item, str) else item
            if not isinstance(tensor, Tensor):
                hint = (
                    " gradients() gives None for an input that is unused or has stop_gradient=True."
                )
                raise TypeError(
                    f"Only tensors and names can be fetched, not {item!r}." + hint * (item is None)
                )
            symbols.append(self._symbol(self.read(tensor, tensor._held)))
        return tuple(symbols)

    def plan(self, fetch_list: Any, compile: bool) -> Plan:
        """The cached plan for these fetches. New nodes leave it valid, unless they write or have effects."""
        key = self.fetched(fetch_list), compile
        return self._plans.get(key) or self._plans.put(key, Plan(self, *key))

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        result = super().append(op, inputs, attrs)
        if self._plans and has_effects(self.nodes[-1]):
            self._plans = _no_plans()
        return result

    def own(self, value: Value) -> Symbol:
        return super().own(self._aliases.get(value, value) if type(value) is Symbol else value)

    def write(self, tensor: Tensor, value: Value) -> bool:
        if self._owns(tensor._held):
            return False
        before, after = self.read(tensor, tensor._held), innermost(value)
        toggles = (tape_of(before) is None) != (tape_of(value) is None)
        if (
            toggles
            and after.node.op in (prim.stop_gradient, prim.identity)
            and after.node.inputs == (self._symbol(before),)
        ):
            # Freezing a parameter is no update: it holds from now on, in later Programs too.
            with recording(None):
                tensor.stop_gradient = tape_of(value) is None
            if tensor not in self.written:
                self._stand_ins[tensor] = value
                return True
        self._plans = _no_plans()
        return super().write(tensor, value)

    def elements(self, tensor: Tensor) -> Value:
        """Between runs, users look at parameters and feed constants without leaving static mode."""
        held = innermost(tensor._held)
        if type(held) is Symbol and held.node.op is prim.constant:
            return held.node.attrs["value"]
        return held

    def sets_at_once(self, tensor: Tensor, value: Any) -> bool:
        known = not isinstance(value, Tensor) or type(self.elements(value)) is not Symbol
        return known and not self.initialises and not self._owns(tensor._held)

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        # Each run starts without gradients, and keeps none.
        return self._run_gradients.get(slot)

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        self._run_gradients[slot] = gradient
        self.mark_backward(
            self._symbol(part._held) for part in gradient_parts(gradient) if self._owns(part._held)
        )

    def _owns(self, held: Value) -> bool:
        return super()._owns(held) or (
            type(data := innermost(held)) is Symbol and data in self._aliases
        )

    def _symbol(self, value: Value) -> Symbol:
        return self.own(innermost(value))

    def _updates(self, tensors: Iterable[Tensor]) -> dict[Symbol, Symbol]:
        """For the new value of each written tensor, its old one."""
        return {
            self._symbol(self.written[tensor]): self._symbol(self._stand_ins[tensor])
            for tensor in tensors
        }

    def _shown(self) -> Graph:
        """Without the captures that nothing uses, such as an optimizer's state in a copy for testing."""
        updated = (symbol for update in self._updates(self.written).items() for symbol in update)
        used = {
            *self.feeds.values(),
            *updated,
            *(symbol for node in self.nodes for symbol in node.inputs),
        }
        shown = Graph()
        shown.inputs, shown.nodes = [symbol for symbol in self.inputs if symbol in used], self.nodes
        return shown

    def _input_names(self) -> dict[Symbol, str]:
        names = {
            c.symbol: "random state" if c.tensor is STATE else getattr(c.tensor, "name", None)
            for c in self.captures
        }
        return {symbol: name or "state" for symbol, name in names.items()} | {
            s: name for name, s in self.feeds.items()
        }

    def _with_same_inputs(self) -> Program:
        copy = Program()
        for symbol in self.inputs:
            copy.line = symbol.node.line
            copy._aliases[symbol] = copy.add_input(Type(symbol.shape, symbol.dtype))
        copy.feeds = {name: copy._aliases[symbol] for name, symbol in self.feeds.items()}
        copy.captures = [
            capture._replace(symbol=copy._aliases[capture.symbol]) for capture in self.captures
        ]
        copy.guards, copy.written, copy._stand_ins = (
            list(self.guards),
            dict(self.written),
            dict(self._stand_ins),
        )
        copy.initialises, copy._training = self.initialises, self._training
        return copy

    def _inheriting_from(self, original: Program) -> Program:
        """Finish a copy: take over what the original knew of its own originals."""
        self._inherited_names = [original._names, *original._inherited_names]
        aliases = self._aliases
        aliases.update(
            {
                older: aliases[symbol]
                for older, symbol in original._aliases.items()
                if symbol in aliases
            }
        )
        self._backward = {aliases[symbol] for symbol in original._backward if symbol in aliases}
        return self


def _no_plans() -> LRUCache[tuple[tuple[Symbol, ...], bool], Plan]:
    return LRUCache(_PLANS_KEPT)


def decompose(program: Program) -> Program:
    """An equivalent Program of primitives only, from which the original's values can be fetched."""
    if not isinstance(program, Program):
        raise TypeError(f"decompose: expected a fw.static.Program, got a {type(program).__name__}.")
    copy = program._with_same_inputs()
    rewriting.copy_as_primitives(program, copy, copy._aliases)
    return copy._inheriting_from(program)
