import numpy as np
import pytest

from shims import ANY_LAYOUT, ClassId, Fits, HostLink, Plain, PlanError, Refuse, ops, plan
from tests.support.graphs import BASE, Linked, Scripted, graph_of, mnemonics, normal, planned

X = normal(4, 8)


def tiled(carries=True):
    def fits(op):
        if isinstance(op, ops.Linear):
            return Fits(operands=("tiles", "tiles"), results=("tiles",))
        if carries and op.cls is ClassId.ELEMENTWISE:
            return Fits(operands=(ANY_LAYOUT,) * len(op.operands), results=(ANY_LAYOUT,))
        return None

    return fits


def layers(b, x):
    for n in range(3):
        x = x + ops.Tanh(b.linear(x, b.constant(normal(8, 8, seed=n))))
    return x


def test_a_layout_is_carried_through_ops_that_do_not_care():
    carried, around = (planned(layers, Scripted(BASE, fits=tiled(carries)), x=X) for carries in (True, False))
    assert mnemonics(carried) == ["relayout", *["linear", "tanh", "add"] * 3, "relayout"]
    assert (carried.conversions.nbytes, around.conversions.nbytes) == (2 * X.nbytes, 6 * X.nbytes)
    assert "f32[4, 8]@tiles" in carried.explain()


def test_it_is_not_carried_where_that_would_convert_more():
    def widened(b, x):
        return b.linear(x, b.constant(normal(1, 8))) * x

    made = planned(widened, Scripted(BASE, fits=tiled()), x=X)
    assert made.conversions.nbytes == X.nbytes + 4 * 4, "x in, and the small product out"


def test_opposite_conversions_cancel_and_a_value_is_converted_once():
    def twice(b, x):
        x = ops.Relayout(ops.Relayout(x, "tiles"), None)
        first = b.linear(x, b.constant(normal(8, 8)))
        return {"y": b.linear(first, b.constant(normal(8, 8))), "z": b.linear(x, b.constant(normal(2, 8))), "x": x}

    assert mnemonics(planned(twice, Scripted(BASE, fits=tiled(False)), x=X)).count("relayout") == 3


def test_the_link_lays_values_out_and_weights_are_converted_at_load():
    asked = []

    class Link(HostLink):
        def lowers(self, cls):
            return cls is ClassId.PRODUCT

        def layout(self, type):
            asked.append(type.layout)
            return Plain.of(type)

        def lower(self, op, at):
            assert [placed.type.layout for placed in (*at.operands, *at.results)] == ["tiles"] * 3
            return []

    made = plan(graph_of(lambda b, x: b.linear(x, b.constant(np.eye(8))), x=X), Linked(Link(), fits=tiled()))
    assert set(asked) == {None, "tiles"} and made.conversions.count == 2


@pytest.mark.parametrize(
    ("fits", "message"),
    [
        (lambda op: Fits(operands=("a", "b", "c", "d")), r"fits\(\) gave the layouts"),
        (lambda op: Fits(results=("a",)), "writes in place"),
        (lambda op: Refuse("never") if isinstance(op, ops.Relayout) else Fits(operands=(None, None, "a")), "never"),
    ],
)
def test_answers_that_cannot_be_obeyed(fits, message):
    graph = graph_of(lambda b, x, y, at: b.scatter(x, at, y), x=X, y=X, at=np.arange(4))
    with pytest.raises(PlanError, match=message):
        plan(graph, Scripted(fits=fits))
