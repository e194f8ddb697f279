import numpy as np
import pytest

from registry import ops
from registry.analysis.bounds import bounds
from shims import GraphBuilder, GraphError, LaneShim, Rows, RunError, plan
from tests.registry.ops.test_decompositions import BASE, Scripted

RANDOM = np.random.default_rng(0)
SHAPES = {
    ops.CausalConv: ((3, 5), [(None, 5), (4, 5)]),
    ops.GatedDelta: ((4, 6, 3), [(None, 2, 6), (None, 2, 6), (None, 4, 3), (None, 4), (None, 4)]),
}
SEQUENCES = [2, 2, 0, 2, 0, 0, 2, 2, 2, 2, 0]
POSITIONS = [5, 6, 0, 7, 1, 2, 8, 9, 10, 11, 3]


def case(kind, rows, sequences, positions):
    """The op, its graph and its inputs. Sequence 0 has NaN for a state."""
    b, (state, shapes) = GraphBuilder(), SHAPES[kind]
    operands = [b.input("state", (3, *state)), *(b.input(name, (rows,), "i32") for name in ("sequences", "positions"))]
    operands += [b.input(str(n), [dim or rows for dim in shape]) for n, shape in enumerate(shapes)]
    inputs = {x.key: np.float32(RANDOM.uniform(-0.7, 0.3, x.type.at(len(sequences)))) for x in operands}
    inputs |= {"sequences": np.int32(sequences), "positions": np.int32(positions)}
    inputs["state"][0] = np.nan
    op = kind(*operands)
    return op, b.build(dict(zip(("out", "after"), op.results, strict=True))), inputs


def assert_parts_agree(op, graph, inputs):
    made = plan(graph, Scripted(BASE))
    assert {part.cls for part in made.graph.ops} <= BASE
    for got, wanted in zip(made.run(inputs).values(), op.evaluate(list(inputs.values())), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-11, 1e-11)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (11, 11), (Rows(1, 13), 11), (Rows(1, 13), 2)], ids=str)
@pytest.mark.parametrize("kind", SHAPES)
def test_the_parts_mean_the_whole(kind, rows, count):
    assert_parts_agree(*case(kind, rows, SEQUENCES[:count], POSITIONS[:count]))


def one_key_repeated(rows):
    op, graph, inputs = case(ops.GatedDelta, rows, [0] * rows, range(rows))
    inputs["1"][:], inputs["3"][:], inputs["4"][:] = 6**-0.5, 0, 0.99
    return op, graph, inputs


def test_the_parts_survive_one_key_repeated():
    """Powers of this triangle reach 1e37."""
    assert_parts_agree(*one_key_repeated(128))


@pytest.mark.parametrize("operand", "01234")
def test_the_parts_keep_an_infinity_to_its_sequence(operand):
    op, graph, inputs = case(ops.GatedDelta, 4, [1, 2, 1, 2], [3, 1, 4, 2])
    inputs[operand][2] = -np.inf
    with np.errstate(invalid="ignore"):
        got, wanted = plan(graph, Scripted(BASE)).run(inputs)["out"], op.evaluate(list(inputs.values()))[0]
    np.testing.assert_allclose(got[1::2], wanted[1::2], 1e-11, 1e-11, equal_nan=False)


def test_the_bound_does_not_compound():
    op, _, inputs = one_key_repeated(256)
    assert bounds(op, list(inputs.values()), 256, LaneShim().numerics())[0].max() < 1e-2


@pytest.mark.parametrize("kind", SHAPES)
def test_the_parts_check_the_sequence(kind):
    _, graph, inputs = case(kind, 2, [1, 3], [0, 0])
    with pytest.raises(RunError, match="index 3 is out of range"):
        plan(graph, Scripted(BASE)).run(inputs)


def test_a_state_of_another_shape_is_refused():
    op, _, _ = case(ops.CausalConv, 2, [1, 1], [0, 1])
    with pytest.raises(GraphError, match=r"each state must be \[3, 5\] floats"):
        ops.CausalConv(op.taps, *op.operands[1:])
