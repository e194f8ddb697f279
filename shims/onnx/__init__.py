"""ONNX models as tensor graphs. This needs the `onnx` extra."""

from importlib.util import find_spec

from numerics import ShimsError, install_hint

if find_spec("onnx") is None:
    raise ShimsError(f"ONNX is not installed. {install_hint('onnx')}")

from shims.onnx.backend import Backend, Prepared
from shims.onnx.errors import OnnxError
from shims.onnx.model import load

__all__ = ["Backend", "OnnxError", "Prepared", "load"]
