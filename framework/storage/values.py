"""Nested Python values as JSON, with their arrays set aside by name.

None, bools, ints, finite floats, strings and lists are themselves. Anything else is an object with
one key, which says what it is.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from framework.core.parameter import Parameter
from framework.core.placement import on_place
from framework.core.places import default_place
from framework.core.tensor import Tensor, wrap
from framework.storage.container import is_storable
from prim.dtypes import as_dtype
from prim.shapes import MAX_RANK

MAX_NESTING = 64


class Encoder:
    """Turns values into JSON, and collects in `arrays` what that refers to."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._tensors: dict[Tensor, Any] = {}

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        """Encode the value to which the keys in `path` lead.

        Arrays are named after their paths, so that other libraries can read a state dict.
        """
        if len(path) > MAX_NESTING:
            raise ValueError(
                f"{_describe_path(path[:4])}... is nested deeper than the limit of {MAX_NESTING}, "
                "or holds itself."
            )
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if type(value) is complex:
            return {"complex": [self.encode(value.real), self.encode(value.imag)]}
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if type(value) in (np.ndarray, np.memmap):
            return {"array": self._array(np.asarray(value), path)}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), path)}
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(key, (*path, key)), self.encode(item, (*path, key))]
                for key, item in value.items()
            ]
            return {"ordered" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, list | tuple):
            items = [self.encode(item, (*path, k)) for k, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, bytes):
            return {"bytes": self._array(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, np.dtype):
            return {"dtype": as_dtype(value).name}
        advice = (
            "Save its state_dict()."
            if hasattr(value, "state_dict")
            else "Convert it to tensors or plain values."
        )
        raise TypeError(
            f"{_describe_path(path)} is a {type(value).__name__}, which cannot be stored. {advice}"
        )

    def _tensor(self, tensor: Tensor, path: tuple[Any, ...]) -> Any:
        # Other libraries look for a tied tensor under each of its paths, and safetensors lets no
        # two names share bytes. The manifest names only the first copy, which keeps the tie.
        data = self._array(tensor.array(), path)
        if tensor not in self._tensors:
            fields = {"data": data, "name": tensor.name, "stop_gradient": tensor.stop_gradient}
            tag = "parameter" if isinstance(tensor, Parameter) else "tensor"
            self._tensors[tensor] = {tag: fields}
        return self._tensors[tensor]

    def _array(self, array: np.ndarray, path: tuple[Any, ...]) -> str:
        if not is_storable(array.dtype):
            raise TypeError(
                f"{_describe_path(path)} holds {array.dtype} items, which cannot be stored."
            )
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "value"
        while name in self.arrays or name == "__metadata__":
            name += f"#{len(self.arrays)}"
        self.arrays[name] = array
        return name


class Decoder:
    """The inverse of `Encoder`. A tensor that was stored in two places comes back as one."""

    def __init__(self, arrays: Mapping[str, np.ndarray], as_numpy: bool = False) -> None:
        self._arrays = arrays
        self._as_numpy = as_numpy
        self._tensors: dict[str, Tensor] = {}

    def decode(self, item: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING}")
        if isinstance(item, list):
            return [self.decode(inner, depth + 1) for inner in item]
        if not isinstance(item, dict):
            return item
        ((tag, content),) = item.items()
        return self.decode_tagged(tag, content, depth)

    def decode_tagged(self, tag: str, content: Any, depth: int) -> Any:
        match tag:
            case "float":
                return float(content)
            case "complex":
                return complex(*self.decode(content, depth))
            case "tuple":
                return tuple(self.decode(content, depth))
            case "dict" | "ordered":
                pairs = [self.decode(pair, depth) for pair in content]
                return dict(pairs) if tag == "dict" else OrderedDict(pairs)
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "bytes":
                return self._arrays[content].tobytes()
            case "dtype":
                return as_dtype(content)
            case "tensor" | "parameter":
                if self._as_numpy:
                    return self._arrays[content["data"]]
                return self._tensor(tag, **content)
        raise ValueError(f"nothing is stored under the tag {tag!r}")

    def _tensor(self, tag: str, data: str, name: str | None, stop_gradient: bool) -> Tensor:
        if data not in self._tensors:
            array = self._arrays[data].astype(as_dtype(self._arrays[data].dtype), copy=False)
            if array.ndim > MAX_RANK:
                raise ValueError(f"a tensor has more than the limit of {MAX_RANK} dimensions")
            array = on_place(array, default_place())
            tensor = Parameter(array, trainable=False) if tag == "parameter" else wrap(array)
            tensor.name = name
            tensor.stop_gradient = stop_gradient
            self._tensors[data] = tensor
        return self._tensors[data]


def _describe_path(path: tuple[Any, ...]) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in path)
