"""One definition of an operator."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from numerics import Array, DType, ShimsError
from registry.ir import GraphError, Input, Node, TensorType
from registry.ir.unit import exact
from registry.ops.custom import Arguments, Custom, Definition, Kernel
from shims.custom import catalog
from shims.custom.eager import Runner, allocating, by_reference, on_the_lane
from shims.custom.functions import Function, Functions
from shims.custom.kernels import ArrayKernel, Lowering
from shims.custom.schema import Schema

F = TypeVar("F", bound=Function)
DTypes: TypeAlias = DType | str | Iterable[DType | DTypeLike]

CPU = "cpu"
"""The kernels that torch and the lane both run."""
SIGNATURES = 64
"""For how many combinations of types and scalars `run` stays prepared."""


class CustomOp:
    """An operator of the user's own, such as `CustomOp("demo::scale(Tensor x, float by=2.0) -> Tensor", ...)`.

    Each function takes the schema's arguments in order, and gives one answer for each result:

    - `shape` takes and gives `TensorType`s. Without it, all tensors and results are of one type.
    - `parts` is its decomposition, on values of a graph. That gives its reference semantics and its bound too.
    - `meaning`, instead, is its reference semantics in NumPy, on float64 and integer arrays.
    - `error` takes the same arrays, and says how far a kernel may lie from the reference before its result is rounded,
      in unit roundoffs of the chip's accumulator. Without it, a kernel must round just once.

    `sample(rows, width)` gives conformance the arguments of a case by name, with a shape or a type for each tensor.
    """

    def __init__(
        self,
        schema: str,
        *,
        shape: Function | None = None,
        parts: Function | None = None,
        meaning: Function | None = None,
        error: Function | None = None,
        sample: Function | None = None,
        origin: str | None = None,
    ) -> None:
        self.schema = Schema.parse(schema)
        self.name = self.schema.name
        self.origin = origin or _caller()
        """Where it is defined."""
        self.sample = sample
        self.gradient: Function | None = None
        self._functions = functions = Functions(self.schema, shape, meaning, parts, error)
        self._definition = Definition(
            self.name,
            self.schema.names,
            functions.types,
            functions.decomposed if parts else None,
            functions.meant if meaning else self._by_kernel,
            functions.allowed,
            "" if parts or error else f"; {self.name} states no error=, so it may round only once",
            catalog.build_by_name,
        )
        self._node = self._definition.node()
        self._on_arrays: dict[Kernel, ArrayKernel] = {}
        self._prepared = lru_cache(SIGNATURES)(self._prepare)
        catalog.add(self)

    def __repr__(self) -> str:
        return f"<CustomOp {self.schema}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Build the op on values of a graph. It gives a value, or a tuple if it has several results."""
        return _one_or_all(self.build(self.schema.bind(args, kwargs)).results)

    def run(self, /, *args: object, **kwargs: object) -> Any:
        """Run it now, on NumPy arrays: by its kernel for the CPU or the lane, or else by its reference semantics."""
        return _one_or_all(self.compute(self.schema.with_tensors(self.schema.bind(args, kwargs), np.asarray)))

    def kernel(self, chip: str = CPU, dtypes: DTypes = ()) -> Callable[[F], F]:
        """Decorates a function on contiguous NumPy arrays, which returns its results or takes outputs to fill.

        With `dtypes`, it is used only where the first tensor has one of them.
        """

        def register(function: F) -> F:
            kernel = ArrayKernel(self.schema, function)
            self._on_arrays[self._add(chip, dtypes, kernel.lower)] = kernel
            return function

        return self._for(chip, register)

    def lowering(self, chip: str, dtypes: DTypes = ()) -> Callable[[F], F]:
        """Decorates a function that takes a `Placed` for each tensor and output, and gives the chip's own launches."""

        def register(function: F) -> F:
            self._add(chip, dtypes, Lowering(self.schema, function))
            return function

        return self._for(chip, register)

    def backward(self, function: F) -> F:
        """Decorates a function on torch's tensors: from the arguments and each result's gradient, to each tensor's."""
        self.schema.extras("backward", function, (self.schema.results,), ", and then the gradient of each result")
        if self.gradient is not None:
            raise ShimsError(f"{self.name} has a backward already")
        self.gradient = function
        return function

    def remove(self) -> None:
        """Free its name for another definition. Graphs that hold it keep working."""
        catalog.remove(self)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """Those that its kernels name. One that names none counts as f32."""
        return tuple(
            dict.fromkeys(each for kernel in self._definition.kernels for each in kernel.dtypes or [DType.F32])
        )

    def types(self, arguments: Arguments) -> tuple[TensorType, ...]:
        return self._functions.types(arguments)

    def build(self, arguments: Arguments) -> Custom:
        for parameter, given in zip(self.schema.parameters, arguments, strict=True):
            if parameter.is_tensor and not isinstance(given, Node | None):
                raise GraphError(
                    f"{self.name}: {parameter.name} must be a value of a graph, not {type(given).__name__}. For arrays"
                    " call its run(); for torch's tensors, what shims.torch.register_op() returns."
                )
        return self._node(arguments)

    def compute(self, arguments: Arguments) -> tuple[Array, ...]:
        """New arrays, from arguments that have been bound."""
        return self._prepared(self.schema.with_tensors(arguments, attrgetter("shape", "dtype")))(arguments)

    def _prepare(self, signature: Arguments) -> Runner:
        described = self.schema.with_tensors(signature, lambda pair: TensorType(pair[0], DType.of(pair[1])))
        dtype = next(each.dtype for each in described if isinstance(each, TensorType))
        if kernel := self._cpu_kernel(dtype):
            return allocating(kernel, self.types(described))
        keys = map(str, count())
        op = self.build(self.schema.with_tensors(described, lambda type: Input(next(keys), type)))
        return by_reference(op) if dtype is DType.F64 or op.refusal("lane") else on_the_lane(op)

    def _cpu_kernel(self, dtype: DType) -> ArrayKernel | None:
        return next((run for each, run in self._on_arrays.items() if each.chip == CPU and each.takes(dtype)), None)

    def _by_kernel(self, op: Custom, operands: Sequence[Array], rows: int) -> tuple[Array, ...]:
        """It stands in for a meaning when constants are folded and ops emulated, but never in a check."""
        if self._cpu_kernel(op.operands[0].type.dtype) is None:
            raise ShimsError(f"{op.refusal(CPU)}, and it has no meaning and no parts")
        with np.errstate(over="ignore"):
            arrays = [np.asarray(array, x.type.dtype.numpy) for array, x in zip(operands, op.operands, strict=True)]
        return tuple(exact(out, type.dtype) for out, type in zip(self.compute(op.given(arrays)), op.types, strict=True))

    def _for(self, chip: object, register: Callable[[F], F]) -> Callable[[F], F]:
        if not isinstance(chip, str):
            raise ShimsError(f'{self.name}: name the chip that a kernel is for, as in @op.kernel("{CPU}")')
        return register

    def _add(self, chip: str, dtypes: DTypes, lower: Function) -> Kernel:
        taken = tuple(map(DType.of, [dtypes] if isinstance(dtypes, str | type | np.dtype) else dtypes))
        for other in self._definition.kernels:
            if other.chip == chip and (not taken or any(map(other.takes, taken))):
                raise ShimsError(f"{self.name} has a kernel for {chip!r} already; give each its own dtypes=")
        self._definition.kernels.append(kernel := Kernel(chip, taken, lower))
        self._prepared.cache_clear()
        return kernel


def _one_or_all(results: Sequence[object]) -> object:
    return results[0] if len(results) == 1 else tuple(results)


def _caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "an unknown place"
