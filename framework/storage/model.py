"""A function with its weights, and its file."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from framework.core import tree
from framework.core.graph import Graph
from framework.core.random import STATE
from framework.core.tensor import Tensor
from framework.storage import container
from framework.storage.errors import ForeignFileError
from framework.storage.files import File, with_suffix
from framework.storage.graphs import GraphDecoder, GraphEncoder
from prim.op import Op
from prim.operand import recording
from prim.shapes import type_of

SUFFIX = ".pgmodel"


class Model(NamedTuple):
    """A graph with its weights. The field names are the keys of a model file's manifest.

    The graph takes the named `inputs` and then the `state`, and gives the leaves of `results`. If
    it `draws` random numbers, it also takes the RNG state last, and gives the next one last.
    `results` is the nesting in which results are returned, with each one's position in its place.
    """

    graph: Graph
    inputs: list[str]
    state: dict[str, Tensor]
    draws: bool
    results: Any


def write_model(
    file: File, model: Model, ops: Mapping[str, Op], state_dict: Mapping[str, Tensor] | None = None
) -> None:
    """Store a model whose graph uses only `ops`. A path gets the suffix if it lacks it.

    Other libraries find a weight under each of its keys in `state_dict` too.
    """
    encoder = GraphEncoder(ops)
    with recording(None):
        # Encoded first and with no path, the weights are stored under their own names.
        manifest = {"state": encoder.encode(model.state)}
        weights = set(model.state.values())
        for key, tensor in (state_dict or {}).items():
            if tensor in weights and key not in model.state:
                encoder.encode(tensor, (key,))
        manifest |= {
            key: encoder.encode(value, (key,))
            for key, value in model._asdict().items()
            if key != "state"
        }
    # A file that could not be loaded is better refused now.
    _decode_model(manifest, encoder.arrays, ops)
    container.write(with_suffix(file, SUFFIX), "model", manifest, encoder.arrays)


def read_model(file: File, ops: Mapping[str, Op]) -> Model:
    """Load and verify a stored model, whose ops are looked up in `ops`."""
    file = with_suffix(file, SUFFIX)
    (arrays, manifest) = container.read(file, "model")
    name = container.describe(file)
    if manifest is None:
        raise ForeignFileError(
            f"{name} holds another library's tensors, and no model; open it with fw.load."
        )
    with container.errors_as_corruption(name):
        return _decode_model(json.loads(manifest), arrays, ops)


def _decode_model(
    manifest: Mapping[str, Any], arrays: Mapping[str, Any], ops: Mapping[str, Op]
) -> Model:
    decoder = GraphDecoder(arrays, ops)
    with recording(None):
        model = Model(**{key: decoder.decode(value) for key, value in manifest.items()})
        if list(map(type, model[:4])) != [Graph, list, dict, bool]:
            raise ValueError("its parts are not those of a model")
        state = [*model.state.values(), STATE] if model.draws else model.state.values()
        state_types = [type_of(tensor.value) for tensor in state]
    graph = model.graph
    names = [*model.inputs, *model.state]
    if not all(type(name) is str for name in names) or len(set(model.inputs)) != len(model.inputs):
        raise ValueError("its inputs and weights do not have names of their own")
    taken_types = [type_of(symbol) for symbol in graph.inputs[len(model.inputs) :]]
    if len(graph.inputs) != len(names) + model.draws or taken_types != state_types:
        raise ValueError("its inputs and weights are not those that its graph takes")
    if tree.flatten(model.results)[0] != list(range(len(graph.outputs) - model.draws)):
        raise ValueError("its results are not those that its graph gives")
    if model.draws and type_of(graph.outputs[-1]) != state_types[-1]:
        raise ValueError("its graph does not give the next random state")
    return model
