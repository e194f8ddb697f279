"""How numbers are stored and rounded. Import the public names from `shims`."""

from numerics.contract import EXACT, Adder, Approximation, Arithmetic, AttentionNumerics, Contract, FixedPoint, Kept
from numerics.dtypes import Array, Bytes, DType
from numerics.errors import ShimsError, install_hint, unknown, whole
from numerics.formats import WeightFormat
from numerics.quant import MXFP4, MXFP6, MXFP8, NVFP4, ONE_WORD, TWO_WORDS, QuantFormat
from numerics.rounding import Rounding
from numerics.tensor import Tensor, stored_as
