"""The names that Paddle keeps at paths that primgrad does not have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framework import metric, ops, optimizer, static
from framework.autograd import incubate
from framework.compat import internals, pir, prim_switches, static_names
from framework.compat.dtype_names import DataType, VarDesc
from framework.core import conversion, places
from framework.core.parameter import Parameter
from framework.core.tensor import Tensor
from framework.dygraph import enable_grad, grad, is_grad_enabled, no_grad, set_grad_enabled
from framework.nn.layer import Layer
from framework.nn.layers import attention, recurrent, transformer
from framework.nn.parameters import ParamAttr, create_parameter
from framework.nn.translated import TranslatedLayer
from framework.programs import scope
from prim.operand import recording

# The release whose names and defaults are followed. Libraries check it when they are imported.
PADDLE_VERSION = "3.3.1"


@contextmanager
def guard(place: Any = None) -> Iterator[None]:
    """Run a block eagerly, even in static mode."""
    places.as_place(place)
    with recording(None):
        yield


def enable_prim() -> None:
    """Decompose composites as they are added to a Program."""
    prim_switches._set_prim_all_enabled(True)


def disable_prim() -> None:
    """Keep composites whole in a Program."""
    prim_switches._set_prim_all_enabled(False)


def _pick(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def legacy_paths() -> dict[str, dict[str, Any]]:
    """Map each of Paddle's modules to the names that our module of the same path lacks."""
    devices = _pick(places, "CPUPlace", "CUDAPlace", "is_compiled_with_cuda")
    programs = _pick(
        static, "Program", "default_main_program", "default_startup_program", "program_guard"
    )
    modes = {"in_dynamic_mode": static.in_dynamic_mode, "in_dygraph_mode": static.in_dynamic_mode}
    modes |= _pick(internals, "in_pir_mode", "in_dynamic_or_pir_mode", "use_pir_api")
    scopes = _pick(scope, "global_scope", "scope_guard")
    values = {"Value": pir.Value, "Program": static.Program}
    dtypes = _pick(conversion, "get_default_dtype", "set_default_dtype")
    execution = _pick(static, "Executor", "gradients")
    parameters = {"Parameter": Parameter, "EagerParamBase": Parameter, "Variable": Tensor}
    core = {"Scope": scope.Scope, "DataType": DataType, "VarDesc": VarDesc}
    backward = _pick(internals, "_as_list", "_append_grad_suffix_")
    helpers = _pick(
        static_names, "BuildStrategy", "CompiledProgram", "cpu_places", "cuda_places", "name_scope"
    )
    unique_name = {"generate": static_names.generate, "guard": static_names.unique_name_guard}
    major, minor, patch = PADDLE_VERSION.split(".")
    return {
        "paddle": {"__version__": PADDLE_VERSION, "dtype": np.dtype},
        "paddle.version": {
            "full_version": PADDLE_VERSION,
            "major": major,
            "minor": minor,
            "patch": patch,
        },
        "paddle.device": devices,
        "paddle.nn.layer": {"Layer": Layer},
        "paddle.nn.layer.layers": {"Layer": Layer},
        "paddle.nn.layer.rnn": _pick(recurrent, *recurrent.__all__),
        "paddle.nn.layer.transformer": _pick(transformer, *transformer.__all__)
        | _pick(attention, "MultiHeadAttention"),
        "paddle.autograd": {
            f.__name__: f for f in (enable_grad, grad, is_grad_enabled, no_grad, set_grad_enabled)
        },
        "paddle.autograd.backward_utils": {"ValueDict": pir.ValueDict},
        "paddle.jit": {"TranslatedLayer": TranslatedLayer},
        "paddle.pir": values,
        "paddle.static": {
            **scopes,
            **helpers,
            "Scope": scope.Scope,
            "Variable": Tensor,
            "accuracy": metric.accuracy,
            "create_global_var": static_names.create_global_var,
            "create_parameter": create_parameter,
        },
        "paddle.static.nn": {"static_pylayer": static_names.static_pylayer},
        "paddle.utils": {},
        "paddle.utils.unique_name": unique_name,
        "paddle.base": {
            **devices,
            **programs,
            **modes,
            **execution,
            **scopes,
            **helpers,
            "ParamAttr": ParamAttr,
            "Scope": scope.Scope,
        },
        "paddle.base.unique_name": unique_name,
        "paddle.base.backward": backward | _pick(static, "append_backward", "gradients"),
        "paddle.base.core": devices | core | _pick(prim_switches, *prim_switches.__all__),
        "paddle.base.executor": scopes | {"Executor": static.Executor},
        "paddle.base.libpaddle": devices | core,
        "paddle.base.libpaddle.pir": values | {"clone_program": pir.clone_program},
        "paddle.base.dygraph": {
            "guard": guard,
            "to_variable": ops.to_tensor,
            "grad": grad,
            "no_grad": no_grad,
        },
        "paddle.base.framework": programs
        | modes
        | parameters
        | _pick(internals, "non_static_only"),
        "paddle.framework": devices | modes | dtypes | {"ParamAttr": ParamAttr},
        "paddle.incubate": {},
        "paddle.incubate.autograd": {
            **_pick(incubate, "Hessian", "Jacobian", "forward_grad", "grad", "jvp", "vjp"),
            "enable_prim": enable_prim,
            "disable_prim": disable_prim,
            "prim_enabled": prim_switches._is_all_prim_enabled,
        },
        "paddle.incubate.autograd.utils": _pick(internals, "as_tensors"),
        "paddle.incubate.optimizer": {"LBFGS": optimizer.LBFGS},
    }
