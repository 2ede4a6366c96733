"""Checks the invariants that every pass must keep."""

from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.passes.markers import variable
from framework.core.graph import Graph
from prim.dtypes import is_inexact
from prim.shapes import is_concrete, type_of


def verify(graph: Graph, before: Graph, after: str) -> None:
    """Assert that values are defined before use, types follow from ops, and results keep theirs."""
    defined = set(graph.inputs)
    for node in graph.nodes:
        assert node.op is not None, f"after {after}: an input stands among the nodes"
        assert defined.issuperset(node.inputs), (
            f"after {after}: {node.type} uses a value before it is defined"
        )
        inferred = node.op.result_type(node.inputs, node.attrs)
        for expected, out in zip(
            inferred if node.op.multiple else [inferred], node.outputs, strict=True
        ):
            assert expected == type_of(out) or not is_concrete(out.shape), (
                f"after {after}: {node.type} has a wrong type"
            )
        if node.op is gradient:
            # Any other target may be a copy that nothing uses, and so get a gradient of 0.
            request = GradientRequest.of(node.inputs, node.attrs)
            targets = [*request.targets, *request.blocked]
            assert all(x.node.op is variable for x in targets if is_inexact(x.dtype)), (
                f"after {after}: a gradient's target is not a variable"
            )
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs), f"after {after}: a result is not defined"
    for old, new in zip(before.outputs, graph.outputs[: len(before.outputs)], strict=True):
        same = old.dtype == new.dtype and (old.shape == new.shape or not is_concrete(old.shape))
        assert same, f"after {after}: a result changed from {type_of(old)} to {type_of(new)}"
