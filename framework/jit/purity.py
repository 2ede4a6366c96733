"""The library code that is known to be pure. A call to any other native code ends a trace.

*Pure* code depends on nothing but its arguments, and changes nothing else. It may change them:
those that outlive the call are copied beforehand.
"""
# ruff: noqa: SIM905

import collections
import functools
import gc
import itertools
import logging
import operator
import re
import sys
import types
from typing import Any

import numpy as np

from framework.jit.guards import CONTAINERS, LRU_CACHE

_IMMUTABLE_FLAG = 1 << 8
_HEAP_FLAG = 1 << 9
_DOTTED_FIELD = re.compile(r"\{[^{}:]*\.")
NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

# Objects with no state that could change.
CONSTANTS = (
    *(type(None), type(...), type(NotImplemented), int, float, complex, str, bytes, range),
    *(np.number, np.bool_, np.character, np.dtype, np.finfo, np.iinfo, re.Pattern),
    *(types.CodeType, types.GenericAlias, types.UnionType),
)
# Objects whose only state is the fixed set of objects that they refer to.
HOLDERS: tuple[type, ...] = (
    *(tuple, frozenset, slice, super, property, staticmethod, classmethod, functools.partial),
    *(types.MappingProxyType, types.MethodType, operator.itemgetter, BaseException),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# Objects whose only state is their attributes.
RECORDS = (type, types.ModuleType, types.FunctionType, types.SimpleNamespace)
# Functions and methods that are not written in Python.
NATIVE_CALLABLES = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.ClassMethodDescriptorType),
    *(*NATIVE_METHODS, np.ufunc, type(np.sum)),
)

# What `lazy import` binds until the name is first used, from Python 3.15 on.
LAZY_IMPORT = getattr(types, "LazyImportType", None)

# These look at no argument's contents.
BLIND = frozenset({isinstance, issubclass, callable, type, super, slice, functools.partial})
# These see which items their arguments hold, but do not look inside those.
SHALLOW = frozenset({len, bool, iter, next, list, tuple, zip, enumerate, reversed, itertools.chain})
# These methods of a container look inside neither its items nor their arguments.
STORAGE_METHODS = frozenset(
    """append appendleft insert clear copy keys values items reverse popitem popleft __len__
    __iter__ __reversed__""".split()
)
# These add to a container whatever it holds.
APPENDING_METHODS = frozenset({"append", "appendleft", "extend", "add"})

# Libraries that a pure function is written in. Their Python is not followed below such a call.
PURE_INSIDE = ("numpy", "scipy", "abc", "inspect", "importlib", "_frozen_importlib", "enum", "re")

# Modules that are pure, but for `_EXCEPTIONS`. A name that ends in a dot includes submodules.
_PURE_MODULES = (
    *"math cmath itertools _operator _functools _collections _heapq _bisect _struct".split(),
    *"numpy numpy.linalg numpy.fft numpy.polynomial. numpy.lib.stride_tricks".split(),
    *"numpy._core.multiarray scipy.special. scipy.linalg.".split(),
)
_EXCEPTIONS = frozenset(
    """attrgetter methodcaller call datetime64 ndarray fromfile fromregex genfromtxt load
    loadtxt memmap save savetxt savez savez_compressed seterr seterrcall geterr geterrcall
    set_printoptions get_printoptions printoptions info show_config show_runtime test from_dlpack
    setbufsize frombuffer tofile dump resize setflags __setstate__ __subclasses__""".split()
)
_PURE_NAMES = {
    "builtins": """abs all any ascii bin bool bytearray bytes callable chr classmethod complex dict
        divmod enumerate filter float format frozenset hash hex int isinstance issubclass iter len
        list map max min next object oct ord pow property range repr reversed round set slice sorted
        staticmethod str sum super tuple type zip mappingproxy method""".split(),
    "collections": ["OrderedDict", "defaultdict", "deque"],
    "functools": ["partial", "_lru_cache_wrapper"],
    "gc": ["collect"],
    "inspect": ["signature", "getfullargspec"],
    "logging": ["getLogger"],
    "operator": ["itemgetter"],
    "posix": ["fspath"],
    "re": "compile match fullmatch search split sub findall escape".split(),
    "sys": ["exc_info", "exception", "intern"],
    "types": ["SimpleNamespace", "GenericAlias"],
}
# `np.errstate` decides only whether NumPy warns.
_ERRSTATE_GLOBALS = np.errstate.__enter__.__globals__
_PURE_METHODS_OF = (*CONSTANTS, *HOLDERS, *CONTAINERS, types.SimpleNamespace, np.ufunc)


def is_pure(function: Any) -> bool:
    """Say whether a function or a class from a library is known to be pure."""
    if isinstance(function, np.ufunc):
        return True
    if isinstance(function, type) and issubclass(function, BaseException):
        return True
    if type(function) is types.FunctionType and function.__globals__ is _ERRSTATE_GLOBALS:
        return function.__code__.co_qualname.startswith("errstate.")
    module = getattr(function, "__module__", None)
    name = getattr(function, "__name__", None)
    if not isinstance(module, str) or name in _EXCEPTIONS:
        return False
    if name in _PURE_NAMES.get(module, ()):
        return True
    is_listed = any(
        module == x or (x[-1] == "." and f"{module}.".startswith(x)) for x in _PURE_MODULES
    )
    # A wrapper may have copied the module's name.
    return is_listed and getattr(sys.modules.get(module), name or "", None) is function


def is_pure_method(owner: type, name: str) -> bool:
    """Say whether a native method of this class is known to be pure."""
    return name not in _EXCEPTIONS and (owner is object or issubclass(owner, _PURE_METHODS_OF))


def formats_attributes(receiver: Any, method_name: str) -> bool:
    """Say whether this is a call such as `"{0.rate}".format`, which reads attributes unseen."""
    is_format = isinstance(receiver, str) and method_name.startswith("format")
    return is_format and _DOTTED_FIELD.search(receiver) is not None


def wrapped_by_ufunc(function: Any) -> list[Any]:
    """List the function that `np.frompyfunc` made this ufunc of, if it did."""
    if type(function) is not np.ufunc or function.ntypes != 1:
        return []
    return list(filter(callable, gc.get_referents(function)))


def interns(function: Any) -> bool:
    """Say whether this fills a table only to give the same object again, as `List[int]` does."""
    is_typing_cache = type(function) is LRU_CACHE and function.__module__ == "typing"
    return is_typing_cache or function is logging.getLogger


def makes_generator(function: Any) -> bool:
    """Say whether this makes one of NumPy's random generators, which is pure if given a seed."""
    random = sys.modules.get("numpy.random")
    return random is not None and (function is random.default_rng or function is random.RandomState)


def is_frozen(cls: type) -> bool:
    """Say whether the attributes of a class cannot be set."""
    return bool(cls.__flags__ & _IMMUTABLE_FLAG) or not cls.__flags__ & _HEAP_FLAG


def native_base(cls: type) -> type:
    """Return the first class in the MRO that is not written in Python."""
    return next(base for base in cls.__mro__ if is_frozen(base) or _has_native_methods(base))


def _has_native_methods(cls: type) -> bool:
    members = vars(cls).values()
    return any(type(x) in NATIVE_METHODS and x.__objclass__ is cls for x in members)


# What a field of a named tuple is read through.
TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
