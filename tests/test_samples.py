"""The reader of samples."""

import tracemalloc

import numpy as np
import onnx
import pytest

from shims import GraphBuilder, Rows, ShimsError
from shims.samples import read_samples
from shims.tools.resolve import resolve
from tests.onnx.models import parsed

X = np.arange(48, dtype=np.float32).reshape(12, 4)
LABELS = np.arange(12)


def taking(*shape):
    b = GraphBuilder()
    return b.build({"y": b.input("x", shape) * 2})


def read(data, graph):
    return list(read_samples(data, graph))


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    for number in range(12):
        np.savez(tmp_path / f"{number}.npz", x=X[number][None].astype(np.float64), label=number)
    (tmp_path / "3.npz").rename(tmp_path / "3.NPZ")
    for stray in "._1.npz", "README.txt":
        (tmp_path / stray).write_text("not a sample")
    samples = read(tmp_path, taking(1, 4))
    np.testing.assert_array_equal(np.concatenate([each.inputs["x"] for each in samples]), X, strict=True)
    assert [each.labels.tolist() for each in samples] == [[number] for number in range(12)]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("x", "labels", "shape", "sizes"),
    [
        (X, LABELS, (1, 4), [1] * 12),
        (np.asfortranarray(X), LABELS, (3, 4), [3] * 4),
        (X.astype(">f4"), LABELS, (Rows(1, 5), 4), [5, 5, 2]),
        (X.reshape(6, 2, 4), LABELS.reshape(6, 2), (2, 4), [2] * 6),
    ],
)
def test_a_stacked_file_is_cut_to_the_graphs_batch(tmp_path, save, x, labels, shape, sizes):
    save(tmp_path / "all.npz", x=x, labels=labels)
    for data in tmp_path / "all.npz", {"x": x, "labels": labels}:
        samples = read(data, taking(*shape))
        assert [len(each.inputs["x"]) for each in samples] == sizes
        np.testing.assert_array_equal(np.concatenate([each.inputs["x"] for each in samples]), X)
        np.testing.assert_array_equal(np.concatenate([each.labels for each in samples]), LABELS)


def test_a_stacked_file_is_not_read_whole(tmp_path):
    np.savez(tmp_path / "all.npz", x=np.ones((200, 10_000), np.float32))
    graph = taking(1, 10_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_samples(tmp_path / "all.npz", graph)) == 200
        assert tracemalloc.get_traced_memory()[1] < 800_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("item", [{"x": X, "labels": LABELS}, ({"x": X}, LABELS), (X, LABELS), [X, LABELS]])
def test_an_iterable_gives_inputs_and_labels_in_several_forms(item):
    (sample,) = read(iter([item]), taking(12, 4))
    assert (sample.inputs["x"] == X).all()
    assert (sample.labels == LABELS).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:2]}, r"input 'x' has the shape \[2, 4\], not \[1, 4\]"),
        ({"x": X[:1].astype(complex)}, "input 'x' holds complex128, not f32"),
        ({"labels": 1}, "the input 'x'.* is missing"),
        ({"x": X[:1], "z": 1}, "unknown input 'z'"),
        ({"x": [[0, 1, np.nan, 3]]}, r"input 'x' holds NaN, at \[0, 2\]"),
        ({"x": X[:1], "labels": np.nan}, "its labels hold NaN"),
        ({"x": np.array([{}])}, "x.npy holds Python objects"),
    ],
)
def test_a_bad_sample_is_named_with_its_file(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", x=X[:1])
    np.savez(tmp_path / "b.npz", **arrays)
    with pytest.raises(ShimsError, match=f"b.npz: {message}"):
        read(tmp_path, taking(1, 4))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(X == 21, np.nan, X)}, r", sample 2: input 'x' holds NaN, at \[1, 1\]"),
        ({"x": X[:5]}, ": input 'x' has 5 rows, which do not make whole batches of 2"),
        ({"x": X, "labels": LABELS[:11]}, ": 'labels' has .* different numbers of samples"),
        ({"x": X.ravel()}, r": input 'x' has the shape \[48\], which is no stack of \[2, 4\]"),
        ({"images": X}, ": the input 'x' is missing. It holds images"),
        ({"x": X[:0]}, " holds no samples"),
    ],
)
def test_a_bad_stack_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "all.npz", **arrays)
    with pytest.raises(ShimsError, match=f"all.npz{message}"):
        read(tmp_path / "all.npz", taking(2, 4))


def test_no_data_is_an_error(tmp_path):
    for data, message in (tmp_path, "holds no .npz files"), (tmp_path / "x", "No such file"), ([], "no samples"):
        with pytest.raises(ShimsError, match=message):
            read(data, taking(1, 4))
    with pytest.raises(ShimsError, match="not int"):
        read(3, taking(1, 4))


def test_an_onnx_file_takes_its_open_sizes_from_the_data(tmp_path):
    onnx.save(parsed("g (float[n, width] x) => (float[n, width] y) { y = Relu(x) }"), model := tmp_path / "m.onnx")
    np.savez(stacked := tmp_path / "all.npz", x=X, labels=LABELS)
    (folder := tmp_path / "folder").mkdir()
    np.savez(folder / "0.npz", x=X[:3])

    def shape(data, *bindings):
        return resolve(str(model), shape=bindings, data=data).model.inputs[0].type.shape

    assert [shape(stacked), shape(stacked, "n=6"), shape(folder)] == [(1, 4), (6, 4), (3, 4)]
    with pytest.raises(ShimsError, match=r"0.npz: input 'x' has the shape \[3, 4\], and the model's is \[\?, 5\]"):
        shape(folder, "width=5")
