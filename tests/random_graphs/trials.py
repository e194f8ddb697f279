"""A seed as a random graph, and that graph on some chips against its oracle."""

from collections import Counter
from copy import deepcopy

import numpy as np

import shims.onnx
import shims.torch
from shims import ClassId, Contract, CudaKnobs, LaneShim, QuantFormat, Refuse, ops, plan
from tests.onnx.models import peer
from tests.random_graphs import decoding
from tests.random_graphs.patterns import PATTERNS, Draw
from tests.random_graphs.program import Program, Recorder
from tests.support.graphs import BASE, Scripted

CLOSE = 2e-5
"""Of an output's largest value. A graph that magnifies rounding is allowed more: see `_allowances`."""
FINE = QuantFormat(scale_by="row", bits=16, words=2)
"""So that the rules which fuse a quantize fire, and yet nothing is lost."""


def _by_rows(op):
    if isinstance(op, ops.DecodeAttention | ops.PrefillAttention):
        return (op.type.capacity[0] <= 4) != isinstance(op, ops.DecodeAttention) and Refuse("the other kernel's rows")
    return None


def _quantizing(op, operand):
    return FINE if isinstance(op, ops.Linear) and operand == 0 else None


CHIPS = {
    "fusing": lambda: Scripted(ClassId, fits=_by_rows, contract=Contract(name="F32")),
    "quantizing": lambda: Scripted(ClassId, fits=_by_rows, activation=_quantizing),
    "base": lambda: Scripted(BASE | {ClassId.MASKED_ATTENTION}, fits=lambda op: op.cls not in BASE and Refuse("parts")),
    "lane": LaneShim,
    "cuda": lambda: LaneShim(CudaKnobs(simulate=True)),
}
ON_PAPER = ("fusing", "quantizing", "base")


def recorded(d, spell, shape, shown=0):
    """The program of `spell(x)`, with its input. Besides what it shows, so many of its values are outputs too."""
    x = d.weight(*shape)
    with Recorder(x) as recorder:
        y = spell(x)
    floats = [tensor for tensor, name in recorder.names.items() if name[0] == "t" and tensor.is_floating_point()]
    outputs = [y, *d.shown, *(d.among(*floats) for _ in range(shown))]
    return Program(recorder, list(dict.fromkeys(recorder.names[each] for each in outputs))), x


def random_program(d):
    """A few patterns, each a hit or a near miss, that read one another's results."""

    def spell(x):
        values = [x]
        for _ in range(d.among(2, 3, 4, 5)):
            source = d.among(values[-1], values[-1], d.among(*values))
            y = _as_operand(d, d.among(*d.among(*d.among(*PATTERNS.values())(d, source)))())
            values.append(y + source if y.shape == source.shape and d.among(False, False, True) else y)
        return values[-1]

    return recorded(d, spell, (d.among(1, 2, 3), d.among(1, 2, 4, 5, 8), d.among(4, 8, 12, 32)), d.among(0, 0, 1, 3))


def _as_operand(d, y):
    """In a shape that a pattern takes, and neither large nor far from 1."""
    y = y if y.ndim == 3 else y.reshape([y.shape[0], -1, y.shape[-1]])
    y = y.narrow(0, 0, 3) if y.shape[0] > 3 else y
    y = y.narrow(1, 0, 8) if y.shape[1] > 12 else y
    y = y.tanh() if np.abs(y.numpy()).max() > 8 else y
    return d.linear(y, d.among(4, 8)) if y.shape[2] % 4 or y.shape[2] > 32 else y


def through_onnx(seed, chips):
    """Each of these gives how often each rule fired, or raises."""
    program, x = random_program(Draw([0, seed]))
    model, inputs = program.as_onnx(x.shape), {"x": x.numpy()}
    wanted = dict(zip(program.outputs, peer(model, inputs), strict=True))
    return _compared(shims.onnx.load(model), chips, [(inputs, wanted)], _allowances(program, x), program)


def through_torch(seed, chips):
    """Also with a NaN and with an infinity in the input."""
    program, x = random_program(d := Draw([1, seed]))
    graph, runs = shims.torch.export(program, x), []
    for value in [x.flatten()[0], *(() if d.hides_slots else (np.nan, np.inf))]:
        given = x.clone()
        given.view(-1)[0] = value
        runs.append(({"x": given.numpy()}, dict(zip(graph.outputs, map(np.asarray, program(given)), strict=True))))
    return _compared(graph, chips, runs, _allowances(program, x), program)


def through_the_builder(seed, chips):
    d = Draw([2, seed])
    changes = [change for misses in decoding.MISSES.values() for change in misses if d.among(True, False, False, False)]
    graph, inputs, wanted = decoding.step(d, changes)
    return _compared(graph, chips, [(inputs, wanted)], [0] * len(wanted), changes)


ROUTES = {"onnx": through_onnx, "torch": through_torch, "builder": through_the_builder}


def _allowances(program, x):
    """For each output, some times what f32 costs eager mode itself."""
    exact = deepcopy(program).double()(x.double())
    return [8 * float((a - b).nan_to_num().abs().max()) for a, b in zip(program(x), exact, strict=True)]


def _compared(graph, chips, runs, allowances, description):
    fired = Counter()
    for chip in chips:
        made = plan(graph, CHIPS[chip]())
        fired.update(each.subject for each in made.decisions if each.outcome == "fired")
        for inputs, wanted in runs[: 1 if chip == "quantizing" else None]:  # a NaN spoils all that share its scale
            got = made.run({x.key: inputs[x.key] for x in graph.inputs})
            for (name, values), allowance in zip(wanted.items(), allowances, strict=True):
                limit = allowance + CLOSE * np.abs(values[np.isfinite(values)]).max(initial=0.1)
                about = f"{name}, on the chip {chip!r}, of\n{description}"
                np.testing.assert_allclose(np.float32(got[name]), values, 0, limit, err_msg=about, strict=True)
    return fired
