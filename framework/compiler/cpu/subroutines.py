"""Functions that the kernels of one module share."""

from collections.abc import Callable

from framework.compiler.llvm.builder import POINTER, Builder, Module
from prim.dtypes import int64


def subroutine(
    module: Module, name: str, pointers: int, integers: int, body: Callable[[Builder], None]
) -> str:
    """Define a function of so many pointers and then integers, unless it is there. Returns `name`.

    The name must say all that the code depends on.
    """
    if name not in module.functions:
        body(module.function(name, [POINTER] * pointers + [int64] * integers, "noinline"))
    return name
