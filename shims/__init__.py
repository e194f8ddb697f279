"""chip-shims: will my model run on this chip, if not why, how far will its numbers drift, and how fast is it?

`__all__` here and in `shims.vector` is the whole public surface.
"""

from shims import _shadow  # noqa: F401  # first, to explain a failure of the imports below

# isort: split

from numerics.contract import Approximation, Arithmetic, AttentionNumerics, Contract, Kept
from numerics.dtypes import DType
from numerics.errors import ShimsError
from numerics.formats import WeightFormat
from numerics.quant import ONE_WORD, TWO_WORDS, QuantFormat
from numerics.tensor import Tensor
from registry import ops
from registry.builder import GraphBuilder
from registry.classes import ClassId
from registry.graph import TensorGraph
from registry.meaning import RunError
from registry.node import Value
from registry.ops import Op
from registry.rules.rule import Rewrite, rule
from registry.types import GraphError, Rows, TensorType
from shims.chips.lane import GemvForm, Knobs, LaneShim, Q8MatKind
from shims.chips.reference import ReferenceShim
from shims.models import Decoder, Model, Statistics, load
from shims.planner.plan import Plan, plan
from shims.planner.record import Decision, PlanError
from shims.protocol import (
    After,
    Before,
    Buffer,
    ChipRule,
    Decompose,
    Device,
    End,
    Fits,
    Launch,
    LaunchFailed,
    Layout,
    Link,
    Native,
    Packing,
    Placed,
    Position,
    Rates,
    Refuse,
    Region,
    Shim,
    Site,
    Support,
)
from shims.runtime.host import HostDevice
from shims.runtime.launches import CLaunch, KernelLaunch, Pointer, PythonLaunch
from shims.runtime.layouts import Plain
from shims.runtime.link import HostLink
from shims.target import Static
from shims.tools.check import CheckReport, check
from shims.tools.conform import ConformReport, conform

__all__ = [
    "ONE_WORD",
    "TWO_WORDS",
    "After",
    "Approximation",
    "Arithmetic",
    "AttentionNumerics",
    "Before",
    "Buffer",
    "CLaunch",
    "CheckReport",
    "ChipRule",
    "ClassId",
    "ConformReport",
    "Contract",
    "DType",
    "Decision",
    "Decoder",
    "Decompose",
    "Device",
    "End",
    "Fits",
    "GemvForm",
    "GraphBuilder",
    "GraphError",
    "HostDevice",
    "HostLink",
    "Kept",
    "KernelLaunch",
    "Knobs",
    "LaneShim",
    "Launch",
    "LaunchFailed",
    "Layout",
    "Link",
    "Model",
    "Native",
    "Op",
    "Packing",
    "Placed",
    "Plain",
    "Plan",
    "PlanError",
    "Pointer",
    "Position",
    "PythonLaunch",
    "Q8MatKind",
    "QuantFormat",
    "Rates",
    "ReferenceShim",
    "Refuse",
    "Region",
    "Rewrite",
    "Rows",
    "RunError",
    "Shim",
    "ShimsError",
    "Site",
    "Static",
    "Statistics",
    "Support",
    "Tensor",
    "TensorGraph",
    "TensorType",
    "Value",
    "WeightFormat",
    "check",
    "conform",
    "load",
    "ops",
    "plan",
    "rule",
]
