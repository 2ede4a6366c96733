"""The ops that a stored model may name, and how such a model is applied."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.gradient_op import gradient
from framework.control.branch import cond
from framework.control.checkpoint import checkpoint
from framework.control.custom_derivative import pylayer
from framework.control.loops import scan, while_loop
from framework.core import tree
from framework.core.random import STATE
from framework.core.replay import evaluate
from framework.core.tensor import wrap
from framework.storage.model import Model
from prim.op import Op
from prim.value import Value


def stored_ops() -> dict[str, Op]:
    """Return the ops that a file may name, by name.

    Gradients stay whole in a file, so that the compiler still chooses their direction.
    """
    unregistered = (cond, scan, while_loop, pylayer, checkpoint, gradient)
    return {**prim.ops(), **{op.name: op for op in unregistered}}


def apply_model(model: Model, inputs: Sequence[Value]) -> Any:
    """Compute a model's results, as tensors. Outside a Program, expand its gradients first."""
    state = [tensor.value for tensor in model.state.values()]
    if model.draws:
        state.append(STATE.value)
    # Values of their own, or a stored gradient would follow how one input was made from another.
    outputs = evaluate(model.graph, [prim.identity(value) for value in (*inputs, *state)])
    if model.draws:
        STATE.rebind(outputs.pop())
    _, structure = tree.flatten(model.results)
    return tree.unflatten(structure, map(wrap, outputs))
