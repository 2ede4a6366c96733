"""A pending graph's structure, what has been learnt about it, and the two ways to run it."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, TypeAlias

import prim
from framework.compiler import CompiledGraph
from framework.compiler.decisions import Decision
from framework.core.graph import Graph, trace
from framework.core.levels import BASE_TAPE, innermost
from framework.core.placement import on_host
from framework.core.shortcut import apply_stop_gradient
from framework.core.taped import Taped, new_leaf
from framework.deferred.applications import Application
from framework.deferred.families import Output, family_of
from framework.deferred.gathering import Batch
from framework.deferred.signatures import EngineOp, Signature
from prim.dtypes import is_inexact
from prim.errors import REPLAYED_LINE
from prim.families import LinearOp
from prim.shapes import type_of
from prim.value import Value

# The bytes of some inputs, by position.
Constants: TypeAlias = dict[int, bytes]

# So many of the last numbers that a graph computes are kept unasked, as logging reads them.
_NUMBERS_KEPT = 32
# A value is worth compiling anew for if it is missed twice within so many runs.
_OFTEN = 8
# The most indices that are tried as constants.
_FEW_INDICES = 128


class _Node(NamedTuple):
    signature: Signature
    # Numbered as in `Batch.key`.
    operands: tuple[int, ...]


class _Code(NamedTuple):
    """A compiled plan. It holds for `constants`.

    Each of the `outputs` is an application's position, a part of the graph's outputs, and which of
    the application's results those are.
    """

    graph: CompiledGraph
    outputs: list[tuple[int, slice, list[int]]]
    constants: Constants


class Plan:
    """All the batches that have one key.

    Compiled code gives only the values that were asked for, or that were used after earlier runs.
    Giving every tensor that is alive would forbid most of what the compiler does. Any other value
    stays pending, and is computed if it is ever used.

    Attributes:
        cost: An estimate of its time in eager code, in microseconds.
        trains: Whether it has a final backward pass or an optimizer's step.
        spent: The estimated time for which it has run without being compiled.
        last_step: How many training steps had run compiled when it was last interpreted.
    """

    def __init__(self, batch: Batch) -> None:
        self.nodes = list(_parse(batch.key))
        self.family = family_of(batch.key)
        self.runs = 0
        self.spent = 0.0
        self.last_step: int | None = None
        self.code: _Code | None = None
        self.can_compile = True
        self._place = batch.place
        self._types = list(map(type_of, batch.inputs))
        self._differentiates = any(x.history is not None for x in batch.applications)
        self.trains = any(
            isinstance(node.signature.op, EngineOp) and not node.signature.attrs.get("create_graph")
            for node in self.nodes
        )
        self._costs = _costs(batch.applications)
        self.cost = sum(self._costs)

        results = [(k, j) for k, x in enumerate(self.nodes) for j in range(len(x.signature.types))]
        numbers = [
            (k, 0)
            for k, (signature, _) in enumerate(self.nodes)
            if not isinstance(signature.op, EngineOp | LinearOp)
            and set(signature.types[0].shape) <= {1}
        ]
        self._outputs = {*map(results.__getitem__, batch.key[-1]), *numbers[-_NUMBERS_KEPT:]}
        self._outputs |= self.family.outputs
        self._last_missed: dict[Output, int] = {}
        self._variables = {
            ~number
            for signature, operands in self.nodes
            for number, is_wanted in zip(operands, signature.wanted, strict=True)
            if is_wanted and number < 0 and self._differentiates
        }
        # The small inputs that have been the same in every run so far.
        self._constants = {
            k: x.tobytes()
            for k, x in enumerate(batch.inputs)
            if x.size <= (1 if is_inexact(x.dtype) else _FEW_INDICES)
            and x.tobytes() is not None
            and k not in self._variables
            and k not in self.family.varying
        }

    def begin(self, batch: Batch) -> Constants:
        """Count a run, give up the constants that its inputs contradict, and return the others."""
        self.runs += 1
        inputs = batch.inputs
        constants = self._constants
        if [inputs[k].tobytes() for k in constants] != list(constants.values()):
            constants = {k: x for k, x in constants.items() if inputs[k].tobytes() == x}
            self.family.varying |= self._constants.keys() - constants.keys()
            self._constants = constants
            self.code = None
        for position, application in enumerate(batch.applications):
            application.position = position
            application.plan = self
        return constants

    def note_use(self, position: int, index: int) -> None:
        """Learn that a result was used after a run."""
        output = position, index
        if output in self._outputs:
            return
        since = self.runs - self._last_missed.get(output, -_OFTEN)
        self._last_missed[output] = self.runs
        if self.code is None or 0 < since <= _OFTEN:
            self._outputs = self._outputs | {output}
            self.family.outputs |= {output}
            self.code = None

    def repeated_cost(self, batch: Batch) -> float:
        """Estimate the time of those applications that have run before."""
        pairs = zip(self._costs, batch.applications, strict=True)
        return sum(cost for cost, application in pairs if application.operands is None)

    def interpret(self, batch: Batch) -> None:
        """Run on the eager engine, and give every application its results. This empties `batch`."""
        applications = batch.applications
        applications.reverse()

        def fill(_: int, results: Sequence[Value]) -> None:
            # Popped, so that a value is freed as early as in eager code.
            applications.pop().fill(map(innermost, results))

        # In a fresh context no mode of the caller's applies, and nothing is deferred.
        Context().run(self._replay, batch.inputs, fill)

    def compile(self, batch: Batch, constants: Constants) -> None:
        """Make the code, for the outputs that are known now."""
        outputs: dict[int, list[int]] = {}
        for position, index in sorted(self._outputs):
            outputs.setdefault(position, []).append(index)
        family = self.family
        lines = [application.line for application in batch.applications]
        # Ops that follow a compiled run have no lines, and graphs share work only if theirs agree.
        if None in lines and family.lines:
            lines = family.lines
        family.lines = lines
        graph = Graph()

        def body(*inputs: Value) -> list[Value]:
            found: list[Value] = []

            def attribute(position: int) -> None:
                graph.line = lines[position] if position < len(lines) else None
                REPLAYED_LINE.set(graph.line)

            def collect(position: int, results: Sequence[Value]) -> None:
                found.extend(innermost(results[k]) for k in outputs.get(position, ()))
                attribute(position + 1)

            attribute(0)
            values = [
                prim.constant(value=on_host(batch.inputs[k]).copy()) if k in constants else x
                for k, x in enumerate(inputs)
            ]
            self._replay(values, collect)
            return found

        compiled = CompiledGraph(Context().run(trace, body, self._types, graph))
        family.resizes = not compiled.prepare(self._types, self._place)
        family.full_compilations = 0 if family.resizes else family.full_compilations + 1
        parts = starmap(slice, pairwise(accumulate(map(len, outputs.values()), initial=0)))
        places = list(zip(outputs, parts, outputs.values(), strict=True))
        self.code = _Code(compiled, places, constants)

    def run_compiled(self, batch: Batch, constants: Constants) -> bool:
        """Run the code and store its outputs. Return False if there is none for these inputs."""
        code = self.code
        if code is None:
            return False
        if code.constants is not constants:  # Another thread compiled it for its own.
            self.code = None
            return False
        # The key holds every input's type.
        values = code.graph.run_unchecked(batch.inputs, self._place)
        for position, part, indices in code.outputs:
            application = batch.applications[position]
            is_whole = len(indices) == len(application.results)
            if is_whole and application.results is application.signature.unknown:
                application.results = values[part]
            else:
                found = dict(zip(indices, values[part], strict=True))
                known = enumerate(application.results)
                application.results = [found.get(k) if x is None else x for k, x in known]
            if is_whole:
                application.operands = application.history = None
        return True

    def decisions(self) -> tuple[Decision, ...]:
        """List what the compiler decided, if there is code."""
        return (
            () if self.code is None else self.code.graph.explain(self._types, self._place).decisions
        )

    def _replay(
        self, inputs: Sequence[Any], receive: Callable[[int, Sequence[Value]], None]
    ) -> None:
        """Apply the ops to arrays or symbols on a tape like the one that they were recorded on."""
        values = {~k: x for k, x in enumerate(inputs)}
        for k in self._variables:
            values[~k] = new_leaf(prim.identity(inputs[k]), BASE_TAPE)
        last_uses = {x: k for k, node in enumerate(self.nodes) for x in node.operands}
        count = 0
        for position, (signature, numbers) in enumerate(self.nodes):
            operands = [values[number] for number in numbers]
            for k, is_wanted in enumerate(signature.wanted):
                if not is_wanted and type(operands[k]) is Taped:
                    operands[k] = apply_stop_gradient(operands[k])
            results = signature.op(*operands, **signature.attrs)
            results = results if signature.op.multiple else [results]
            receive(position, results)
            for number, result in enumerate(results, count):
                if number in last_uses:
                    values[number] = result
            count += len(results)
            for number in numbers:
                if last_uses[number] == position:
                    values.pop(number, None)


def _parse(key: tuple[Any, ...]) -> Iterator[_Node]:
    start = 0
    while start < len(key) - 1:
        signature = key[start]
        stop = start + 1 + len(signature.wanted)
        yield _Node(signature, key[start + 1 : stop])
        start = stop


def _costs(applications: Sequence[Application]) -> list[float]:
    """Estimate each application's time in eager code. A gradient takes twice what it passes."""
    costs: dict[Application, float] = {}
    for application in applications:
        passed = sum(costs.get(x, 0) for x in application.history or ())
        costs[application] = application.signature.cost + 2 * passed
    return list(costs.values())
