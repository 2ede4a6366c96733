"""primgrad: deep learning with derivatives of any order, eager or compiled."""

import importlib as _importlib
import os as _os
import typing as _typing
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from framework import methods as _methods
from framework import row_sparse as _row_sparse  # noqa: F401  (Registers its ops.)
from framework.core.conversion import get_default_dtype as get_default_dtype
from framework.core.conversion import set_default_dtype as set_default_dtype
from framework.core.places import CPUPlace as CPUPlace
from framework.core.places import CUDAPlace as CUDAPlace
from framework.core.places import get_device as get_device
from framework.core.places import is_compiled_with_cuda as is_compiled_with_cuda
from framework.core.places import set_device as set_device
from framework.core.random import get_rng_state as get_rng_state
from framework.core.random import seed as seed
from framework.core.random import set_rng_state as set_rng_state
from framework.core.tensor import Tensor as Tensor
from framework.dygraph import enable_grad as enable_grad
from framework.dygraph import grad as grad
from framework.dygraph import is_grad_enabled as is_grad_enabled
from framework.dygraph import large_ops as _large_ops
from framework.dygraph import no_grad as no_grad
from framework.dygraph import set_grad_enabled as set_grad_enabled
from framework.ops import *
from framework.ops import linalg as linalg
from prim import prim_guard as prim_guard
from prim.dtypes import bool_ as bool  # noqa: F401
from prim.dtypes import complex64 as complex64
from prim.dtypes import complex128 as complex128
from prim.dtypes import float16 as float16
from prim.dtypes import float32 as float32
from prim.dtypes import float64 as float64
from prim.dtypes import int8 as int8
from prim.dtypes import int16 as int16
from prim.dtypes import int32 as int32
from prim.dtypes import int64 as int64
from prim.dtypes import uint8 as uint8

if _typing.TYPE_CHECKING:
    from framework import amp as amp
    from framework import autograd as autograd
    from framework import autojac as autojac
    from framework import compat as compat
    from framework import device as device
    from framework import distributed as distributed
    from framework import distribution as distribution
    from framework import fft as fft
    from framework import func as func
    from framework import geometric as geometric
    from framework import io as io
    from framework import jit as jit
    from framework import metric as metric
    from framework import nn as nn
    from framework import onnx as onnx
    from framework import optimizer as optimizer
    from framework import parallel as parallel
    from framework import profiler as profiler
    from framework import regularizer as regularizer
    from framework import sparse as sparse
    from framework import static as static
    from framework import storage as storage
    from framework import testing as testing
    from framework import tree as tree
    from framework import vision as vision
    from framework.autograd.recompute import recompute as recompute
    from framework.compiler.backend import get_num_threads as get_num_threads
    from framework.compiler.backend import set_num_threads as set_num_threads
    from framework.nn.parameters import ParamAttr as ParamAttr
    from framework.nn.parameters import create_parameter as create_parameter
    from framework.nn.summary import summary as summary
    from framework.parallel import DataParallel as DataParallel
    from framework.static import disable_static as disable_static
    from framework.static import enable_static as enable_static
    from framework.static import in_dynamic_mode as in_dynamic_mode
    from framework.storage import load as load
    from framework.storage import save as save

__version__ = "0.1.0"

newaxis = None

# Packages, and names with their modules, that load on first use to keep `import framework` quick.
_PACKAGES = (
    "amp",
    "autograd",
    "autojac",
    "compat",
    "device",
    "distributed",
    "distribution",
    "fft",
    "func",
    "geometric",
    "io",
    "jit",
    "metric",
    "nn",
    "onnx",
    "optimizer",
    "parallel",
    "profiler",
    "regularizer",
    "sparse",
    "static",
    "storage",
    "testing",
    "tree",
    "vision",
)
_NAMES = {
    "recompute": "autograd.recompute",
    "get_num_threads": "compiler.backend",
    "set_num_threads": "compiler.backend",
    "ParamAttr": "nn.parameters",
    "create_parameter": "nn.parameters",
    "summary": "nn.summary",
    "DataParallel": "parallel",
    "disable_static": "static",
    "enable_static": "static",
    "in_dynamic_mode": "static",
    "load": "storage",
    "save": "storage",
}
_TORCH_NAMES = {
    "compile": "jit.to_static",
    "from_numpy": "to_tensor",
    "manual_seed": "seed",
    "optim": "optimizer",
    "tensor": "to_tensor",
    "vmap": "func.vmap",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PACKAGES and name not in _NAMES:
            hint = f". Write fw.{_TORCH_NAMES[name]}." if name in _TORCH_NAMES else ""
            raise AttributeError(f"module 'framework' has no attribute {name!r}{hint}")
        module = _importlib.import_module(f"framework.{_NAMES.get(name, name)}")
        globals()[name] = module if name in _PACKAGES else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_PACKAGES, *_NAMES})


_methods.bind()
_large_ops.install()
# MPICH's and Open MPI's mpiexec set these.
if _os.environ.get("PMI_SIZE", "1") != "1" or _os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
    from framework.parallel import launch as _launch

    _launch.watch_for_early_end()
