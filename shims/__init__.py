"""chip-shims: will my model run on this chip, if not why, how far will its numbers drift, and how fast is it?

`__all__` here and in `shims.vector`, `shims.onnx` and `shims.torch` is the whole public surface.
"""

from shims import _shadow  # noqa: F401  # first, to explain a failure of the imports below

# isort: split

from importlib import import_module
from typing import TYPE_CHECKING

from numerics import (
    ONE_WORD,
    TWO_WORDS,
    Approximation,
    Arithmetic,
    Array,
    AttentionNumerics,
    Bytes,
    Contract,
    DType,
    Kept,
    QuantFormat,
    ShimsError,
    Tensor,
    WeightFormat,
)
from registry import ops
from registry.ir import (
    Buffer,
    ClassId,
    Dim,
    GraphError,
    Launch,
    Layout,
    Packing,
    Placed,
    Region,
    Rows,
    RunError,
    Site,
    TensorGraph,
    TensorType,
    Value,
)
from registry.ir.builder import GraphBuilder
from registry.ops import Op
from registry.rewrites.graph import RuleGraph
from registry.rewrites.rule import Rewrite, rule
from shims.chips.lane import CudaKnobs, GemvForm, Knobs, LaneShim, Latent, Q8MatKind
from shims.chips.reference import ReferenceShim
from shims.custom import CustomOp, c_function, find_op, load_ops
from shims.graphs import load_graph
from shims.models import Decoder, Model, Statistics, load
from shims.planner.plan import Plan, plan
from shims.planner.record import Decision, PlanError
from shims.planner.split import Split
from shims.protocol import (
    ANY_LAYOUT,
    After,
    Before,
    Bounded,
    ChipRule,
    Choosing,
    Decompose,
    Device,
    End,
    Fits,
    Holding,
    LaunchFailed,
    Link,
    Linked,
    Native,
    NoDevice,
    Position,
    Rated,
    Rates,
    Refuse,
    Relocatable,
    Relocating,
    Shim,
    Support,
    Timing,
)
from shims.runtime.host import HostDevice
from shims.runtime.launches import Argument, CLaunch, Count, KernelLaunch, Pointer, PythonLaunch
from shims.runtime.layouts import Plain
from shims.runtime.link import HostLink
from shims.runtime.machine import usable_cores
from shims.target import Static

if TYPE_CHECKING:
    from shims.chips.cube import CubeKnobs, CubeShim
    from shims.tools.assume import assume
    from shims.tools.check import CheckReport, check
    from shims.tools.chips import chip_table
    from shims.tools.conform import ConformReport, conform
    from shims.tools.html import write_html
    from shims.tools.new import Scaffold, new
    from shims.tools.next import what_next
    from shims.tools.profile import ProfileReport, profile
    from shims.tools.tune import TuneReport, tune
    from shims.tools.warm import warm
    from shims.tools.why import WhyReport, why
else:

    def __getattr__(name):
        """The tools and the cube are imported when they are first asked for."""
        if name in ("CubeKnobs", "CubeShim"):
            return getattr(import_module("shims.chips.cube"), name)
        if name not in _TOOLS:
            raise AttributeError(f"module 'shims' has no attribute {name!r}")
        return getattr(import_module(f"shims.tools.{_TOOLS[name]}"), name)


_TOOLS = {
    "assume": "assume",
    "CheckReport": "check",
    "check": "check",
    "chip_table": "chips",
    "ConformReport": "conform",
    "conform": "conform",
    "write_html": "html",
    "Scaffold": "new",
    "new": "new",
    "what_next": "next",
    "ProfileReport": "profile",
    "profile": "profile",
    "TuneReport": "tune",
    "tune": "tune",
    "warm": "warm",
    "WhyReport": "why",
    "why": "why",
}

__all__ = [
    "ANY_LAYOUT",
    "ONE_WORD",
    "TWO_WORDS",
    "After",
    "Approximation",
    "Argument",
    "Arithmetic",
    "Array",
    "AttentionNumerics",
    "Before",
    "Bounded",
    "Buffer",
    "Bytes",
    "CLaunch",
    "CheckReport",
    "ChipRule",
    "Choosing",
    "ClassId",
    "ConformReport",
    "Contract",
    "Count",
    "CubeKnobs",
    "CubeShim",
    "CudaKnobs",
    "CustomOp",
    "DType",
    "Decision",
    "Decoder",
    "Decompose",
    "Device",
    "Dim",
    "End",
    "Fits",
    "GemvForm",
    "GraphBuilder",
    "GraphError",
    "Holding",
    "HostDevice",
    "HostLink",
    "Kept",
    "KernelLaunch",
    "Knobs",
    "LaneShim",
    "Latent",
    "Launch",
    "LaunchFailed",
    "Layout",
    "Link",
    "Linked",
    "Model",
    "Native",
    "NoDevice",
    "Op",
    "Packing",
    "Placed",
    "Plain",
    "Plan",
    "PlanError",
    "Pointer",
    "Position",
    "ProfileReport",
    "PythonLaunch",
    "Q8MatKind",
    "QuantFormat",
    "Rated",
    "Rates",
    "ReferenceShim",
    "Refuse",
    "Region",
    "Relocatable",
    "Relocating",
    "Rewrite",
    "Rows",
    "RuleGraph",
    "RunError",
    "Scaffold",
    "Shim",
    "ShimsError",
    "Site",
    "Split",
    "Static",
    "Statistics",
    "Support",
    "Tensor",
    "TensorGraph",
    "TensorType",
    "Timing",
    "TuneReport",
    "Value",
    "WeightFormat",
    "WhyReport",
    "assume",
    "c_function",
    "check",
    "chip_table",
    "conform",
    "find_op",
    "load",
    "load_graph",
    "load_ops",
    "new",
    "ops",
    "plan",
    "profile",
    "rule",
    "tune",
    "usable_cores",
    "warm",
    "what_next",
    "why",
    "write_html",
]
