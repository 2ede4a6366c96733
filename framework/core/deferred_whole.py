"""Common functions of several ops, which `auto_compile` records as one."""

from typing import Any

from framework.core.lazy import DEFERRER
from framework.core.op_origins import BUILT_IN
from prim.families import Composite
from prim.op import Rule
from prim.operand import RECORDER


class DeferredWhole(Composite):
    """Decorates such a function. Recording an op costs the same whatever the op does.

    Anywhere else a call applies the body, so no graph holds this op and it is not registered.
    """

    def __init__(self, body: Rule) -> None:
        name = body.__name__.lstrip("_")
        super().__init__(name, body, kernel=None, fused_vjp=None, multiple=False)
        BUILT_IN.add(self)

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        deferrer = DEFERRER.get()
        if deferrer is not None and RECORDER.get() is None:
            result = deferrer.defer(self, operands, attrs)
            if result is not None:
                return result
        return self.body(*operands, **attrs)
