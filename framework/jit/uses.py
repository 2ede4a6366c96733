"""What code that is not watched, such as NumPy's, may do with the objects that it is handed."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from framework.core.tensor import Tensor
from framework.jit import purity
from framework.jit.guards import (
    LRU_CACHE,
    MISSING,
    Location,
    container_type,
    contents,
    native_attribute,
)
from framework.jit.journal import Journal
from framework.jit.obstacles import Doubt, TraceObstacle, name_of
from framework.jit.provenance import MadeObjects, is_library, is_library_name, is_own, is_symbolic
from framework.jit.watched_code import Watch, watch_for
from framework.nn.layer import Layer

KNOWN = (*purity.CONSTANTS, *purity.HOLDERS, *purity.RECORDS, *purity.NATIVE_CALLABLES, ContextVar)
_CALLABLES = (FunctionType, type, *purity.NATIVE_CALLABLES)
# Callables that bring their own receiver or arguments, and so may bring state.
_BOUND = (types.BuiltinFunctionType, types.MethodWrapperType, functools.partial)
FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Uses:
    """Accounts for whole objects. `Accesses` and `Accountant` add the finer operations."""

    def __init__(self, originals: Mapping[Tensor, Tensor]) -> None:
        self.made = MadeObjects()
        self.journal = Journal(self.made)
        # What the instruction at hand is: its spelling, and its part in a counter's update.
        self.spelling = ""
        self.begins_count = False
        self.ends_count = False
        # Whether its result may be new although a container holds it, as a `defaultdict` does.
        self.stores_result = False
        # The code of a cached function that is being asked. If it starts, the cache has missed.
        self.cached_code: CodeType | None = None
        # The containers among the arguments, by id. The function gets copies.
        self.copied: dict[int, Any] = {}
        # The tensor arguments, by the proxies that the function gets.
        self._originals = originals
        # The ids of classes' dicts. They are guarded item by item, and never put back as a whole.
        self._class_namespaces: set[int] = set()
        self._bases: dict[type, type] = {}

    def use(self, value: Any, deep: bool = True, may_call: bool = True) -> None:
        """Account for code that is not watched reading or changing a value.

        With `deep`, it may do so to the value's items at every depth.
        """
        pending = [value]
        seen: dict[int, Any] = {}
        while pending:
            value = pending.pop()
            if not issubclass(type(value), purity.CONSTANTS) and id(value) not in seen:
                seen[id(value)] = value
                if not issubclass(type(value), _CALLABLES):
                    pending += self._use_one(value, deep)
                elif deep and may_call:
                    pending += self._use_callable(value)
                else:
                    self._meet(value)

    def _use_all(self, values: list[Any], deep: bool = True) -> bool:
        for value in values:
            self.use(value, deep)
        return True

    def _use_one(self, value: Any, deep: bool) -> Iterable[Any]:
        """Account for the use of one object, and return those of its parts that are used too."""
        kind = type(value)
        self._meet(value)
        if issubclass(kind, Tensor) or kind is types.GeneratorType:
            return ()
        if (base := container_type(value)) is not None:
            if base is LRU_CACHE and value not in self.made:
                raise Doubt(TraceObstacle.UNKNOWN_CALL, name=name_of(value))
            if base is np.ndarray and (value.dtype.hasobject or hasattr(value, "__dict__")):
                raise self._unknown(value)
            if value not in self.made and id(value) not in self._class_namespaces:
                self._refuse_copied(value)
                self.journal.read_contents(value)
                if issubclass(kind, defaultdict):
                    self.journal.read(self._field(value, "default_factory"))
            return contents(value, base) if deep and base not in (np.ndarray, LRU_CACHE) else ()
        if kind is operator.attrgetter and deep:
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name="attrgetter")
        if issubclass(kind, ModuleType | ContextVar):
            return ()
        if issubclass(kind, BaseException) and value not in self.made:
            self.journal.read(self._field(value, "args"))
        if self._native_base(kind) is not object:
            # A view or an iterator shows the container behind it even to a shallow use.
            is_view = not issubclass(kind, tuple | frozenset | types.SimpleNamespace)
            if kind is types.SimpleNamespace and deep:
                return [self._namespace(value) or vars(value)]
            return gc.get_referents(value) if deep or (is_view and value not in self.made) else ()
        if inspect.getattr_static(value, "__array_interface__", None) is not None:
            raise self._unknown(value)
        if deep and is_library_name(str(kind.__module__)) and not is_own(kind.__module__):
            # Its methods are not watched if primgrad calls them.
            return [self._namespace(value)]
        return ()

    def _use_callable(self, function: Any) -> Iterable[Any]:
        if isinstance(function, type):
            self._meet_class(function)
            is_known = purity.is_pure(self._native_base(function)) or function is type(None)
        elif type(function) is FunctionType:
            self.enter(function)
            is_foreign = watch_for(function) is Watch.WITH_CALLER and not purity.is_pure(function)
            # primgrad may call it, and then it would not be watched.
            is_known = not is_foreign or hasattr(function, "__wrapped__") or function in self.made
        else:
            if wrapped := purity.wrapped_by_ufunc(function):
                return wrapped
            receiver = getattr(function, "__self__", None)
            if receiver is not None and not isinstance(receiver, ModuleType):
                owner = receiver if isinstance(receiver, type) else type(receiver)
                if purity.is_pure_method(self._native_base(owner), function.__name__) and not (
                    function.__name__.endswith(("attr__", "attribute__"))
                    or purity.formats_attributes(receiver, function.__name__)
                ):
                    return [receiver]
            owner = getattr(function, "__objclass__", object)
            is_method = owner is not object and purity.is_pure_method(owner, function.__name__)
            is_known = is_method or purity.is_pure(function) or function is id
        if not is_known:
            raise Doubt(TraceObstacle.UNKNOWN_CALL, name=full_name(function))
        return ()

    def _meet(self, value: Any, must_be_known: bool = True) -> None:
        """Guard the class of an object, which must keep its state where we can see it."""
        cls = type(value)
        if issubclass(cls, Tensor) and is_own(cls.__module__):
            return
        self._meet_class(cls)
        if self._is_made(value):
            return
        base = self._native_base(cls)
        if base is not cls and not is_own(cls.__module__):
            self.journal.read(self._field(value, "__class__"))
        is_known = base is object or issubclass(base, KNOWN) or container_type(value)
        if must_be_known and not is_known and base not in (*FIELDS, types.CellType):
            raise self._unknown(value)

    def _unknown(self, value: Any) -> Doubt:
        cls = type(value)
        if self._native_base(cls).__module__.startswith(("numpy.random", "_random")):
            is_global = cls.__name__ == "RandomState" and value is np.random.mtrand._rand
            source = "NumPy's global random generator" if is_global else "a random generator"
            return Doubt(TraceObstacle.DRAWS, source=source)
        name = self.journal.name_of(value)
        return Doubt(TraceObstacle.UNKNOWN_OBJECT, name=name, kind=cls.__name__)

    def _meet_class(self, cls: type) -> None:
        """Guard the special methods of a class of the user's, which Python calls unannounced."""
        if cls in self._bases:
            return
        self._bases[cls] = purity.native_base(cls)
        # So does primgrad with any method of a `PyLayer` or an optimizer.
        extends_ours = not issubclass(cls, Layer) and any(is_own(x.__module__) for x in cls.__mro__)
        for base in cls.__mro__:
            if purity.is_frozen(base) or is_library_name(str(base.__module__)):
                continue
            name = base.__name__
            self.journal.read(Location(getattr, base, "__mro__", f"{name}.__mro__"))
            self._read_class_namespace(
                base,
                lambda key, member: (extends_ours or key.startswith("__")) and callable(member),
            )
            for key, member in list(vars(base).items()):
                member = member.__func__ if type(member) is staticmethod else member
                # No frame would show what such a special method does.
                if key.startswith("__") and type(member) in _BOUND:
                    self.use(member)

    def _read_class_namespace(
        self, cls: type, is_wanted: Callable[[str, Any], bool] | None = None
    ) -> None:
        """Guard the number of a class's own attributes, and all or some of their values."""
        namespace = class_location(cls, "").owner
        self._class_namespaces.add(id(namespace))
        self.journal.read(Location(_size, namespace, None, f"the attributes of {cls.__name__}"))
        for key, member in namespace.items():
            if is_wanted is None or is_wanted(key, member):
                self.journal.read(class_location(cls, key))

    def _native_base(self, cls: type) -> type:
        self._meet_class(cls)
        return self._bases[cls]

    def _is_made(self, value: Any) -> bool:
        return value in self.made or is_symbolic(value)

    def _is_proxy(self, value: Any) -> bool:
        return issubclass(type(value), Tensor) and value in self._originals

    def _refuse_copied(self, container: Any) -> None:
        if id(container) in self.copied:
            self.journal.read_contents(container)

    def _special(self, owner: Any, name: str) -> Any:
        """Find the special method that Python is about to call. `_meet` guards those."""
        self._meet(owner)
        return next((vars(x)[name] for x in type(owner).__mro__ if name in vars(x)), MISSING)

    def _namespace(self, owner: Any) -> dict[str, Any] | None:
        """Return the dict of an outside object's attributes, if it has one."""
        if self._is_made(owner) or not type(owner).__dictoffset__:
            return None
        if isinstance(owner, ModuleType):
            return vars(owner)
        namespace = self.journal.read(self._field(owner, "__dict__"))
        return None if namespace is MISSING else namespace

    def _field(self, owner: Any, name: str) -> Location:
        hooks = (getattr(type(owner), hook, None) for hook in ("__getattr__", "__getattribute__"))
        is_hooked = FunctionType in map(type, hooks) and not isinstance(owner, type)
        reader = native_attribute if is_hooked else getattr
        return Location(reader, owner, name, self._spelled(owner, name))

    def _spelled(self, owner: Any, name: str) -> str:
        if self.spelling.endswith(f".{name}"):
            return self.spelling
        return f"{self.journal.name_of(owner)}.{name}"

    def enter(self, function: FunctionType) -> None:
        """Account for the start of a Python function: its code and its defaults may be replaced."""
        if function in self.made or is_library(function.__globals__):
            return
        fields = ["__code__"]
        fields += [x for x in ("__defaults__", "__kwdefaults__") if getattr(function, x)]
        for field in fields:
            self.journal.read(Location(getattr, function, field, f"{name_of(function)}.{field}"))
        self.use(function.__kwdefaults__, deep=False)


def class_location(cls: type, name: str) -> Location:
    """Return where a class itself keeps an attribute."""
    (namespace,) = gc.get_referents(vars(cls))  # The dict behind the read-only view.
    return Location(dict.get, namespace, name, f"{cls.__name__}.{name}", cls)


def full_name(function: Callable[..., Any]) -> str:
    """Name a function with its module."""
    module = getattr(function, "__module__", None)
    return name_of(function) if module in (None, "builtins") else f"{module}.{name_of(function)}"


def _size(namespace: dict[str, Any], *_: Any) -> int:
    return len(namespace)
