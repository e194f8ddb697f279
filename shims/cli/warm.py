"""`shims warm`: compile and pack ahead of time."""

from shims.cli import options
from shims.models.workload import ModelWorkload
from shims.tools import warm as tool
from shims.tools.resolve import resolve


def warm(
    source: options.Source,
    as_json: options.Json = False,
    context: options.Context = None,
    chip: options.Chip = options.DEFAULT_CHIP,
    knob: options.Knob = None,
    knobs: options.KnobFile = None,
    hold: options.Hold = None,
    fallback: options.Fallback = None,
    fallback_knob: options.FallbackKnob = None,
    pin: options.Pin = None,
    weights: options.Weights = None,
    shape: options.Shape = None,
    inputs: options.Inputs = None,
) -> None:
    """Compile a model's kernels and pack its weights into the cache, so that serving does neither.

    Give the options with which it will be served.
    """
    shim = options.backed(options.chosen_chip(chip, knob, knobs), fallback, fallback_knob, pin)
    workload = resolve(source, weights, None, context, shape, inputs)
    served = workload.model if isinstance(workload, ModelWorkload) else workload.graphs["main"]
    report = tool.warm(served, shim, context=context, held=hold or ())
    print(report.to_json() if as_json else report)
