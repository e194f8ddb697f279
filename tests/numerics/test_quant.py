import numpy as np
import pytest
import torch
from pydantic import ValidationError

from numerics import ONE_WORD, TWO_WORDS, QuantFormat

SCALED = [
    QuantFormat(scale_by=by, words=words, zero_point=zero_point)
    for by in ("tensor", "channel", "row", "block")
    for words, zero_point in [(1, False), (2, False), (1, True)]
]


@pytest.fixture
def x():
    random = np.random.default_rng(0)
    return random.standard_normal((5, 3, 96)) * 10.0 ** random.uniform(-3, 3, (5, 3, 1))


def in_words(group, words):
    """The definition: int8 codes under the f32 scale max/127, then each remainder at 1/128 of the step before."""
    step, total = float(np.float32(np.abs(group).max() / 127)), np.zeros_like(group)
    for _ in range(words):
        codes = np.rint((group - total) / step)
        assert np.abs(codes).max() <= 127
        total, step = total + codes * step, step / 128
    return total


@pytest.mark.parametrize("words", [1, 2, 3])
def test_words_follow_their_definition(x, words):
    expected = np.array([in_words(block, words) for block in x.reshape(-1, 32)]).reshape(x.shape)
    np.testing.assert_array_equal(QuantFormat(scale_by="block", words=words).round(x), expected)


@pytest.mark.parametrize(("format", "divisor"), [(ONE_WORD, 254), (TWO_WORDS, 254 * 128)])
def test_the_error_is_at_most_half_the_last_step(x, format, divisor):
    blocks = x.reshape(-1, 32)
    bound = np.abs(blocks).max(axis=1, keepdims=True) / divisor * (1 + 2**-24)  # the scale is rounded to f32
    assert (np.abs(format.round(blocks) - blocks) <= bound).all()


def test_two_words_fit_a_16_bit_code(x):
    codes = TWO_WORDS.round(x) / TWO_WORDS.scales(x) * 128
    np.testing.assert_array_equal(codes, np.rint(codes))
    assert np.abs(codes).max() == 127 * 128 < 2**15


def test_which_values_share_a_scale(x):
    np.testing.assert_array_equal(QuantFormat(scale_by="tensor").round(x), in_words(x, 1))
    np.testing.assert_array_equal(QuantFormat(scale_by="row").round(x), np.apply_along_axis(in_words, -1, x, 1))
    by_channel = np.stack([in_words(x[:, channel], 1) for channel in range(3)], axis=1)
    np.testing.assert_array_equal(QuantFormat(scale_by="channel", axis=-2).round(x), by_channel)


def test_a_short_last_block_has_its_own_scale(x):
    row = x[0, 0, :40]
    np.testing.assert_array_equal(ONE_WORD.round(row), np.hstack([in_words(row[:32], 1), in_words(row[32:], 1)]))


def test_a_zero_point_spends_every_code_on_the_values_and_zero():
    format = QuantFormat(scale_by="row", bits=4, zero_point=True)
    rows = np.array([[-3, 0, 5.4, 12], [1, 2.6, 7, 15], [-15, -7.2, -1, -0.4]])
    np.testing.assert_array_equal(format.round(rows), np.rint(rows))


@pytest.mark.parametrize(("cast", "theirs"), [("f16", "float16"), ("bf16", "bfloat16"), ("e4m3", "float8_e4m3fn")])
def test_casts_round_as_torch_does(x, cast, theirs):
    values = np.clip(x, -400, 400).astype(np.float32)
    expected = torch.tensor(values).to(getattr(torch, theirs)).double().numpy()
    np.testing.assert_array_equal(QuantFormat(cast=cast).round(values), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", SCALED, ids=str)
@pytest.mark.parametrize("largest", [0, 1e-45, 1e-38, 2_100, 70_000, 1e38])
def test_extreme_groups_stay_finite_and_near(format, largest):
    values = np.linspace(-largest, largest, 64).reshape(2, 32)
    assert np.isfinite(format.scales(values)).all()
    assert np.abs(format.round(values) - values).max() <= largest / 127 + 127 * 2.0**-149


@pytest.mark.parametrize("format", SCALED, ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_spoils_its_group_and_no_other(format, bad):
    values = np.ones((2, 32))
    values[0, 7] = bad
    spoiled = np.isnan(format.round(values))
    assert spoiled[0].all()
    assert spoiled[1].any() == (format.scale_by == "tensor")


@pytest.mark.parametrize("format", SCALED, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (0, 32), (3, 0), (1,)])
def test_empty_and_single_values(format, shape):
    rounded = format.round(np.full(shape, float(format.top)))
    assert rounded.shape == shape
    np.testing.assert_array_equal(rounded, format.top)


@pytest.mark.parametrize(
    "fields", [{}, {"cast": "f16", "scale_by": "row"}, {"cast": "i8"}, {"scale_by": "row", "words": 4}, {"wrds": 2}]
)
def test_meaningless_formats_are_refused(fields):
    with pytest.raises(ValidationError):
        QuantFormat(**fields)


def test_a_static_format_is_one_word_of_integer_codes() -> None:
    assert str(QuantFormat(scale_by="channel", bits=4, static=True)) == "i4/static-channel"
    with pytest.raises(ValueError, match="one word of integer codes"):
        QuantFormat(cast="bf16", static=True)
    with pytest.raises(ValueError, match="one word of integer codes"):
        QuantFormat(scale_by="block", words=2, static=True)
