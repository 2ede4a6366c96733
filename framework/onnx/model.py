"""A whole ONNX model: its interface and its weights around the translated graph."""

import onnx
from onnx import helper

from framework.onnx.builder import Builder, value_info
from framework.onnx.operators import translate
from framework.onnx.substitutes import substituted
from framework.static.inference import unused_name
from framework.storage.model import Model

# Protocol buffers can hold no more.
_MAX_BYTES = 2**31 - 1


def to_onnx(model: Model, opset: int) -> onnx.ModelProto:
    """The checked model. Outputs are named after a dict's keys, or else `output_0` and so on."""
    if model.draws:
        raise NotImplementedError(
            "onnx.export: the function draws random numbers, which ONNX would draw differently. Pass them in."
        )
    weights = {name: tensor.array() for name, tensor in model.state.items()}
    if sum(array.nbytes for array in weights.values()) > _MAX_BYTES:
        raise ValueError("onnx.export: the weights are over the limit of 2 GB for one ONNX file.")
    graph = substituted(model.graph)
    keyed = isinstance(model.results, dict) and all(
        type(item) is int for item in model.results.values()
    )
    taken = list(model.inputs)
    for name in [
        *weights,
        *(model.results if keyed else (f"output_{k}" for k in range(len(graph.outputs)))),
    ]:
        taken.append(unused_name(str(name), taken))
    operands, outputs = taken[: len(graph.inputs)], taken[len(graph.inputs) :]

    builder = Builder(reserved=taken)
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
