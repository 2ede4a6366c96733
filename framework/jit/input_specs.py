"""Checks a call's arguments against the `input_spec` of `to_static`."""

from typing import Any, TypeAlias

from framework.core.conversion import to_declared_array
from framework.core.tensor import Tensor, stored, wrap
from prim.dtypes import as_dtype
from prim.errors import DTypeError, ShapeError

# The declared shape of each argument that has sizes left open, with None for those.
OpenShapes: TypeAlias = dict[Tensor, tuple[int | None, ...]]


def conform(spec: Any, given: Any, name: str, open_shapes: OpenShapes) -> Any:
    """Check `given` against a nest of `InputSpec`s, convert it to tensors, and note open sizes."""
    if hasattr(spec, "shape") and hasattr(spec, "dtype"):
        return _conform_tensor(spec, given, name, open_shapes)
    if not isinstance(spec, list | tuple | dict):
        return given
    if isinstance(spec, dict):
        keys = list(spec)
        is_alike = isinstance(given, dict) and given.keys() >= spec.keys()
    else:
        keys = list(range(len(spec)))
        is_alike = isinstance(given, list | tuple) and len(given) == len(spec)
    if not is_alike:
        raise TypeError(f"{name} is not nested as its input_spec is.")
    items = {key: conform(spec[key], given[key], f"{name}[{key!r}]", open_shapes) for key in keys}
    if isinstance(given, dict):
        return {**given, **items}
    is_named_tuple = hasattr(given, "_fields")
    return type(given)(*items.values()) if is_named_tuple else type(given)(items.values())


def _conform_tensor(spec: Any, given: Any, name: str, open_shapes: OpenShapes) -> Tensor:
    dtype = as_dtype(spec.dtype)
    declared = tuple(None if size is None or size == -1 else size for size in spec.shape)
    if not isinstance(given, Tensor):
        given = wrap(to_declared_array(given, dtype, name).copy())
    if given.dtype != dtype:
        raise DTypeError(
            f"{name} is declared {dtype} in input_spec, but the tensor is {given.dtype}."
        )
    shape = stored(given).shape
    fits = len(shape) == len(declared) and all(
        size in (None, actual) for size, actual in zip(declared, shape, strict=True)
    )
    if not fits:
        raise ShapeError(
            f"{name} is declared with shape {list(declared)} in input_spec, "
            f"but has shape {list(shape)}."
        )
    if None in declared:
        open_shapes[given] = declared
    return given
