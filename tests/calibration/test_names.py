"""Values keep their names from one size of a model to another."""

import numpy as np
import pytest

from shims import GraphBuilder, Rows, load, onnx
from shims.calibration import origins, value_names
from shims.planner.prepare import calibrated_form
from tests.onnx.models import normal, parsed
from tests.support.architectures import ARCHITECTURES
from tests.support.checkpoints import save_llama


def names(graph):
    return list(value_names(calibrated_form(graph)).values())


def test_names_are_the_sources_own_and_repeats_are_counted():
    b = GraphBuilder()
    x = b.input("x", (2, 4))
    with b.scope("block"):
        y = b.linear(b.activate(b.linear(b.reshape(x, (1, 8)), b.constant(np.eye(8))), "gelu"), b.constant(np.eye(8)))
    assert names(b.build({"y": y * 2 + y})) == ["x:input", "block:linear", "block:gelu", "block:linear#2", "mul", "add"]


def test_an_onnx_file_has_the_same_names_at_any_batch_size():
    model = parsed(
        """g (float[n, 3, 8, 8] x) => (float[n, 5] y) {
            conv = Conv(x, w)  relu = Relu(conv)  pool = GlobalAveragePool(relu)  flat = Flatten(pool)
            y = Gemm<transB = 1>(flat, v, c)
        }""",
        w=normal(4, 3, 3, 3),
        v=normal(5, 4),
        c=normal(5),
    )
    one, many = (names(onnx.load(model, {"n": n})) for n in (1, 7))
    assert one == many
    assert one[:3] == ["x:input", "conv:conv", "relu:relu"]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_decoders_graphs_share_their_names(tmp_path, name):
    save_llama(tmp_path, model_type=name, **ARCHITECTURES[name])
    model = load(tmp_path)
    narrow, *others = model.graph(1, 32), model.graph(Rows(2, 16), 32), model.graph(8, 16, all_logits=True, slots=64)
    assert [names(graph) for graph in others] == [names(narrow)] * 2


def test_a_state_has_the_range_of_its_next_value_and_not_of_the_zeros_it_starts_as():
    b = GraphBuilder()
    state = b.state("h", (4,))
    new = b.update(state, state / 2 + b.input("x", (4,)))
    assert origins(b.build({"y": new}))[state] is new


def test_a_kv_cache_has_the_range_of_the_rows_written_to_it():
    b = GraphBuilder()
    rows, cache = b.input("x", (1, 4)) * 2, b.state("keys", (8, 4), role="cache")
    written = b.update(cache, b.scatter(cache, b.input("slot", (1,), "i32"), rows))
    graph = b.build({"y": b.reduce(written, "sum")})
    assert origins(graph)[cache] is origins(graph)[written] is rows
    assert names(graph) == ["x:input", "mul", "reduce"]
