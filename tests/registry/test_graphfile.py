"""The file that a graph is saved in, sound and damaged."""

import json
import re
import tracemalloc
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from registry.ir import Constant, Input, graphfile
from shims import (
    DType,
    GraphBuilder,
    GraphError,
    LaneShim,
    ReferenceShim,
    ShimsError,
    Tensor,
    TensorGraph,
    TensorType,
    WeightFormat,
    load_graph,
    plan,
)
from shims.checkpoints.files import Source

X = {"x": np.ones((1, 64))}


def twice(weights):
    """Its nodes are an input, a constant, a matmul, the constant again and another matmul."""
    b, tensor = GraphBuilder(), Tensor.of(np.float32(weights)).encoded(WeightFormat.Q8_0)
    return b.build({"y": b.linear(b.linear(b.input("x", (1, 64)), Constant(tensor)), Constant(tensor))})


def result(graph):
    return plan(graph, ReferenceShim()).run(X)["y"][0, 0]


@pytest.fixture
def path(tmp_path):
    twice(127 * np.eye(64)).save(path := tmp_path / "a.graph")
    return path


def test_it_is_safetensors_with_each_weight_once_and_packed(path):
    arrays = load_file(path)
    assert sorted(arrays) == ["checksums", "constant.0", "graph"]
    assert arrays["constant.0"].shape == (64, WeightFormat.Q8_0.nbytes(64))
    assert json.loads(arrays["graph"].tobytes())["version"] == 1


def test_no_weight_is_read_until_the_plan_loads(path, monkeypatch):
    offsets, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda self, at, count: offsets.append(at) or read(self, at, count))
    weight = path.read_bytes().index(load_file(path)["constant.0"].tobytes())
    made = plan(load_graph(path), LaneShim())
    made.explain()
    assert weight not in offsets
    made.load()
    assert weight in offsets


def test_a_weight_is_written_and_checked_a_piece_at_a_time(tmp_path):
    tensor = Tensor((4096, 4096), WeightFormat.F32, lambda start, stop: np.ones((stop - start, 4 * 4096), np.uint8))
    tracemalloc.start()
    try:
        TensorGraph([], {"y": Constant(tensor)}).save(tmp_path / "a.graph")
        assert load_graph(tmp_path / "a.graph").outputs["y"].tensor.read(4095, 4096).all()
        assert tracemalloc.get_traced_memory()[1] < tensor.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_graph_is_saved_over_its_own_file(path):
    first = load_graph(path)
    first.save(path)
    second = load_graph(path)
    twice(-np.eye(64)[::-1] * 254).save(path)
    assert [result(graph) for graph in (first, second, load_graph(path))] == [127**2, 127**2, 254**2]


def test_a_file_that_is_rewritten_in_place_is_noticed(path):
    graph = load_graph(path)
    path.write_bytes(b"")
    with pytest.raises(ShimsError, match="has changed since it was opened"):
        result(graph)


def test_what_could_not_be_loaded_is_not_saved(path, monkeypatch):
    before, x = path.read_bytes(), Input("x", TensorType((1 << 30, 1 << 30), DType.F32))
    with pytest.raises(GraphError, match="impossible shape"):
        TensorGraph([x], {}).save(path)
    with pytest.raises(GraphError, match="belongs to another graph"):
        TensorGraph([], {"y": Input("x", TensorType((), DType.F32))}).save(path)
    with pytest.raises(ShimsError, match="cannot write"):
        twice(np.eye(64)).save(path.parent / "absent" / "a.graph")
    monkeypatch.setattr(graphfile, "MAX_DESCRIPTION_BYTES", 100)
    for refused in lambda: twice(np.eye(64)).save(path), lambda: load_graph(path):
        with pytest.raises(GraphError, match="over the limit of 100"):
            refused()
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def refusal(path):
    with pytest.raises(ShimsError) as error:
        load_graph(path)
    assert str(error.value).startswith(f"{path}: ") and len(str(error.value)) < len(str(path)) + 300
    return str(error.value)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:50], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><title>Not found</title>", "not a safetensors file"),
        (lambda data: data.replace(b'"graph"', b'"model"'), "no graph"),
        (lambda data: data.replace(b'"checksums"', b'"checksumz"'), "no checksum"),
        (lambda data: data.replace(b'"version":1', b'"version":2'), "version 2.*reads version 1"),
        (lambda data: data.replace(b'"version":1', b'"edition":1'), "no version"),
        (lambda data: data.replace(b'"nodes":[', b'"nodes":{'), "not valid JSON"),
        (lambda data: data.replace(b'"y":4', b'"y":2'), "description does not match its checksum"),
        (lambda data: data.replace(b"[64,68]", b"[99,99]"), "runs to byte"),
    ],
)
def test_a_damaged_or_foreign_file(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    assert re.search(cause, refusal(path))


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.graph")
    assert "not a regular file" in refusal(tmp_path)


def test_a_damaged_weight_is_refused_when_it_is_read(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    graph = load_graph(path)
    with pytest.raises(ShimsError, match=r"a\.graph: it is damaged: the tensor 'constant\.0' does not match"):
        result(graph)


def rewrite(path, text):
    """With another description, and checksums to match."""
    arrays = {"constant.0": load_file(path)["constant.0"], "graph": np.frombuffer(text.encode(), np.uint8)}
    checksums = np.array([zlib.crc32(array) for array in arrays.values()], "<u4").view(np.uint8)
    save_file({"checksums": checksums, **arrays}, path)


def tensor(**changes):
    return ["constant", {"tensor": "constant.0", "shape": [64, 64], "format": "q8_0"} | changes, None]


def input_of(shape, key="x"):
    return ["input", key, {"type": [shape, {"dtype": "f32"}, None]}]


@pytest.mark.parametrize(
    ("node", "rest", "cause"),
    [
        (["neg", {"node": 1}], {}, "1 refers to none of the 1 values"),
        (["neg", {"node": -1}], {}, "-1 refers to none"),
        (["neg", {"node": False}], {}, "False refers to none"),
        (["neg", 3], {}, "the x of Neg cannot be 3"),
        (["neg"], {}, "malformed"),
        (["pick", {"node": 0}, -1], {}, "-1 refers to none"),
        (["os.system", "ls"], {}, "there is no op 'os.system'"),
        (["os::system", "ls"], {}, "the custom op 'os::system' is not defined"),
        (["custom", []], {}, "there is no op 'custom'"),
        (["cast", {"node": 0}, {"popen": ["ls"]}], {}, "malformed"),
        (["reduce", {"node": 0}, "median", 0], {}, "cannot be 'median'"),
        (["reshape", {"node": 0}, [5]], {}, "reshape"),
        (input_of([2]), {}, "two inputs are named 'x'"),
        (input_of([2], key=7), {}, "the key of Input cannot be 7"),
        (input_of([-2], "z"), {}, "impossible shape"),
        (input_of([10**30], "z"), {}, "impossible shape"),
        (input_of([1] * 1000, "z"), {}, "at most 64 axes"),
        (input_of([2.5], "z"), {}, "the shape of TensorType"),
        (tensor(shape=[1 << 40, 64]), {}, "is not how q8_0"),
        (tensor(shape=[64, 65]), {}, "is not how q8_0"),
        (tensor(shape=[-1, -64, 64]), {}, "impossible shape"),
        (tensor(format="q9_9"), {}, "unknown weight format"),
        (tensor(tensor="../secret"), {}, "is missing"),
        (tensor(), {"outputs": {"y": -1}}, "refers to none"),
        (tensor(), {"inputs": [1]}, "an input cannot be <constant"),
        (tensor(), {"updates": [[0, 0]]}, "an updated node cannot be <input"),
        (tensor(), {"names": [1, 2]}, "names cannot be"),
        (tensor(), {"planned": [1, 2]}, "planned cannot be"),
        (tensor(), {"planned": [[{"place": [9]}, [None]]] * 2}, "has been planned"),
        (tensor(), {"nodes": 10**18}, "malformed"),
    ],
)
def test_a_description_that_makes_no_sense(path, node, rest, cause):
    rewrite(path, json.dumps({"version": 1, "nodes": [input_of([2]), node], "outputs": {"y": 1}} | rest))
    assert cause in refusal(path)


@pytest.mark.parametrize("depth", [700, 100_000])
def test_deep_nesting(path, depth):
    rewrite(path, '{"version":1,"outputs":{},"nodes":[["neg",' + "[" * depth + "]" * depth + "]]}")
    assert "recursion" in refusal(path)
