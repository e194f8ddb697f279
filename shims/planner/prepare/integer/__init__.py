"""Before anything else, a graph becomes integer ops wherever the chip asks for that or the model is quantized."""

from math import isfinite

from registry.ir import TensorGraph
from registry.ops import Affine, Constant
from shims.planner.chip import Chip
from shims.planner.passes.simplify import simplify
from shims.planner.prepare.canonical import Passes
from shims.planner.prepare.integer.form import calibrated_form
from shims.planner.prepare.integer.grids import reals
from shims.planner.prepare.integer.intervals import worst_cases
from shims.planner.prepare.integer.lowering import lower
from shims.planner.prepare.integer.scales import Scales
from shims.planner.record import HOW_TO_CALIBRATE, Decision, PlanError, Refusal


def to_integers(graph: TensorGraph, chip: Chip, record: list[Decision]) -> TensorGraph:
    """The graph itself, unless the chip has static formats or takes the integer ops of a model's own scales."""
    if chip.static:
        form = calibrated_form(graph)
        if chip.hosted:
            _require_finite_scales(form)
        return lower(scales_of(form, chip).applied(record), chip, record)
    if chip.calibration is not None:
        chip.calibration.of(calibrated_form(graph))
        record.append(Decision("prepare", "refused", "calibration", "", "graph", "the chip has no static formats"))
    if not chip.fixed_point or not _is_quantized(graph):
        return graph
    graph.check()
    canonical: list[Decision] = []
    decisions: list[Decision] = []
    floats = simplify(Passes(chip, canonical)(graph))
    lowered = lower(floats, chip, decisions)
    record += decisions if lowered is floats else canonical + decisions
    return graph if lowered is floats else lowered


def scales_of(graph: TensorGraph, chip: Chip) -> Scales:
    """How a chip rounds the values of a graph that has its calibrated form."""
    if chip.static is None:
        raise PlanError(f"{chip.name} has no static formats, so it takes no scales from a calibration")
    if chip.calibration is not None:
        return Scales(graph, chip, chip.static, chip.calibration.of(graph))
    if not _is_quantized(graph) and (unscaled := [op for op in graph.ops if chip.reads_static(op, graph)]):
        raise PlanError(
            f"{chip.name} needs static scales, and the model has none of its own. {HOW_TO_CALIBRATE}",
            [Refusal(op, chip.name, "it has no static scales") for op in unscaled],
        )
    return Scales(graph, chip, chip.static, worst_cases(graph))


def _require_finite_scales(graph: TensorGraph) -> None:
    for op in graph.ops:
        is_fixed = isinstance(op, Affine) and op.by_tensor and isinstance(op.scale, Constant)
        if is_fixed and not isfinite(scale := reals(op.operands[1]).item()):
            raise PlanError(
                f"{op.name or op.mnemonic}: the model's own scale is {scale}, as when a quantizer has measured a mask "
                "of -inf. Leave that value out when you quantize, or calibrate the float model with shims calibrate."
            )


def _is_quantized(graph: TensorGraph) -> bool:
    return any(isinstance(op, Affine) for op in graph.ops)
