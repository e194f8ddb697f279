import numpy as np
import pytest

from numerics import ONE_WORD, TWO_WORDS, DType, Rounding
from numerics.bounds import Ball, coded, monotone, quantized, rounded, stored
from tests.support.numerics import FORMATS, SCALED_FLOATS

F32, F16 = Rounding(DType.F32), Rounding(DType.F16)
CODES = [format for format in FORMATS if format.cast is None] + SCALED_FLOATS


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def test_a_value_that_a_type_holds_is_stored_exactly():
    ball = stored(Ball(np.array([0.5, 0.1, 0, 1e-9])), F16)
    assert ball.radius[[0, 2]].tolist() == [0, 0]
    assert ball.radius[1] == pytest.approx(0.1 * 2**-11, rel=1e-2)
    assert ball.radius[3] == pytest.approx(1e-9, rel=1e-2)


def test_a_second_rounding_to_the_same_type_is_free():
    once = rounded(Ball(np.array([0.1])), F16)
    assert stored(stored(once, F16), F32).radius == once.radius


def test_overflow_is_allowed_only_where_it_can_happen():
    ball = rounded(Ball(np.array([6e4, 7e4])), F16)
    assert ball.overflows.tolist() == [False, True]
    assert np.isfinite(ball.radius).all()
    saturated = rounded(Ball(np.array([7e4])), Rounding(DType.F16, saturate=True))
    assert not saturated.overflows.any()
    assert saturated.radius >= 7e4 - 65504


def test_a_function_carries_the_wider_side_of_an_error():
    x = Ball(np.array([0.0]), np.array([1.0]))
    assert monotone(np.exp(x.value), np.exp, x).radius == pytest.approx(np.e - 1)
    assert monotone(np.sqrt(x.value), np.sqrt, x).radius == np.inf


def test_only_a_code_near_a_tie_may_go_either_way():
    x = np.zeros(32)
    x[:3] = 127, 3.5, 3.49
    radius = quantized(ONE_WORD.round(x), Ball(x), ONE_WORD, F32).radius
    assert radius[1] == pytest.approx(1, rel=1e-4)
    assert radius[2] < 1e-5


@pytest.mark.parametrize("format", CODES, ids=str)
@pytest.mark.parametrize("noise", [1e-7, 1e-4, 3e-2])
def test_errors_in_the_input_move_the_codes_and_the_scale(format, noise):
    rng = np.random.default_rng(0)
    x = Ball(rng.standard_normal((50, 64)), noise * rng.random((50, 64)))
    ball = quantized(format.round(x.value), x, format, F32)
    for _ in range(20):
        theirs = format.round(x.value + x.radius * rng.choice([-1, 1], x.value.shape))
        assert (np.abs(theirs - ball.value) <= ball.radius).all()
        assert (np.abs(theirs - x.value) <= coded(x, format, F32).radius).all()


def test_the_error_of_words_is_half_a_step():
    x = Ball(np.linspace(-127, 100, 32))
    assert coded(x, ONE_WORD, F32).radius == pytest.approx(0.5, rel=1e-3)
    assert coded(x, TWO_WORDS, F32).radius == pytest.approx(0.5 / 128, rel=1e-2)
