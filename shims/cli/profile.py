"""`shims profile`: the time of each launch, beside the device's limits."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from numerics.errors import ShimsError
from shims.cli import options
from shims.models.workload import ModelWorkload
from shims.tools import profile as tool
from shims.tools.html import write_html
from shims.tools.resolve import resolve


def profile(
    source: options.Source,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a trace that Perfetto opens.")] = None,
    as_json: options.Json = False,
    html: options.Html = None,
    runs: Annotated[int | None, Option(metavar="N", help="Runs of each plan: by default two seconds' worth.")] = None,
    tokens: Annotated[int | None, Option(metavar="N", help="The length of a model's prompt: by default 128.")] = None,
    context: options.Context = None,
    rows: options.RowCount = None,
    seed: options.Seed = None,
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
    """Time each launch in the order in which it really runs, with its GB/s and GOP/s.

    A model's wide plan is timed on a prompt, and its narrow one on the token that follows.
    """
    shim = options.backed(options.chosen_chip(chip, knob, knobs), fallback, fallback_knob, pin)
    workload = resolve(source, weights, rows, context, shape, inputs)
    run = partial(tool.profile, shim=shim, tokens=tokens, runs=runs, seed=seed or 0, held=hold or (), name=source)
    if isinstance(workload, ModelWorkload):
        if rows is not None:
            raise ShimsError(f"{source} is a language model: set the length of its prompt with --tokens, not --rows")
        report = run(workload.model, context=workload.context)
    else:
        (graph,) = workload.graphs.values()
        report = run(graph, inputs=workload.inputs(graph, seed or 0))
    print(report.to_json() if as_json else report)
    if trace is not None:
        report.write_trace(trace)
    if html is not None:
        write_html(html, workload.plans(shim, hold or ()), report)
