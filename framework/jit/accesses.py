"""What Python reads and writes when it gets or sets an attribute or an item."""

from __future__ import annotations

import functools
import sys
import types
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from framework.core.tensor import Tensor
from framework.jit import purity
from framework.jit.guards import (
    LRU_CACHE,
    MISSING,
    Location,
    container_type,
    list_item,
    native_attribute,
)
from framework.jit.obstacles import Doubt, TraceObstacle
from framework.jit.provenance import is_library
from framework.jit.uses import FIELDS, Uses, class_location
from framework.nn.layer import Layer
from framework.optimizer.lr import LRScheduler

# Descriptors that give a method, or that read what cannot change.
_STATELESS = (
    *(FunctionType, staticmethod, classmethod, purity.TUPLE_FIELD, LRU_CACHE),
    *purity.NATIVE_CALLABLES,
)
_ARRAY_METADATA = ("shape", "dtype", "ndim", "size")


class Accesses(Uses):
    """Follows Python's rules of look-up, to find the one location that an access touches."""

    def call(self, function: Any, args: list[Any]) -> bool:
        """Account for a call that an access makes, such as a property's."""
        raise NotImplementedError

    def get_attribute(self, owner: Any, name: str) -> None:
        """Account for `owner.name`."""
        to_count = self.begins_count
        cls = type(owner)
        if issubclass(cls, super):
            self._get_through_super(owner, name)
            return
        if cls is MethodType and name not in vars(MethodType).keys() - {"__doc__"}:
            self.get_attribute(owner.__func__, name)
            return
        self._meet(owner)
        if issubclass(cls, type):
            descriptor = self._lookup(cls.__mro__, name)
            if type(descriptor) in FIELDS:
                self._get_through(descriptor, owner, name)
            else:
                self._get_through(self._lookup(owner.__mro__, name, to_count), None, name)
            return
        if issubclass(cls, ModuleType) and _is_imported_on_first_use(vars(owner), name):
            getattr(owner, name, None)
        descriptor = self._lookup(cls.__mro__, name)
        if not hasattr(type(descriptor), "__set__"):
            if self._is_proxy(owner):
                # The next call's tensor may have other attributes.
                if descriptor is MISSING or name in vars(owner):
                    raise Doubt(TraceObstacle.READS_ARGUMENT, name=name)
            elif (namespace := self._namespace(owner)) is not None:
                location = Location(dict.get, namespace, name, self._spelled(owner, name))
                if self.journal.read(location, to_count) is not MISSING:
                    return
            elif name in (native_attribute(owner, "__dict__", None) or ()):
                return
        if descriptor is MISSING:
            self._get_missing(owner, name)
        self._get_through(descriptor, owner, name)

    def _get_missing(self, owner: Any, name: str) -> None:
        """Account for a `__getattr__` that is not watched, as in `__getattr__ = dict.get`."""
        if isinstance(owner, ModuleType) and not is_library(vars(owner)):
            location = Location(dict.get, vars(owner), "__getattr__", "__getattr__")
            if (hook := self.journal.read(location)) is not MISSING:
                self.call(hook, [name])
        hook = self._special(owner, "__getattr__")
        if hook is dict.__getitem__:
            self.get_item(owner, name)
        elif type(hook) in purity.NATIVE_METHODS:
            self.call(hook, [owner, name])

    def set_attribute(self, owner: Any, name: str, value: Any = MISSING) -> None:
        """Account for setting or deleting `owner.name`, past any `__setattr__` in Python."""
        self._meet(owner)
        spelled = self._spelled(owner, name)
        descriptor = self._lookup(type(owner).__mro__, name)
        if name in ("__dict__", "__class__") or (self._is_proxy(owner) and descriptor is MISSING):
            raise Doubt(TraceObstacle.UNKNOWN_WRITE, name=spelled)
        if isinstance(descriptor, property):
            if value is MISSING:
                self.call(descriptor.fdel, [owner])
            else:
                self.call(descriptor.fset, [owner, value])
            return
        if self._is_made(owner):
            return
        if value is MISSING:
            self.get_attribute(owner, name)  # Deleting it fails unless it is there.
        if isinstance(owner, LRScheduler):
            # A compiled step reads its rate once, and not where the function had set it.
            raise Doubt(TraceObstacle.UNKNOWN_WRITE, name=spelled)
        if type(descriptor) is types.MemberDescriptorType:
            self.journal.write(self._field(owner, name), self.ends_count)
        elif hasattr(type(descriptor), "__set__"):
            if type(type(descriptor).__set__) is not FunctionType:
                raise Doubt(TraceObstacle.UNKNOWN_WRITE, name=spelled)
        elif isinstance(owner, type):
            self.journal.write(class_location(owner, name), self.ends_count)
        elif self._is_proxy(owner):
            raise Doubt(TraceObstacle.UNKNOWN_WRITE, name=spelled)
        elif (namespace := self._namespace(owner)) is not None:
            self.journal.write(Location(dict.get, namespace, name, spelled), self.ends_count)

    def assign_attribute(self, owner: Any, name: str, value: Any = MISSING) -> None:
        """Account for `owner.name = value`, or without a value for `del owner.name`."""
        method = self._special(owner, "__delattr__" if value is MISSING else "__setattr__")
        if method is dict.__setitem__ or method is dict.__delitem__:
            self.set_item(owner, name, value)
        elif type(method) in purity.NATIVE_METHODS and not method.__name__.endswith("attr__"):
            self.call(method, [owner, name, value])
        elif type(method) is not FunctionType or method is Layer.__setattr__:
            self.set_attribute(owner, name, value)

    def _get_through(self, descriptor: Any, owner: Any, name: str) -> None:
        """Account for an attribute that comes from the class, as `descriptor`."""
        kind = type(descriptor)
        if not hasattr(kind, "__get__") or issubclass(kind, _STATELESS) or owner is None:
            return
        if kind is functools.cached_property and not self._is_made(owner):
            raise Doubt(TraceObstacle.FILLS_CACHE, name=self._spelled(owner, name))
        if issubclass(kind, property):
            self.call(descriptor.fget, [owner])
        elif kind not in FIELDS:
            if type(kind.__get__) is not FunctionType and not self._is_made(owner):
                raise Doubt(TraceObstacle.UNKNOWN_OBJECT, name=name, kind=kind.__name__)
        elif name == "__dict__":
            self._namespace_handed_out(owner)
        elif self._is_made(owner) or _is_constant_field(descriptor, owner):
            return
        elif isinstance(owner, np.ndarray) and name not in _ARRAY_METADATA:
            self.use(owner)
        elif not issubclass(type(owner), Tensor):
            self.journal.read(self._field(owner, name), self.begins_count)

    def _get_through_super(self, proxy: Any, name: str) -> None:
        mro = proxy.__self_class__.__mro__
        descriptor = self._lookup(mro[mro.index(proxy.__thisclass__) + 1 :], name)
        self._get_through(descriptor, proxy.__self__, name)

    def _lookup(self, mro: Iterable[type], name: str, to_count: bool = False) -> Any:
        """Find a class attribute, and guard each class on the way to it."""
        for cls in mro:
            if not purity.is_frozen(cls) and cls not in self.made:
                self.journal.read(class_location(cls, name), to_count)
                to_count = False
            if name in vars(cls):
                return vars(cls)[name]
        return MISSING

    def _namespace_handed_out(self, owner: Any) -> None:
        if self._is_proxy(owner):
            raise Doubt(TraceObstacle.READS_ARGUMENT, name="__dict__")
        if isinstance(owner, type):
            self._read_class_namespace(owner)
            return
        if self._is_made(owner):
            self.made.add(native_attribute(owner, "__dict__", None))
        self._namespace(owner)

    def list_members(self, layer: Layer) -> None:
        """Account for a layer's search of its attributes for parameters, buffers or sublayers.

        Its other attributes count only by their types, so that a new epoch number is no change.
        """
        if (namespace := self._namespace(layer)) is None:
            return
        name = type(layer).__name__
        layout = (*namespace, *map(type, namespace.values()))
        self.journal.read(Location(_has_layout, namespace, layout, f"the attributes of {name}"))
        for key, member in namespace.items():
            if isinstance(member, Layer | Tensor):
                self.journal.read(Location(dict.get, namespace, key, f"{name}.{key}"))

    def import_module(self, name: str, members: Iterable[str]) -> None:
        """Account for an `import` statement, which must find its modules loaded."""
        module = self.journal.read(Location(dict.get, sys.modules, name, name))
        if module is MISSING or not all(x in vars(module) for x in members):
            for member in members if module is not MISSING else ():
                self.get_attribute(module, member)
            if module is MISSING or not all(x in vars(module) for x in members):
                raise Doubt(TraceObstacle.FILLS_CACHE, name="sys.modules")

    def get_item(self, container: Any, key: Any, method_name: str = "__getitem__") -> bool:
        """Account for `container[key]` or `key in container`. Return as `call` does."""
        to_count = self.begins_count
        method = self._special(container, method_name)
        if type(method) is FunctionType:
            return self.call(method, [container, key])
        self._use_as_key(container, key)
        is_search = method_name == "__contains__" and not isinstance(container, dict)
        if is_search or (location := self._item(container, key)) is None:
            self.use(container, deep=is_search, may_call=False)
            if isinstance(container, defaultdict) and not dict.__contains__(container, key):
                self.call(container.default_factory, [])
                self.stores_result = container in self.made
        elif (
            self.journal.read(location, to_count) is MISSING
            and isinstance(container, defaultdict)
            and method_name == "__getitem__"
        ):
            self.call(container.default_factory, [])
            if to_count:
                self.journal.write(location, is_count=True)
                self.journal.read(location, to_count)
            else:
                self.journal.write(location)
        return method is MISSING

    def set_item(self, container: Any, key: Any, value: Any = MISSING) -> bool:
        """Account for `container[key] = value`, or without a value for its deletion."""
        method = self._special(container, "__delitem__" if value is MISSING else "__setitem__")
        if type(method) is FunctionType:
            return self.call(method, [container, key, value])
        self._use_as_key(container, key)
        if value is not MISSING and (location := self._item(container, key)):
            self.journal.write(location, self.ends_count)
            return False
        self.use(container, deep=False)
        if isinstance(container, np.ndarray) or type(key) is slice:
            self.use(value)
        return True

    def _item(self, container: Any, key: Any) -> Location | None:
        """Return the location of one item of an outside dict or list, if a key can name it."""
        base = container_type(container)
        if base is None or container in self.made or not _is_plain_key(key):
            return None
        self._refuse_copied(container)
        name = f"{self.journal.name_of(container)}[{key!r}]"
        if issubclass(base, dict):
            return Location(dict.get, container, key, name)
        if base is list and type(key) is int and 0 <= key < list.__len__(container):
            return Location(list_item, container, key, name)
        return None

    def _use_as_key(self, container: Any, key: Any) -> None:
        self.use(key, may_call=False)
        if container_type(container) and container not in self.made:
            parts = key if type(key) is tuple else [key]
            if any(map(self._is_proxy, parts)) and len(container):
                raise Doubt(TraceObstacle.READS_ARGUMENT, name="identity")

    def compare_identities(self, left: Any, right: Any) -> None:
        """Account for `left is right`, which a proxy for a tensor argument may answer wrongly."""
        for proxy, other in ((left, right), (right, left)):
            if self._is_proxy(proxy) and isinstance(other, Tensor) and not self._is_proxy(other):
                if self._originals[proxy] is other:
                    raise Doubt(TraceObstacle.READS_ARGUMENT, name="identity")
                other.value  # noqa: B018  Once captured, it is guarded against being the argument.


def _is_imported_on_first_use(namespace: dict[str, Any], name: str) -> bool:
    if name in namespace:
        return type(namespace[name]) is purity.LAZY_IMPORT
    return is_library(namespace)


def _is_constant_field(descriptor: Any, owner: Any) -> bool:
    # A subclass of a constant's type may add slots.
    return issubclass(type(owner), purity.CONSTANTS) and purity.is_frozen(descriptor.__objclass__)


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in (str, bytes, int, bool, float, type(None), type) or isinstance(
        key, np.number
    )


def _has_layout(namespace: dict[str, Any], layout: tuple[Any, ...], _: Any) -> bool:
    return (*namespace, *map(type, namespace.values())) == layout
