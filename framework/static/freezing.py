"""Turns a Program, a function or a layer into a `Model` for inference."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import prim
from framework.core import tree
from framework.core.pruning import prune
from framework.core.random import STATE
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from framework.dygraph import enable_grad
from framework.programs.copying import in_primitives
from framework.programs.fetch_plan import needed_inputs, read_capture
from framework.programs.mode import program_guard
from framework.programs.program import Program
from framework.programs.state import unused_name
from framework.static.inputs import InputSpec, data, positional_names
from framework.storage.model import Model
from prim.dtypes import is_inexact
from prim.operand import recording


def freeze_program(
    program: Program,
    feeds: Sequence[Tensor],
    results: Any,
    names: Mapping[Tensor, str] | None = None,
) -> Model:
    """Cut out what computes `results` from `feeds` at inference, without composites.

    `names` overrides the weights' own names.
    """
    test = program.clone(for_test=True)
    fetches, structure = tree.flatten(results)
    graph = prune(test, test.fetched(fetches))
    inputs = dict(_declared_input(test, tensor) for tensor in feeds)
    if len(inputs) != len(feeds):
        raise ValueError("An input is listed twice among the feeds.")

    rng_state = [capture.symbol for capture in test.captures if capture.tensor is STATE]
    draws = not needed_inputs(graph).isdisjoint(rng_state)
    if draws:
        graph = prune(test, [*graph.outputs, *test.fetched(STATE)])
    # The feeds go first, so that sizes are learnt from them and not from an input left out.
    graph.inputs.sort(key=lambda symbol: symbol not in inputs.values())
    needed = needed_inputs(graph)
    missing = [name for name, x in test.feeds.items() if x in needed and name not in inputs]
    if missing:
        raise ValueError(f"The fetches also depend on the inputs {missing}; add them to the feeds.")

    state: dict[str, Tensor] = {}
    graph.inputs = list(inputs.values())
    with recording(None):
        for capture in test.captures:
            if capture.symbol in needed and capture.tensor is not STATE:
                array = read_capture(capture)
                tensor = wrap(array) if capture.tensor is None else capture.tensor
                name = (names or {}).get(tensor) or tensor.name or "constant"
                state[unused_name(name, state)] = tensor
                graph.inputs.append(capture.symbol)
    if draws:
        graph.inputs += rng_state
    graph = in_primitives(graph, keep_gradients=True)
    return Model(graph, list(inputs), state, draws, tree.unflatten(structure, range(len(fetches))))


def freeze_function(
    caller: str,
    function: Callable[..., Any],
    input_spec: Any,
    output_spec: Sequence[int] | None = None,
    input_names: Collection[str] | None = None,
) -> Model:
    """Record a function, or a layer as after `eval()`, for arguments that meet `input_spec`.

    A spec is an `InputSpec`, or an example tensor or array. Anything else is passed as it is, and
    is fixed in the model. `output_spec` and `input_names` choose the results and inputs to keep.
    """
    if not callable(function):
        raise TypeError(
            f"{caller}: expected a layer or a function, but got a {type(function).__name__}."
        )
    forward = getattr(function, "forward", function)
    if input_spec is None:
        input_spec = getattr(forward, "input_spec", None)
    if not isinstance(input_spec, list | tuple):
        raise TypeError(
            f"{caller}: give input_spec, a list with an InputSpec or an example for each argument."
        )
    layer = getattr(function, "__self__", function)
    program = Program()
    program.traces_function = True
    startup = Program()
    with _eval_mode(layer), program_guard(program, startup), enable_grad():
        arguments, feeds = _declare_arguments(program, input_spec, positional_names(forward))
        results = function(*arguments)
    if startup.written:
        raise ValueError(
            f"{caller}: the function makes new parameters on each call. "
            "Build its layers outside it."
        )
    returned, _ = tree.flatten(results)
    if not returned or not all(isinstance(result, Tensor) for result in returned):
        raise TypeError(
            f"{caller}: the function must return tensors, or lists, tuples and dicts of them."
        )
    if output_spec is not None:
        results = _chosen_results(caller, returned, output_spec)
    if input_names is not None:
        feeds = _chosen_feeds(caller, dict(zip(program.feeds, feeds, strict=False)), input_names)
    # A shared tensor keeps the first of its keys.
    names = {tensor: key for key, tensor in reversed(state_dict_of(function).items())}
    return freeze_program(program, feeds, results, names)


def state_dict_of(function: Callable[..., Any]) -> dict[str, Tensor]:
    """Return the state dict of a layer, or of a method's layer. Other functions have none."""
    layer = getattr(function, "__self__", function)
    return layer.state_dict() if hasattr(layer, "state_dict") else {}


def _declare_arguments(
    program: Program, input_spec: Sequence[Any], parameter_names: Sequence[str]
) -> tuple[Any, list[Tensor]]:
    """Declare an input for each spec. Return the arguments for the function, and the feeds."""
    leaves, structure = tree.flatten(input_spec)
    default_names = [
        parameter_names[k] if k < len(parameter_names) else "x"
        for k, nest in enumerate(input_spec)
        for _ in tree.flatten(nest)[0]
    ]
    feeds = []
    for k, spec in enumerate(leaves):
        if not isinstance(spec, InputSpec | Tensor | np.ndarray):
            continue
        name = spec.name if isinstance(spec, InputSpec) else None
        tensor = data(name or unused_name(default_names[k], program.feeds), spec.shape, spec.dtype)
        feeds.append(wrap(tensor.value))
        is_constant = isinstance(spec, InputSpec) and spec.stop_gradient
        tensor.stop_gradient = is_constant or not is_inexact(spec.dtype)
        leaves[k] = tensor
    return tree.unflatten(structure, leaves), feeds


def _chosen_results(caller: str, results: Sequence[Tensor], positions: Sequence[int]) -> Any:
    if not positions or not all(type(k) is int and 0 <= k < len(results) for k in positions):
        raise ValueError(
            f"{caller}: output_spec must list positions among the {len(results)} results, "
            f"but is {positions!r}."
        )
    chosen = [results[k] for k in positions]
    return chosen if len(chosen) > 1 else chosen[0]


def _chosen_feeds(caller: str, feeds: Mapping[str, Tensor], names: Collection[str]) -> list[Tensor]:
    if unknown := [name for name in names if name not in feeds]:
        raise ValueError(f"{caller}: no input is named {unknown[0]!r}. They are {list(feeds)}.")
    return [tensor for name, tensor in feeds.items() if name in names]


def _declared_input(program: Program, tensor: Tensor) -> tuple[str, Symbol]:
    """Find the name and the symbol of the input that a feed stands for."""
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


@contextmanager
def _eval_mode(layer: Any) -> Iterator[None]:
    sublayers = layer.sublayers(include_self=True) if hasattr(layer, "sublayers") else []
    modes = [sublayer.training for sublayer in sublayers]
    try:
        for sublayer in sublayers:
            sublayer.training = False
        yield
    finally:
        for sublayer, training in zip(sublayers, modes, strict=True):
            sublayer.training = training
