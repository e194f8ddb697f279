import numpy as np
import pytest

from shims import LaneShim, vector
from shims.vector import routine
from tests.support.kernels import ISAS
from tests.vector.test_vector import applied, floats

WAVES = {"sin": routine(lambda x: vector.sin(x)), "cos": routine(lambda x: vector.cos(x))}


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", WAVES)
def test_sine_and_cosine_keep_the_declared_error_at_every_exponent(name, isa):
    x = np.concatenate([floats(), np.arange(1, 20_000) * np.pi / 2], dtype=np.float32)
    got, declared = applied(WAVES[name], x, isa), LaneShim().numerics().default.functions[name]
    assert np.isnan(got[~np.isfinite(x)]).all()
    exact = getattr(np, name)(x[np.isfinite(x)].astype(np.float64))
    bound = (declared.relative + 2.0**-24) * np.abs(exact) + declared.absolute
    assert (np.abs(got[np.isfinite(x)] - exact) <= bound).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", ["rint", "floor"])
def test_whole_numbers_are_exact(name, isa):
    x = np.concatenate([floats(), np.arange(-9, 9) / 2, 2.0**23 - np.arange(-4, 4) / 2], dtype=np.float32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(applied(getattr(vector, name), x, isa), getattr(np, name)(x))
