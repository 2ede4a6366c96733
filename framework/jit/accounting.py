"""What Python's operations read and write: attributes, items, calls, and code that is not watched.

Each method is given the operands of an operation that is about to happen. It enters the outside
state that this touches in the journal, or raises `Doubt`. Python code that the operation runs, such
as a property's, is watched in its turn.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import logging
import operator
from abc import ABCMeta
from contextvars import ContextVar
from types import (
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any

import numpy as np

from framework.jit import purity
from framework.jit.accesses import Accesses
from framework.jit.guards import (
    LRU_CACHE,
    MISSING,
    Location,
    container_type,
    native_attribute,
)
from framework.jit.obstacles import Doubt, TraceObstacle, name_of
from framework.jit.provenance import holds_symbols, is_library, is_own
from framework.jit.switches import RETRACE_CAUSE
from framework.jit.uses import KNOWN, full_name
from framework.jit.watched_code import Watch, watch_for
from framework.nn.layer import Layer
from prim.operand import RECORDER

# The slots of `object` and its like, which reach into an instance by name.
_GETTERS = (getattr, hasattr, object.__getattribute__, type.__getattribute__)
_SETTERS = (setattr, delattr, Layer.__setattr__, object.__setattr__, object.__delattr__)
_LOGGERS = (logging.Logger, logging.RootLogger)
_SUBCLASS_CHECKS = (vars(type)["__subclasscheck__"], ABCMeta.__subclasscheck__)


class Accountant(Accesses):
    """Accounts for the operations of one call of a traced function. This class adds calls."""

    # Whether a `print` counts as a write that later calls may skip.
    may_skip_print = False

    def call(self, function: Any, args: list[Any]) -> bool:
        """Account for a call, whose keywords' values follow the other `args`.

        Returns whether the callee is not watched, so that nothing shows what it does with the
        results of any Python code that it calls.
        """
        kind = type(function)
        if kind is MethodType:
            return self.call(function.__func__, [function.__self__, *args])
        if kind is functools.partial:
            self.use(function.keywords, deep=False)
            return self.call(function.func, [*function.args, *args, *function.keywords.values()])
        if purity.interns(function):
            return self._use_all(args, deep=False)
        if function is logging.Logger.isEnabledFor and type(args[0]) in _LOGGERS:
            function(*args)  # It caches its answer under a lock, and then only reads that.
        if kind is FunctionType and function is not Layer.__setattr__:
            if not purity.is_pure(function) and watch_for(function) is not Watch.NEVER:
                return False
            return self._use_all(args)
        if kind is operator.attrgetter and len(args) == 1:
            for path in function.__reduce__()[1]:
                self._get_path(args[0], path)
            return False
        if kind is LRU_CACHE:
            return self._call_cached(function, args)
        if kind is FunctionType or issubclass(kind, purity.NATIVE_CALLABLES):
            return self._call_native(function, args)
        if purity.makes_generator(function) and len(args) == 1 and isinstance(args[0], int):
            return True
        if kind.__name__ == "cython_function_or_method":
            return self._call_compiled(function, args)
        if type(method := self._special(function, "__call__")) is FunctionType:
            if not is_own(kind.__module__) or not hasattr(function, "dygraph_function"):
                return self.call(method, [function, *args])
            # A compiled function is inlined.
            return self.call(function.dygraph_function, args)
        if issubclass(kind, type):
            return self._construct(function, args)
        if method is MISSING:
            return False
        self.use(function)
        return self._use_all(args)

    def _call_compiled(self, function: Any, args: list[Any]) -> bool:
        """Account for a function from an extension, which takes `self` as Python's own do."""
        if args and function.__qualname__.startswith(f"{type(args[0]).__name__}."):
            return self._call_method(function.__name__, args[0], args[1:])
        return self._call_function(function, args)

    def _get_path(self, owner: Any, path: str) -> None:
        """Account for a dotted name, as long as finding the owner of each part runs no code."""
        *steps, last = path.split(".")
        for name in steps:
            self.get_attribute(owner, name)
            found = inspect.getattr_static(owner, name, MISSING)
            if type(found) is MemberDescriptorType:
                found = native_attribute(owner, name, MISSING)
            if found is MISSING or hasattr(type(found), "__get__"):
                raise Doubt(TraceObstacle.UNKNOWN_CALL, name=f"attrgetter({path!r})")
            owner = found
        self.get_attribute(owner, last)

    def _construct(self, cls: type, args: list[Any]) -> bool:
        self._meet_class(cls)
        base = self._native_base(cls)
        if cls is operator.attrgetter:
            return False
        if not purity.is_pure(base) or hasattr(cls, "__del__"):
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=name_of(cls))
        if cls is type and len(args) != 1:
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name="type")
        if cls in purity.BLIND:
            for arg in args[:1]:
                self._meet(arg, must_be_known=False)
            return False
        if base is not object and not issubclass(base, tuple):
            return self._use_all(args, deep=cls not in purity.SHALLOW)
        if base is not object and type(cls.__new__) is not FunctionType:
            return self._use_all(args, deep=False)
        initialiser = cls.__init__  # type: ignore[misc]
        return type(initialiser) is FunctionType and self.call(initialiser, args)

    def _call_cached(self, function: Any, args: list[Any]) -> bool:
        if function in self.made:
            self.call(function.__wrapped__, args)
        elif type(function.__wrapped__) is FunctionType:
            self.journal.read_contents(function)
            self.cached_code = function.__wrapped__.__code__
        else:
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=name_of(function))
        self._use_all(args)
        return False

    def _call_native(self, function: Any, args: list[Any]) -> bool:
        name = function.__name__
        receiver = getattr(function, "__self__", None)
        self._use_all(purity.wrapped_by_ufunc(function) + purity.wrapped_by_ufunc(receiver))
        if receiver is not None and not isinstance(receiver, ModuleType):
            if isinstance(receiver, type) and (name == "__new__" or name not in vars(type)):
                return self._call_class_method(receiver, name, args)
            args = [receiver, *args]
            mro = type(receiver).__mro__
            owner = getattr(function, "__objclass__", self._native_base(type(receiver)))
            function = vars(owner if owner in mro else object).get(name, function)
        elif not hasattr(function, "__objclass__"):
            return self._call_function(function, args)
        if name in ("__getattribute__", "__setattr__", "__delattr__"):
            return self._call_function(getattr(object, name), args)
        return bool(args) and self._call_method(name, args[0], args[1:])

    def _call_class_method(self, cls: type, name: str, args: list[Any]) -> bool:
        base = self._native_base(cls)
        if not purity.is_pure_method(base, name) and not (
            name != "__new__" and purity.is_pure(base)
        ):
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=f"{cls.__name__}.{name}")
        return self._use_all(args, deep=name != "__new__")

    def _call_function(self, function: Any, args: list[Any]) -> bool:
        is_named = len(args) > 1 and isinstance(args[1], str)
        if function in _GETTERS and is_named:
            self.get_attribute(args[0], args[1])
        elif function in (setattr, delattr) and is_named:
            self.assign_attribute(*args[:3])
        elif function in _SETTERS and is_named:
            self.set_attribute(*args[:3])
        elif function is vars and args:
            self.get_attribute(args[0], "__dict__")
        elif function is id:
            if any(map(self._is_proxy, args)):
                raise Doubt(TraceObstacle.READS_ARGUMENT, name="identity")
        elif function in purity.BLIND:
            for arg in args:
                self._meet(arg, must_be_known=False)
            if function is isinstance and len(args) == 2:
                self._check_class(type(args[0]), args[1], only_abstract=True)
            elif function is issubclass and len(args) == 2 and isinstance(args[0], type):
                self._check_class(args[0], args[1], only_abstract=False)
            return True
        elif function is print and self.may_skip_print:
            if holds_symbols(args, self._originals):
                raise Doubt(TraceObstacle.NOT_CONCRETE, message="The function prints a tensor")
            self.journal.note_print()
            return self._use_all(args)
        elif purity.is_pure(function):
            calls_first = function is iter and len(args) > 1
            return self._use_all(args, deep=calls_first or function not in purity.SHALLOW)
        elif function is eval and len(args) > 1 and type(args[1]) is dict:
            # The expression is watched like any other code, unless it would pass for a library's.
            if is_library(args[1]):
                raise Doubt(TraceObstacle.UNKNOWN_CALL, name="eval")
        elif function not in (globals, builtins.__build_class__):
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=full_name(function))
        return False

    def _check_class(self, cls: type, wanted: Any, only_abstract: bool) -> None:
        """Guard the answers of `issubclass`, which `register` or new bases may change."""
        if type(wanted) in (tuple, UnionType):
            for part in getattr(wanted, "__args__", wanted):
                self._check_class(cls, part, only_abstract)
            return
        may_change = isinstance(wanted, ABCMeta if only_abstract else type)
        if may_change and type(wanted).__subclasscheck__ in _SUBCLASS_CHECKS:
            name = f"issubclass({cls.__name__}, {wanted.__name__})"
            self.journal.read(Location(_is_subclass, cls, wanted, name))

    def _call_method(self, name: str, receiver: Any, args: list[Any]) -> bool:
        self._meet(receiver)
        base = self._native_base(type(receiver))
        if base is ContextVar and name == "get":
            # The other two are ours, and tell whether the function is being traced.
            if receiver is not RETRACE_CAUSE and receiver is not RECORDER:
                self.journal.read(Location(_context_value, receiver, None, receiver.name))
            return False
        if base is GeneratorType:
            return False  # It is one of this call's own, and is watched.
        is_made = receiver in self.made
        is_made_state = is_made and not issubclass(base, (*KNOWN, np.ndarray))
        if not is_made_state and not purity.is_pure_method(base, name):
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=f"{type(receiver).__name__}.{name}")
        if purity.formats_attributes(receiver, name):
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name="str.format")
        if name in ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__"):
            if hasattr(receiver, "__slots__") and not is_made:
                raise Doubt(TraceObstacle.UNKNOWN_CALL, name=f"{type(receiver).__name__}.{name}")
            self._namespace_handed_out(receiver)
            self.use(self._namespace(receiver), deep=False)
        if container_type(receiver) in (None, np.ndarray):
            return self._use_all(args if is_made_state else [receiver, *args])
        if isinstance(receiver, dict) and name in ("get", "__getitem__", "__contains__") and args:
            self._use_as_key(receiver, args[0])
            if name != "__getitem__" and (location := self._item(receiver, args[0])):
                self.journal.read(location, self.begins_count)
                return False
        elif name in purity.APPENDING_METHODS and not is_made:
            self._refuse_copied(receiver)
            self.journal.append_to(receiver)
            return name == "extend" and self._use_all(args, deep=False)
        elif name not in purity.STORAGE_METHODS:
            return self._use_all([receiver, *args])
        self.use(receiver, deep=False)
        return False


def _is_subclass(cls: type, wanted: type, default: Any) -> Any:
    try:
        return issubclass(cls, wanted)
    except TypeError:  # A protocol with data members.
        return default


def _context_value(variable: ContextVar[Any], _: None, default: Any) -> Any:
    return variable.get(default)
