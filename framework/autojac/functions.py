"""The calls that a training loop makes, each a composition of transforms."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from framework.autojac.aggregation.base import Aggregator, WeightedAggregator
from framework.autojac.transforms import (
    Accumulate,
    AccumulateJac,
    Aggregate,
    Diagonalize,
    Grad,
    Init,
    Jac,
    Select,
    Stack,
    TensorDict,
    Transform,
    require_keeping,
    require_rows,
)
from framework.calculus.reverse import BackwardSlice
from framework.core.node import Source
from framework.core.symbol import Symbol
from framework.core.taped import CURRENT_TAPE, Taped
from framework.core.tensor import Tensor, set_leaf_slot, wrap
from framework.dygraph.accumulation import refuse_boundaries
from framework.dygraph.eager_tape import blocked_slice
from framework.dygraph.grad import Tensors, tensor_list
from framework.dygraph.jacobian_slot import get_jac, set_jac
from prim.layout import zeros_like


def jac(
    outputs: Tensors,
    inputs: Tensors,
    *,
    jac_outputs: Tensors | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
) -> tuple[Tensor, ...]:
    """Compute the Jacobian of the outputs for each input, with a row for each output element.

    Given `jac_outputs`, there is a row for each of its rows instead. `parallel_chunk_size` rows
    share a backward pass; by default all do.
    """
    ys = _distinct("jac: outputs", outputs)
    xs = _listed("jac: inputs", inputs)
    transform = Jac(ys, dict.fromkeys(xs), parallel_chunk_size)
    jacobians = transform(_seeds("jac: jac_outputs", ys, jac_outputs))
    return tuple(jacobians[x] for x in xs)


def backward(
    tensors: Tensors,
    *,
    jac_tensors: Tensors | None = None,
    inputs: Iterable[Tensor] | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
) -> None:
    """Add the Jacobian of `tensors` to `.jac` of the inputs, by default of every leaf under them.

    `jac_tensors` is `jac`'s `jac_outputs`, and `parallel_chunk_size` is as there.
    """
    ys = _distinct("backward: tensors", tensors)
    xs = _leaves_under(ys) if inputs is None else dict.fromkeys(_listed("backward: inputs", inputs))
    transform = AccumulateJac() << Jac(ys, xs, parallel_chunk_size)
    transform(_seeds("backward: jac_tensors", ys, jac_tensors))


def mtl_backward(
    tensors: Sequence[Tensor],
    features: Tensors,
    *,
    grad_tensors: Sequence[Tensor] | None = None,
    tasks_params: Sequence[Iterable[Tensor]] | None = None,
    shared_params: Iterable[Tensor] | None = None,
    retain_graph: bool = False,
    parallel_chunk_size: int | None = None,
) -> None:
    """Run the backward pass of several tasks whose heads share one trunk.

    `tensors` holds a loss for each task, and `features` is what the trunk gives.

    Each head's parameters get a `.grad`, and the trunk's get a `.jac` with a row for each task. By
    default the trunk's are the leaves under `features`, and a head's are the other leaves under its
    loss.
    """
    losses = _distinct("mtl_backward: tensors", tensors)
    features = _distinct("mtl_backward: features", features)
    shared = (
        _leaves_under(features)
        if shared_params is None
        else _listed("mtl_backward: shared_params", shared_params)
    )
    if tasks_params is None:
        heads = [_leaves_under([loss], blocked=_sources(features)) for loss in losses]
    else:
        heads = [_listed("mtl_backward: tasks_params", params) for params in tasks_params]
    _check_split(losses, features, heads, shared)
    if grad_tensors is not None:
        seeds = _paired("mtl_backward: grad_tensors", losses, grad_tensors)
    elif any(loss.ndim for loss in losses):
        raise ValueError("mtl_backward: each loss must be a scalar, unless grad_tensors is given.")
    else:
        seeds = Init(losses)({})
    for loss, seed in seeds.items():
        if seed.value.shape != loss.value.shape:
            raise ValueError(
                f"mtl_backward: a loss has shape {loss.shape} but its seed has {seed.shape}."
            )

    def task(loss: Tensor, head: list[Tensor]) -> Transform:
        gradients = Grad([loss], dict.fromkeys([*head, *features])) << Select([loss])
        return (Select(features) | Accumulate() << Select(head)) << gradients

    trunk = AccumulateJac() << Jac(features, dict.fromkeys(shared), parallel_chunk_size)
    (trunk << Stack(map(task, losses, heads)))(seeds)


def jac_to_grad(
    tensors: Iterable[Tensor],
    aggregator: Aggregator,
    *,
    retain_jac: bool = False,
    optimize_gramian_computation: bool = False,
) -> Tensor | None:
    """Aggregate the tensors' `.jac`, add the result to their `.grad`, and drop the `.jac`.

    Returns the weight of each row, or None if the aggregator has no weights. One that has works
    from a sum of each tensor's own Gramian; `optimize_gramian_computation` only insists on that.
    """
    if optimize_gramian_computation and not isinstance(aggregator, WeightedAggregator):
        raise ValueError(
            f"jac_to_grad: {type(aggregator).__name__} does not work from the Gramian."
        )
    jacobians = {tensor: get_jac(tensor) for tensor in _listed("jac_to_grad: tensors", tensors)}
    for k, jacobian in enumerate(jacobians.values()):
        if jacobian is None:
            raise ValueError(
                f"jac_to_grad: tensor {k} has no .jac; call fw.autojac.backward or mtl_backward "
                "first."
            )
    require_keeping("jac_to_grad", jacobians)
    gradients, weights = Aggregate(aggregator, jacobians).with_weights(jacobians)
    Accumulate()(gradients)
    if not retain_jac:
        for tensor in jacobians:
            set_jac(tensor, None)
    return weights


def _listed(what: str, tensors: Any) -> list[Tensor]:
    given = tensors if isinstance(tensors, Tensor) else list(tensors)
    return tensor_list(what, given, allow_empty=True)


def _distinct(what: str, tensors: Tensors) -> list[Tensor]:
    listed = tensor_list(what, _listed(what, tensors))
    if len(set(listed)) != len(listed):
        raise ValueError(f"{what} holds one tensor twice.")
    return listed


def _paired(what: str, outputs: list[Tensor], seeds: Tensors) -> TensorDict:
    given = _listed(what, seeds)
    if len(given) != len(outputs):
        raise ValueError(f"{what} has {len(given)} entries for {len(outputs)} tensors.")
    return dict(zip(outputs, given, strict=True))


def _seeds(what: str, outputs: list[Tensor], given: Tensors | None) -> TensorDict:
    if given is None:
        return (Diagonalize(outputs) << Init(outputs))({})
    return _paired(what, outputs, given)


def _sources(tensors: Iterable[Tensor]) -> list[Source]:
    level = CURRENT_TAPE.get()
    values = [tensor.value for tensor in tensors]
    return [value.source for value in values if type(value) is Taped and value.level == level]


def _leaves_under(outputs: list[Tensor], blocked: Collection[Source] = ()) -> list[Tensor]:
    """Find the leaves that the outputs depend on.

    The tape never refers to tensors, so each leaf gets a stand-in that shares its `.grad` and
    `.jac`.
    """
    path = blocked_slice(_sources(outputs), None, set(blocked))
    refuse_boundaries(path)
    leaves = []
    for node, index in path.targets:
        if node.op is None and node.slots:
            saved = node.outputs[index]
            inner = saved if type(saved) is Symbol else zeros_like(saved)
            leaf = wrap(Taped(inner, (node, index), CURRENT_TAPE.get()))
            set_leaf_slot(leaf, node.slots[index])
            leaves.append(leaf)
    return leaves


def _check_split(
    losses: list[Tensor], features: list[Tensor], heads: list[list[Tensor]], shared: list[Tensor]
) -> None:
    if len(heads) != len(losses):
        raise ValueError(
            f"mtl_backward: tasks_params has {len(heads)} entries for {len(losses)} losses."
        )
    private = [parameter for head in heads for parameter in head]
    require_keeping("mtl_backward", [*private, *shared])
    require_rows("mtl_backward", shared, len(losses))
    if {p.gradient_slot() for p in private} & {p.gradient_slot() for p in shared}:
        raise ValueError(
            "mtl_backward: a parameter is both shared and task-specific; use fw.autojac.backward."
        )
    sources = _sources(features)
    for k, source in enumerate(sources):
        # Its gradient would be counted once directly and once more through the other feature.
        if BackwardSlice(sources[:k] + sources[k + 1 :], [source]).targets:
            raise ValueError(
                "mtl_backward: one feature is computed from another; list only the earlier one."
            )
