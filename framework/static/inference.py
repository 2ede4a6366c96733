"""From a Program or a function to a `Model` for inference, and back."""

import importlib
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import prim
from framework.calculus.gradient_op import gradient
from framework.control.graph_op import GRAPH_OPS
from framework.core import tree
from framework.core.levels import innermost
from framework.core.pruning import prune
from framework.core.random import STATE
from framework.core.replay import evaluate
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from framework.dygraph import enable_grad
from framework.dygraph.grad import tensor_list
from framework.static.inputs import InputSpec, data, positional_names
from framework.static.mode import program_guard
from framework.static.plan import needed_inputs, read_capture
from framework.static.program import Program
from framework.static.rewriting import in_primitives
from framework.storage.files import File
from framework.storage.model import Model, read_model, write_model
from framework.storage.verification import OPS_WITH_BODIES
from prim.op import Op
from prim.operand import recording
from prim.shapes import type_of
from prim.value import Value


def save_inference_model(
    path_prefix: File,
    feed_vars: Any,
    fetch_vars: Any,
    executor: Any = None,
    program: Program | None = None,
) -> None:
    """Store what computes `fetch_vars` from `feed_vars`, as in `clone(for_test=True)`, with today's parameters.

    The file is `path_prefix` + ".pgmodel". The Program is by default the one that the fetches are of.
    """
    feeds = tensor_list("save_inference_model: feed_vars", feed_vars, allow_empty=True)
    fetches = tensor_list("save_inference_model: fetch_vars", fetch_vars)
    if program is None:
        graphs = [getattr(innermost(tensor._held), "graph", None) for tensor in (*fetches, *feeds)]
        program = next((graph for graph in graphs if isinstance(graph, Program)), None)
    if not isinstance(program, Program):
        raise TypeError(
            "save_inference_model: these are not the values of a Program. For a layer, use fw.jit.save."
        )
    write_model(path_prefix, frozen(program, feeds, fetches), stored_ops())


def load_inference_model(path_prefix: File, executor: Any = None) -> list[Any]:
    """`[program, feed_names, fetch_targets]`, verified and ready to run: it needs no startup Program."""
    model, program = read_model(path_prefix, stored_ops()), Program()
    with program_guard(program), enable_grad():
        inputs = [
            program.declare(name, type_of(x))
            for name, x in zip(model.inputs, model.graph.inputs, strict=False)
        ]
        fetches = tree.flatten(applied(model, inputs))[0]
    return [program, list(model.inputs), fetches]


def stored_ops() -> dict[str, Op]:
    """The ops that a file may name. Gradients stay whole, so that the compiler still chooses their direction."""
    # Two of the ops with bodies are defined in modules that are not loaded until something uses them.
    for module in ("custom", "recompute"):
        importlib.import_module(f"framework.autograd.{module}")
    holding_graphs = {name: op for name, op in GRAPH_OPS.items() if name in OPS_WITH_BODIES}
    return {**prim.ops(), **holding_graphs, gradient.name: gradient}


def applied(model: Model, inputs: Sequence[Value]) -> Any:
    """The model's results, as tensors. Outside a Program, its gradients must have been expanded."""
    state = [tensor.value for tensor in (*model.state.values(), *[STATE] * model.draws)]
    # Values of their own, or a stored gradient would also follow how the caller made one input from another.
    outputs = evaluate(model.graph, [prim.identity(value) for value in (*inputs, *state)])
    if model.draws:
        STATE.rebind(outputs.pop())
    return tree.unflatten(tree.flatten(model.results)[1], map(wrap, outputs))


def frozen(
    program: Program,
    feeds: Sequence[Tensor],
    results: Any,
    names: Mapping[Tensor, str] | None = None,
) -> Model:
    """The part of `program` that inference needs, without composites. `names` overrides the weights' own."""
    test = program.clone(for_test=True)
    fetches, structure = tree.flatten(results)
    graph = prune(test, test.fetched(fetches))
    inputs = dict(_declared(test, tensor) for tensor in feeds)
    if len(inputs) != len(feeds):
        raise ValueError("An input is listed twice among the feeds.")

    random_state = next(
        (capture.symbol for capture in test.captures if capture.tensor is STATE), None
    )
    draws = random_state in needed_inputs(graph)
    if draws:
        graph = prune(test, [*graph.outputs, *test.fetched(STATE)])
    graph.inputs.sort(key=lambda symbol: symbol not in inputs.values())
    needed = needed_inputs(graph)
    if missing := [
        name for name, symbol in test.feeds.items() if symbol in needed and name not in inputs
    ]:
        raise ValueError(f"The fetches also depend on the inputs {missing}; add them to the feeds.")

    state: dict[str, Tensor] = {}
    graph.inputs = list(inputs.values())
    with recording(None):
        for capture in test.captures:
            if capture.symbol in needed and capture.tensor is not STATE:
                array = read_capture(capture)
                tensor = wrap(array) if capture.tensor is None else capture.tensor
                state[
                    unused_name((names or {}).get(tensor) or tensor.name or "constant", state)
                ] = tensor
                graph.inputs.append(capture.symbol)
    if draws and random_state is not None:
        graph.inputs.append(random_state)
    graph = in_primitives(graph, keep_gradients=True)
    return Model(graph, list(inputs), state, draws, tree.unflatten(structure, range(len(fetches))))


def traced(caller: str, function: Callable[..., Any], input_spec: Any) -> Model:
    """A function, or a layer as after `eval()`, for arguments that meet `input_spec`.

    A spec is an `InputSpec`, or an example tensor or array. Anything else is passed as it is, and fixed.
    """
    if not callable(function):
        raise TypeError(
            f"{caller}: expected a layer or a function, but got a {type(function).__name__}."
        )
    forward = getattr(function, "forward", function)
    input_spec = getattr(forward, "input_spec", None) if input_spec is None else input_spec
    if not isinstance(input_spec, list | tuple):
        raise TypeError(
            f"{caller}: give input_spec, a list with an InputSpec or an example for each argument."
        )
    layer = getattr(function, "__self__", function)
    leaves, structure = tree.flatten(input_spec)
    positions = [k for k, spec in enumerate(input_spec) for _ in tree.flatten(spec)[0]]
    program, startup, feeds, argument_names = (
        Program(),
        Program(),
        [],
        dict(enumerate(positional_names(forward))),
    )
    with _evaluating(layer), program_guard(program, startup), enable_grad():
        for k, leaf in enumerate(leaves):
            if isinstance(leaf, InputSpec | Tensor | np.ndarray):
                default = unused_name(argument_names.get(positions[k], "x"), program.feeds)
                leaves[k] = data(
                    (leaf.name if isinstance(leaf, InputSpec) else None) or default,
                    leaf.shape,
                    leaf.dtype,
                )
                feeds.append(wrap(leaves[k].value))
                leaves[k].stop_gradient = leaf.dtype.kind != "f" or (
                    isinstance(leaf, InputSpec) and leaf.stop_gradient
                )
        results = function(*tree.unflatten(structure, leaves))
    if startup.written:
        raise ValueError(
            f"{caller}: the function makes new parameters on each call. Build its layers outside it."
        )
    returned = tree.flatten(results)[0]
    if not returned or not all(isinstance(result, Tensor) for result in returned):
        raise TypeError(
            f"{caller}: the function must return tensors, or lists, tuples and dicts of them."
        )
    names = {tensor: key for key, tensor in reversed(getattr(layer, "state_dict", dict)().items())}
    return frozen(program, feeds, results, names)


def _declared(program: Program, tensor: Tensor) -> tuple[str, Symbol]:
    (symbol,) = program.fetched(tensor)
    # Setting `stop_gradient` puts a step between an input and its tensor.
    while symbol.node.op in (prim.identity, prim.stop_gradient):
        (symbol,) = symbol.node.inputs
    for name, declared in program.feeds.items():
        if declared is symbol:
            return name, symbol
    raise ValueError(
        f"A feed must be an input from static.data, but one is the result of {symbol.node.type}."
    )


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, with a number added if it is taken."""
    count, candidate = 0, name
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate


@contextmanager
def _evaluating(layer: Any) -> Iterator[None]:
    modes = (
        [(part, part.training) for part in layer.sublayers(include_self=True)]
        if hasattr(layer, "sublayers")
        else []
    )
    try:
        for part, _ in modes:
            part.training = False
        yield
    finally:
        for part, training in modes:
            part.training = training
