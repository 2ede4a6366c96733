"""The small helpers of Paddle's static mode that a script written for primgrad has no use for."""

import enum
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from framework import ops
from framework.autograd import PyLayer
from framework.core import parameter
from framework.core.cuda_driver import device_count
from framework.core.places import CPUPlace, CUDAPlace
from framework.core.tensor import Tensor
from framework.dygraph import no_grad
from framework.nn import layer
from framework.programs.parameters import make_parameter
from framework.programs.program import Program


class _ReduceStrategy(enum.Enum):
    AllReduce = 0
    Reduce = 1


@dataclass(slots=True)
class BuildStrategy:
    """Switches for Paddle's own graph passes. None changes a result, and our compiler reads none.

    An Executor runs in one place, so there is nothing to reduce or to synchronise either.
    """

    ReduceStrategy: ClassVar[type[_ReduceStrategy]] = _ReduceStrategy

    build_cinn_pass: bool = False
    debug_graphviz_path: str = ""
    enable_addto: bool = False
    enable_auto_fusion: bool = False
    enable_inplace: bool = True
    fuse_adamw: bool = False
    fuse_all_optimizer_ops: bool = False
    fuse_all_reduce_ops: bool = True
    fuse_bn_act_ops: bool = False
    fuse_bn_add_act_ops: bool = True
    fuse_broadcast_ops: bool = True
    fuse_elewise_add_act_ops: bool = False
    fuse_gemm_epilogue: bool = False
    fuse_relu_depthwise_conv: bool = False
    fused_attention: bool = False
    fused_feedforward: bool = False
    memory_optimize: bool | None = None
    reduce_strategy: _ReduceStrategy = _ReduceStrategy.AllReduce
    sequential_run: bool = False
    sync_batch_norm: bool = False


class CompiledProgram:
    """Gives the Program itself, since an Executor compiles every one."""

    def __new__(cls, program_or_graph: Program, build_strategy: Any = None) -> Any:
        if not isinstance(program_or_graph, Program):
            raise TypeError(
                f"CompiledProgram: expected a Program, got a {type(program_or_graph).__name__}."
            )
        return program_or_graph


def cpu_places(device_count: int | None = None) -> list[Any]:
    """List the CPU `device_count` times, by default as often as the variable CPU_NUM says."""
    count = int(os.environ.get("CPU_NUM", "1")) if device_count is None else device_count
    return [CPUPlace()] * count


def cuda_places(device_ids: Sequence[int] | None = None) -> list[CUDAPlace]:
    """List the places of these GPUs, by default of all."""
    return list(map(CUDAPlace, range(device_count()) if device_ids is None else device_ids))


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Run a block as it is. Paddle labels its ops with `prefix`; ours carry their source line."""
    yield


def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Tensor:
    """Make an untrained tensor that the startup Program fills, and that lasts between runs."""
    return make_parameter(shape, dtype, lambda: ops.full(shape, value, dtype), name, False)


def static_pylayer(
    forward_fn: Callable[..., Any],
    inputs: Sequence[Tensor],
    backward_fn: Callable[..., Any] | None = None,
    name: str | None = None,
) -> Any:
    """Call `forward_fn(*inputs)`, with `backward_fn(*grads)` as its derivative or else none."""

    class StaticPyLayer(PyLayer):
        @staticmethod
        def forward(ctx: Any, *args: Any, **_: Any) -> Any:
            return forward_fn(*args)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            assert backward_fn is not None
            return backward_fn(*grads)

    if backward_fn is None:
        with no_grad():
            return forward_fn(*inputs)
    return StaticPyLayer.apply(*inputs)


_counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def generate(key: str) -> str:
    """Return `key` with a number that it has not had yet."""
    return f"{key}_{next(_counts[key])}"


@contextmanager
def unique_name_guard() -> Iterator[None]:
    """Number automatic names from 0 for a block, those of layers and parameters included."""
    global _counts
    outer = _counts, parameter._numbers, layer._instance_numbers
    layer._instance_numbers = defaultdict(itertools.count)
    _counts = defaultdict(itertools.count)
    parameter._numbers = itertools.count()
    try:
        yield
    finally:
        _counts, parameter._numbers, layer._instance_numbers = outer
