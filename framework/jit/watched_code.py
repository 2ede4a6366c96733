"""Which Python code is followed while a function is traced."""

from enum import Enum, auto
from types import CodeType, FrameType, FunctionType
from typing import Any

from framework.core.program import Guard
from framework.jit.provenance import is_library, is_own


class Watch(Enum):
    ALWAYS = auto()
    # Only when watched code calls it. What primgrad does with a library is its own affair.
    WITH_CALLER = auto()
    # The rest of primgrad, which guards the state that it reads by itself.
    NEVER = auto()


# Built-in layers keep their settings in attributes, as users' own do.
_LAYERS = (
    "framework.nn.layer",
    "framework.nn.containers",
    "framework.nn.initializer",
    "framework.nn.translated",
    "framework.nn.torch_names",
    "framework.nn.utils.weight_norm",
)
# These only number a new layer, or are accounted for as a whole.
_LAYER_PLUMBING = ("Layer.__init__", "Layer.__setattr__", "Layer._members", "Layer._watched")
# These read and write files, or keep a position.
_STATEFUL = ("framework.io", "framework.storage", "framework.onnx", "framework.profiler")
# An optimizer reads its scheduler afresh on every call, but a rate that the user's code asks for
# is a Python value.
_SCHEDULERS = "framework.optimizer.lr"
# These call CuPy and NVIDIA's libraries, whose Python is no more the user's than NumPy's is.
_GPU_DRIVERS = (
    "framework.core.cuda_driver",
    "framework.compiler.cuda.code_cache",
    "framework.compiler.cuda.cublas",
)

# Functions of ours with an effect that a trace neither repeats nor undoes.
UNREPEATABLE = frozenset(
    {
        "make_parameter",
        "Parameter.__init__",
        "Optimizer.add_param_group",
        "set_default_dtype",
        "set_device",
        "set_tf32",
        "set_num_threads",
        "enable_static",
        "disable_static",
        "enable_to_static",
    }
)

# Only these may leave the recording: they work on constants, or make what every run will use.
_MAY_RUN_EAGERLY = (
    "framework.func.custom.callback",
    "framework.autojac",
    "framework.calculus",
    "framework.compiler",
    "framework.control.graph_op",
    "framework.dygraph",
)


def eager_caller(frame: FrameType) -> str | None:
    """Name the function that enters `recording(None)` in this frame, unless it is one that may.

    It would read and write real tensors, which no later call would do again.
    """
    caller: Any = frame.f_back
    while caller.f_globals["__name__"] in ("contextlib", "framework.control.blocks"):
        caller = caller.f_back
    may = caller.f_globals["__name__"].startswith(_MAY_RUN_EAGERLY)
    return None if may else caller.f_code.co_qualname


def drives_gpu(frame: FrameType) -> bool:
    """Say whether this frame hands work to a GPU, so that nothing it calls is followed."""
    return frame.f_globals.get("__name__") in _GPU_DRIVERS


def watch_for(function: FunctionType) -> Watch:
    """Say when the instructions of a function are followed."""
    return watch_for_code(function.__code__, function.__globals__)


def watch_for_code(code: CodeType, namespace: dict[str, Any]) -> Watch:
    """Do `watch_for` on a function's code and globals."""
    if not is_library(namespace):
        return Watch.ALWAYS
    module = namespace["__name__"]
    if not is_own(module) or module == _SCHEDULERS:
        return Watch.WITH_CALLER
    if module.startswith(_STATEFUL):
        return Watch.ALWAYS
    is_plumbing = code.co_qualname.partition(".<locals>")[0] in _LAYER_PLUMBING
    return Watch.ALWAYS if module.startswith(_LAYERS) and not is_plumbing else Watch.NEVER


def is_layer_guard(guard: Guard) -> bool:
    """Say whether a layer made this guard. The journal has that read, and the writes too."""
    return type(guard.read) is FunctionType and guard.read.__module__.startswith(_LAYERS)
