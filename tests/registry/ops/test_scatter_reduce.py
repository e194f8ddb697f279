"""The scatter that combines, against torch: whole on the lane, and decomposed on chips that do not know it."""

from typing import assert_never

import numpy as np
import pytest
import torch

from registry import idioms as ix
from registry.analysis.work import Meter
from registry.ops import scatter_reduce
from shims import ClassId, Knobs, LaneShim, Native, Refuse, ops, plan
from tests.support.graphs import BASE, Scripted, graph_of, mnemonics, normal

IN_TORCH = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def operands(places, count, width):
    index = np.random.default_rng(0).integers(places, size=count)
    return {"target": normal(places, width), "index": index, "rows": normal(count, width, seed=1)}


def scattering(kind, arrays):
    return graph_of(lambda b, target, index, rows: ops.ScatterReduce(target, index, rows, kind), **arrays)


def by_torch(kind, target, index, rows):
    target, index, rows = map(torch.from_numpy, (target, index, rows))
    return target.double().scatter_reduce(0, index[:, None].expand(rows.shape), rows.double(), IN_TORCH[kind]).numpy()


@pytest.mark.parametrize("kind", IN_TORCH)
@pytest.mark.parametrize(("places", "count"), [(5, 23), (40, 23), (3, 0)])
@pytest.mark.parametrize("way", ["whole", "at once", "in pieces"])
def test_it_is_torchs(kind, places, count, way, monkeypatch):
    if way == "in pieces":
        monkeypatch.setattr(scatter_reduce, "MOST_AT_ONCE", 0)
        monkeypatch.setattr(scatter_reduce, "PIECE", 200)
    arrays = operands(places, count, 3)
    arrays["rows"][:3, 0] = [np.nan, np.inf, -np.inf][:count]
    made = plan(scattering(kind, arrays), Scripted(ClassId if way == "whole" else BASE))
    assert mnemonics(made).count("scatter") == {"whole": 0, "at once": 1, "in pieces": 3}[way] * bool(count)
    np.testing.assert_allclose(made.run(arrays)["y"], by_torch(kind, **arrays), rtol=1e-12)


def test_its_decomposition_is_linear_in_the_updates():
    def operations(count):
        made = plan(scattering("sum", operands(50_000, count, 1)), Scripted(BASE))
        return sum(Meter.at_most(made.graph).op(op).operations for op in made.graph.ops)

    assert operations(80_000) < 4.2 * operations(20_000)


@pytest.mark.parametrize(
    "otherwise", [assert_never, lambda cls: Refuse("unknown"), {}.__getitem__], ids=["no answer", "refusal", "KeyError"]
)
def test_an_older_chip_gets_the_base_ops_however_it_meets_a_new_class(otherwise):
    class Older(Scripted):
        def supports(self, cls):
            return otherwise(cls) if cls is ClassId.SCATTER_REDUCE else Native()

    arrays = operands(5, 23, 3)
    graph = graph_of(lambda b, target, index, rows: ix.index_put(target, [index], rows, "sum"), **arrays)
    made = plan(graph, Older())
    assert "scatter_reduce" not in mnemonics(made)
    np.testing.assert_allclose(made.run(arrays)["y"], by_torch("sum", **arrays), rtol=1e-12)


@pytest.mark.parametrize(("places", "count", "width"), [(2000, 512, 768), (55_296, 13_824, 1), (2, 1_000_000, 1)])
def test_the_lane_gives_the_same_bits_on_any_number_of_threads(places, count, width):
    """The gradients of an embedding and of a max pool, and a histogram whose sums are long."""
    arrays = operands(places, count, width)
    arrays["rows"] = np.abs(arrays["rows"])
    one, three = (plan(scattering("sum", arrays), LaneShim(Knobs(threads=n))).run(arrays)["y"] for n in (1, 3))
    assert one.tobytes() == three.tobytes()
    np.testing.assert_allclose(one, by_torch("sum", **arrays), rtol=1e-6, atol=1e-6)
