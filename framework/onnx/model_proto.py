"""A whole ONNX model: its interface and its weights around the translated graph."""

from typing import Any

import onnx
from onnx import helper

from framework.onnx.node_builder import OnnxBuilder, value_info
from framework.onnx.operators import translate
from framework.onnx.substitutes import substitute_ops
from framework.programs.state import unused_name
from framework.storage.model import Model

# Protocol buffers can hold no more.
_MAX_BYTES = 2**31 - 1


def to_onnx(model: Model, opset: int) -> onnx.ModelProto:
    """Translate a model, and have ONNX check the result."""
    if model.draws:
        raise NotImplementedError(
            "onnx.export: the function draws random numbers, "
            "which ONNX would draw differently. Pass them in."
        )
    weights = {name: tensor.array() for name, tensor in model.state.items()}
    if sum(array.nbytes for array in weights.values()) > _MAX_BYTES:
        raise ValueError("onnx.export: the weights are over the limit of 2 GB for one ONNX file.")
    graph = substitute_ops(model.graph)
    names = list(model.inputs)
    for name in [*weights, *_output_names(model.results, len(graph.outputs))]:
        names.append(unused_name(name, names))
    operands = names[: len(graph.inputs)]
    outputs = names[len(graph.inputs) :]

    builder = OnnxBuilder(reserved=names)
    # A derivative may not depend on a weight that the function does.
    needed = {symbol for node in graph.nodes for symbol in node.inputs}.union(graph.outputs)
    for k, array in enumerate(weights.values(), len(model.inputs)):
        if graph.inputs[k] in needed:
            builder.constant(array, operands[k])
    for name, result in zip(outputs, translate(builder, graph, operands), strict=True):
        builder.nodes.append(helper.make_node("Identity", [result], [name]))

    dims: dict[object, str] = {}
    inputs = [
        value_info(name, symbol, dims)
        for name, symbol in zip(model.inputs, graph.inputs, strict=False)
    ]
    results = [
        value_info(name, symbol, dims) for name, symbol in zip(outputs, graph.outputs, strict=True)
    ]
    body = helper.make_graph(builder.nodes, "main", inputs, results, builder.initializers)
    # The oldest file version that has the opset, so that older runtimes open it.
    proto = helper.make_model_gen_version(
        body, producer_name="primgrad", opset_imports=[helper.make_opsetid("", opset)]
    )
    onnx.checker.check_model(proto)
    return proto


def _output_names(results: Any, count: int) -> list[str]:
    """Name outputs after the keys of a flat dict, or else `output_0` and so on."""
    if isinstance(results, dict) and all(type(item) is int for item in results.values()):
        return [str(key) for key in results]
    return [f"output_{k}" for k in range(count)]
