"""What the lane and its backends, the CPU and the GPU, ask of each other."""

from typing import Protocol, TypeVar

from numerics import Arithmetic, AttentionNumerics, FixedPoint
from registry.ir import ClassId, Launch
from registry.ops import Op
from shims.chips.lane.knobs import LaneKnobs, Q8MatKind
from shims.chips.lane.shapes import GemvForm, Latent
from shims.protocol import Link, Refuse

K_co = TypeVar("K_co", bound=LaneKnobs, covariant=True)
K_contra = TypeVar("K_contra", bound=LaneKnobs, contravariant=True)


class Lane(Protocol[K_co]):
    """The part of `LaneShim` that lowering obeys, so that a subclass steers it."""

    batch: bool

    @property
    def knobs(self) -> K_co: ...

    def per_warp(self, p: GemvForm, /) -> int: ...

    def on_tensor_cores(self, p: GemvForm, /) -> bool: ...

    def latent_launches(self, shape: Latent, /) -> tuple[Launch, Launch, Launch] | None: ...

    def attention(self, activations: Q8MatKind, /) -> AttentionNumerics | None: ...


class Backend(Protocol[K_contra]):
    """The answers that differ between a CPU and a GPU. Only `link` may load numba."""

    arithmetic: Arithmetic
    fixed_point: FixedPoint | None
    choices: tuple[str, ...]
    """The choices in its kernels that can be held."""
    decomposed: frozenset[ClassId]
    """The classes that it has no kernels for."""

    def name(self) -> str: ...

    def limit(self, op: Op) -> str | None:
        """Why its kernels cannot run an op that is within the limits of both backends, if they cannot."""

    def per_warp(self, gemm: GemvForm) -> int: ...

    def mla_launches(self, shape: Latent) -> tuple[Launch, Launch, Launch] | Refuse:
        """The launches of expanded MLA, or why its fast memory cannot hold one head."""

    def link(self, lane: Lane[K_contra]) -> Link: ...
