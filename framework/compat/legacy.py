"""The names that Paddle keeps at paths that primgrad does not have."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from framework import autograd, ops, optimizer, static
from framework.compat import prim_switches
from framework.core import conversion, places
from framework.core.parameter import Parameter
from framework.dygraph import enable_grad, grad, is_grad_enabled, no_grad, set_grad_enabled
from framework.nn.layer import Layer
from framework.nn.parameters import ParamAttr, create_parameter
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
    dtypes = _pick(conversion, "get_default_dtype", "set_default_dtype")
    execution = _pick(static, "Executor", "gradients")
    parameters = {"Parameter": Parameter, "EagerParamBase": Parameter}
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
        "paddle.autograd": {
            f.__name__: f for f in (enable_grad, grad, is_grad_enabled, no_grad, set_grad_enabled)
        },
        "paddle.static": {"create_parameter": create_parameter},
        "paddle.base": devices | programs | modes | execution | {"ParamAttr": ParamAttr},
        "paddle.base.backward": _pick(static, "append_backward", "gradients"),
        "paddle.base.core": devices | _pick(prim_switches, *prim_switches.__all__),
        "paddle.base.dygraph": {
            "guard": guard,
            "to_variable": ops.to_tensor,
            "grad": grad,
            "no_grad": no_grad,
        },
        "paddle.base.framework": programs | modes | parameters,
        "paddle.framework": devices | modes | dtypes | {"ParamAttr": ParamAttr},
        "paddle.incubate": {},
        "paddle.incubate.autograd": {
            "jvp": autograd.jvp,
            "vjp": autograd.vjp,
            "enable_prim": enable_prim,
            "disable_prim": disable_prim,
            "prim_enabled": prim_switches._is_all_prim_enabled,
        },
        "paddle.incubate.optimizer": {"LBFGS": optimizer.LBFGS},
    }
