import pytest

from tests.support.custom import forgetting


@pytest.fixture(autouse=True)
def no_op_is_left(tmp_path):
    with forgetting(tmp_path):
        yield
