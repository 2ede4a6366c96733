"""`export`, which loads the onnx package only when it is called."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

from framework.static.freezing import freeze_function
from framework.storage.files import File, with_suffix, write_atomically

_OPSETS = range(18, 22)


def export(
    layer: Callable[..., Any],
    path: File,
    input_spec: Sequence[Any] | None = None,
    opset_version: int = 18,
) -> None:
    """Write a function, or a layer as after `eval()`, as an ONNX model. It may take derivatives.

    `input_spec` has an `InputSpec` or an example for each argument, and a size of None stays
    dynamic. `path` is a path, to which ".onnx" is added if it lacks it, or a binary file.
    """
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("fw.onnx.export needs the onnx package: pip install 'primgrad[onnx]'.")
    if opset_version not in _OPSETS:
        raise ValueError(
            f"onnx.export: opset_version must be {_OPSETS[0]} to {_OPSETS[-1]}, "
            f"not {opset_version!r}."
        )
    from framework.onnx.model_proto import to_onnx

    proto = to_onnx(freeze_function("onnx.export", layer, input_spec), opset_version)
    write_atomically(with_suffix(path, ".onnx"), proto.SerializeToString())
