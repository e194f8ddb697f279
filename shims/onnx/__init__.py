"""ONNX models as tensor graphs. This needs the `onnx` extra."""

from importlib.util import find_spec

from numerics import ShimsError

if find_spec("onnx") is None:
    raise ShimsError('ONNX is not installed. Install it with: pip install "chip-shims[onnx]"')

from shims.onnx.backend import Backend, Prepared
from shims.onnx.errors import OnnxError
from shims.onnx.model import load

__all__ = ["Backend", "OnnxError", "Prepared", "load"]
