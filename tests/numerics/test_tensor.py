import numpy as np
import pytest

from numerics import DType, ShimsError, Tensor, WeightFormat
from numerics.tensor import PIECE


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (0, 4), (4, 0), (2, 3, 7)])
def test_an_array_comes_back_as_it_went_in(dtype, shape):
    array = np.random.default_rng(0).integers(0, 8, shape).astype(dtype.numpy)
    tensor = Tensor.of(array)
    assert (tensor.shape, tensor.nbytes) == (shape, array.nbytes)
    assert (tensor.values().shape, tensor.values().dtype) == (shape, tensor.dtype.numpy)
    np.testing.assert_array_equal(tensor.values(), array.astype(tensor.dtype.numpy))


def test_strided_and_big_endian_arrays():
    array = np.arange(24, dtype=">f4").reshape(4, 6).T[::2]
    np.testing.assert_array_equal(Tensor.of(array).values(), array)


def test_neither_the_source_nor_a_result_can_change_a_tensor():
    array = np.ones((10, 10), np.float32)
    tensor = Tensor.of(array)
    array[:] = 2
    tensor.values()[:] = 3
    np.testing.assert_array_equal(tensor.values(), 1)


def test_nothing_is_computed_until_it_is_read_and_then_only_once():
    calls = []
    tensor = Tensor.computed((4, 64), DType.F32, lambda: calls.append(1) or np.ones((4, 64)))
    assert tensor.encoded(WeightFormat.Q8_0).nbytes == 8 * 34
    assert not calls
    assert tensor.values().sum() + tensor.decoded(1, 2).sum() == 5 * 64
    assert calls == [1]


def test_equal_handles_hold_the_same_data():
    assert Tensor.of(np.float32([1, 2])) == Tensor.of(np.float32([1, 2]))
    assert Tensor.of(np.float32([0])) != Tensor.of(np.float32([-0.0]))
    assert Tensor.of(np.float32([0])) != Tensor.of(np.int32([0]))
    ones, zeros = Tensor.of(np.ones((4, 32), np.float32)), Tensor.of(np.zeros((4, 32), np.float32))
    assert ones.encoded(WeightFormat.F32) is ones
    assert len({tensor.encoded(WeightFormat.Q8_0) for tensor in (ones, ones, zeros)}) == 2


@pytest.mark.parametrize("shape", [(1, 1), (1000, 576), (3, 2 * PIECE), (0, 8)])
@pytest.mark.parametrize("multiple", [1, 8])
def test_pieces_cover_the_rows_once(shape, multiple):
    pieces = list(Tensor.computed(shape, DType.F32, lambda: np.zeros(shape)).pieces(multiple))
    assert [row for piece in pieces for row in range(*piece)] == list(range(shape[0]))
    assert all(start % multiple == 0 for start, _ in pieces)
    assert all(stop - start <= max(PIECE // shape[1], multiple) for start, stop in pieces)


def test_encoding_by_pieces_is_encoding_the_whole():
    array = np.random.default_rng(0).standard_normal((2, 500, 576), np.float32)
    format = WeightFormat.Q4_0
    whole = format.decode(format.encode(array.reshape(-1, 576))).reshape(array.shape)
    np.testing.assert_array_equal(Tensor.of(array).encoded(format).values(), whole)


def test_what_cannot_be_stored_is_refused_at_once():
    with pytest.raises(ShimsError, match="multiple of 32"):
        Tensor.of(np.zeros((2, 40), np.float32)).encoded(WeightFormat.Q8_0)
    with pytest.raises(ShimsError, match="unknown dtype 'complex64'"):
        Tensor.of(np.zeros(2, np.complex64))
