"""Export to ONNX. It needs the `onnx` extra."""

from framework.onnx.exporting import export

__all__ = ["export"]
